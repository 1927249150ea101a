#include "client/lib/jobs/completion_queue.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "client/lib/base/state.h"

static TAILQ_HEAD(, completion) queue = TAILQ_HEAD_INITIALIZER(queue);
static int queue_fd = -1;

int completions_get_fd(int *fd)
{
    state_lock();
    if (queue_fd < 0)
        queue_fd = eventfd(!TAILQ_EMPTY(&queue), EFD_CLOEXEC | EFD_NONBLOCK);
    *fd = queue_fd;
    state_unlock();
    return *fd >= 0 ? CONVD_OK
                    : set_last_error(CONVD_OUT_OF_MEMORY, "cannot create an eventfd: %m");
}

void completions_push(struct completion *completion)
{
    if (!completion->tag)
        return;
    if (TAILQ_EMPTY(&queue) && queue_fd >= 0)
        eventfd_write(queue_fd, 1);
    TAILQ_INSERT_TAIL(&queue, completion, link);
    completion->is_queued = true;
}

void completions_remove(struct completion *completion)
{
    if (!completion->is_queued)
        return;
    TAILQ_REMOVE(&queue, completion, link);
    completion->is_queued = false;
    if (TAILQ_EMPTY(&queue) && queue_fd >= 0)
        eventfd_read(queue_fd, &(eventfd_t){});
}

uintptr_t completions_pop(void)
{
    state_lock();
    struct completion *oldest = TAILQ_FIRST(&queue);
    uintptr_t tag = oldest ? oldest->tag : 0;
    if (oldest)
        completions_remove(oldest);
    state_unlock();
    return tag;
}

void completions_after_fork(void)
{
    if (queue_fd >= 0)
        close(queue_fd);
    queue_fd = -1;
    while (!TAILQ_EMPTY(&queue))
        completions_remove(TAILQ_FIRST(&queue));
}
