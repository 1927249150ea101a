/* A process-wide queue of ended futures, so that an event loop needs one descriptor for any number
 * of them. The Python package uses it. */
#ifndef CLIENT_LIB_JOBS_COMPLETION_QUEUE_H
#define CLIENT_LIB_JOBS_COMPLETION_QUEUE_H

#include <sys/queue.h>

#include "client/include/convd.h"

/* Gets a descriptor that is readable while the queue is not empty. It is never closed, except in
 * the child after a fork, which gets another. */
int completions_get_fd(int *fd);

/* Removes the oldest tag from the queue and returns it, or returns 0. */
uintptr_t completions_pop(void);

/* The functions below require the state lock. */

struct completion {
    TAILQ_ENTRY(completion) link;
    uintptr_t tag; /* 0 unless it is watched */
    bool is_queued;
};

/* Does nothing unless `completion` is watched. */
void completions_push(struct completion *completion);
/* Does nothing unless `completion` is queued. */
void completions_remove(struct completion *completion);
/* In the child: empties the queue, and closes the parent's descriptor. */
void completions_after_fork(void);

#endif
