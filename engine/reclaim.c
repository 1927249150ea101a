#include "engine/reclaim.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

/* A multiple of the huge page size, so that no step splits a huge page. */
static constexpr uintptr_t DISCARD_STEP_BYTES = (uintptr_t)4 << 20;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t request_completed = PTHREAD_COND_INITIALIZER;
static STAILQ_HEAD(, reclaim_request) queue = STAILQ_HEAD_INITIALIZER(queue);
static _Atomic int64_t pending_bytes;
static bool is_draining; /* the thread exits when the queue is empty */

static void *drain_queue(void *)
{
    pthread_mutex_lock(&lock);
    for (struct reclaim_request *request; (request = STAILQ_FIRST(&queue));) {
        STAILQ_REMOVE_HEAD(&queue, link);
        int64_t bytes = request->bytes;
        pthread_mutex_unlock(&lock);
        request->release(request);
        pthread_mutex_lock(&lock);
        pending_bytes -= bytes;
        pthread_cond_broadcast(&request_completed);
    }
    is_draining = false;
    pthread_mutex_unlock(&lock);
    return nullptr;
}

void reclaim_submit(struct reclaim_request *request)
{
    pthread_mutex_lock(&lock);
    STAILQ_INSERT_TAIL(&queue, request, link);
    pending_bytes += request->bytes;
    bool needs_thread = !is_draining;
    is_draining = true;
    pthread_mutex_unlock(&lock);
    if (!needs_thread)
        return;
    pthread_t thread;
    if (pthread_create(&thread, nullptr, drain_queue, nullptr) == 0)
        pthread_detach(thread);
    else
        drain_queue(nullptr);
}

int64_t reclaim_get_pending_bytes(void)
{
    return pending_bytes;
}

void reclaim_wait(int64_t max_pending_bytes)
{
    pthread_mutex_lock(&lock);
    while (pending_bytes > max_pending_bytes)
        pthread_cond_wait(&request_completed, &lock);
    pthread_mutex_unlock(&lock);
}

void reclaim_discard_pages(void *memory, int64_t bytes)
{
    uintptr_t page_bytes = (uintptr_t)getpagesize();
    char *next = (char *)memory + -(uintptr_t)memory % page_bytes;
    char *end = (char *)memory + bytes - ((uintptr_t)memory + bytes) % page_bytes;
    while (next < end) {
        uintptr_t step_bytes = DISCARD_STEP_BYTES - (uintptr_t)next % DISCARD_STEP_BYTES;
        if (step_bytes > (uintptr_t)(end - next))
            step_bytes = end - next;
        madvise(next, step_bytes, MADV_DONTNEED);
        next += step_bytes;
    }
}
