#include "server/state/tensor_upload.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "proto/convd.pb-c.h"

static constexpr int UNIT_BYTES = CONVD__CONSTANT__TENSOR_UNIT_BYTES;

struct tensor_upload {
    struct device_buffer *buffer;
    int64_t missing_unit_count;
    bool is_written[]; /* for each unit */
};

enum convd_error tensor_upload_create(struct device_buffer *buffer, struct tensor_upload **created,
                                      struct error *error)
{
    int64_t unit_count = ceil_div(buffer->bytes, UNIT_BYTES);
    struct tensor_upload *upload =
        calloc(1, sizeof *upload + (size_t)unit_count * sizeof *upload->is_written);
    if (!upload)
        return SET_NO_MEMORY_ERROR(error);
    upload->buffer = buffer;
    upload->missing_unit_count = unit_count;
    *created = upload;
    return CONVD_OK;
}

void tensor_upload_free(struct tensor_upload *upload)
{
    free(upload);
}

enum convd_error tensor_upload_write(struct tensor_upload *upload, uint64_t offset,
                                     const void *data, uint64_t bytes, struct error *error)
{
    uint64_t size = upload->buffer->bytes;
    if (offset > size || bytes == 0 || bytes > size - offset || offset % UNIT_BYTES != 0 ||
        (bytes % UNIT_BYTES != 0 && offset + bytes != size))
        return SET_INVALID_ERROR(error,
                                 "cannot write %" PRIu64 " bytes at offset %" PRIu64
                                 ": expected whole units of %d bytes within the tensor's %" PRIu64
                                 " bytes",
                                 bytes, offset, UNIT_BYTES, size);

    memcpy((char *)upload->buffer->data + offset, data, bytes);
    for (uint64_t unit = offset / UNIT_BYTES; unit * UNIT_BYTES < offset + bytes; unit++) {
        upload->missing_unit_count -= !upload->is_written[unit];
        upload->is_written[unit] = true;
    }
    return CONVD_OK;
}

bool tensor_upload_is_complete(const struct tensor_upload *upload)
{
    return upload->missing_unit_count == 0;
}
