/* Tracks which parts of a new resident tensor its client has written. The tensor's memory is not
 * cleared, so the tensor cannot be used until its upload is complete. */
#ifndef SERVER_STATE_TENSOR_UPLOAD_H
#define SERVER_STATE_TENSOR_UPLOAD_H

#include "engine/tensor.h"

struct tensor_upload;

/* Starts an upload into `buffer`, which must be host memory and outlive the upload. */
enum convd_error tensor_upload_create(struct device_buffer *buffer, struct tensor_upload **created,
                                      struct error *error);
void tensor_upload_free(struct tensor_upload *upload); /* accepts NULL */

/* Copies `bytes` of `data` to byte `offset` of the tensor. The range must consist of whole units of
 * TENSOR_UNIT_BYTES, except at the end of the tensor. Ranges may repeat and arrive in any order. */
enum convd_error tensor_upload_write(struct tensor_upload *upload, uint64_t offset,
                                     const void *data, uint64_t bytes, struct error *error);

bool tensor_upload_is_complete(const struct tensor_upload *upload);

#endif
