/* Uploads or downloads a large tensor in chunks, without a copy job. That saves the daemon a second
 * copy of the tensor, which would also count against the tenant's quota. */
#ifndef CLIENT_LIB_JOBS_DIRECT_TRANSFER_H
#define CLIENT_LIB_JOBS_DIRECT_TRANSFER_H

#include "client/lib/jobs/job.h"

/* Runs `checked` as a direct transfer. Returns CONVD_UNSUPPORTED, without side effects, if it needs
 * a job: it is small, converts the type or layout, has options, or the tensor is on a GPU. */
int direct_transfer_run(struct rpc_call *call, const struct checked_job *checked,
                        struct convd_result *result);

/* Creates `tensor` from `source`, which has `bytes` in C order. With `on_host`, the daemon stores
 * it in host memory even if it has a GPU. */
int direct_transfer_upload(struct rpc_call *call, const struct convd_array *source, int64_t bytes,
                           bool on_host, struct convd_array *tensor);

#endif
