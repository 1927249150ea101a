/* Returns memory to the system on a background thread, because that takes time in proportion to the
 * size and must not block the event loop or a device's threads. All functions are thread-safe. */
#ifndef ENGINE_RECLAIM_H
#define ENGINE_RECLAIM_H

#include <stdint.h>
#include <sys/queue.h>

struct reclaim_request {
    void (*release)(struct reclaim_request *request); /* may free the request */
    int64_t bytes;                                    /* freed by `release`; at least 1 */
    STAILQ_ENTRY(reclaim_request) link;
};

/* Calls `request->release` on the background thread, or on this one if no thread can be created. */
void reclaim_submit(struct reclaim_request *request);

/* Returns the total size of the requests that have not completed. */
int64_t reclaim_get_pending_bytes(void);

/* Blocks until at most `max_pending_bytes` are pending. A `release` function must not call it. */
void reclaim_wait(int64_t max_pending_bytes);

/* Drops the whole pages in a range that is about to be freed. It works in short steps, because one
 * long munmap blocks every other thread that maps or unmaps memory. */
void reclaim_discard_pages(void *memory, int64_t bytes);

#endif
