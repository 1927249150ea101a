/* Copies between a GPU and other memory, on a worker's stream. On failure each function sets
 * `worker->error` and returns false. */
#ifndef ENGINE_GPU_MEMORY_TRANSFER_H
#define ENGINE_GPU_MEMORY_TRANSFER_H

#include "engine/gpu/execution/worker.h"

/* A copy between `local`, on this GPU, and `remote`. Both point to the lowest byte. */
struct transfer {
    struct device *remote_device; /* NULL for host memory */
    char *remote, *local;
    int64_t bytes;
};

/* Copies `remote` to `local`. May return before the copy has completed. */
bool transfer_upload(struct worker *worker, const struct transfer *transfer);

/* Copies `count` transfers to their `remote` addresses, and waits until the stream is idle. They
 * must be adjacent on the GPU, and each has the layout of `view`; gaps between its elements are not
 * written. */
bool transfer_download(struct worker *worker, const struct transfer *transfers, int count,
                       const struct view *view);
/* Copies `bytes` bytes from device `memory` to `host`, and waits until the stream is idle. */
bool transfer_download_bytes(struct worker *worker, void *host, const void *memory, int64_t bytes);

#endif
