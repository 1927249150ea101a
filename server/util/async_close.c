#include "server/util/async_close.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static constexpr int MAX_THREAD_COUNT = 256;
/* The last close of a memfd frees its pages, which blocks for too long above this size. */
static constexpr int MAX_INLINE_CLOSE_BYTES = 4 << 20;

struct close_request {
    int count;
    int descriptors[];
};

static atomic_int thread_count;

static void close_all(const int *descriptors, int count)
{
    for (int i = 0; i < count; i++) {
        setsockopt(descriptors[i], SOL_SOCKET, SO_LINGER, &(struct linger){},
                   sizeof(struct linger));
        close(descriptors[i]);
    }
}

static void *run_close_request(void *argument)
{
    struct close_request *request = argument;
    close_all(request->descriptors, request->count);
    free(request);
    thread_count--;
    return nullptr;
}

/* Uses a detached thread instead of libuv's pool, which blocked calls would exhaust, and which the
 * daemon waits for at shutdown. */
static void close_on_new_thread(const int *descriptors, int count)
{
    size_t bytes = (size_t)count * sizeof *descriptors;
    struct close_request *request =
        ++thread_count <= MAX_THREAD_COUNT ? malloc(sizeof *request + bytes) : nullptr;
    pthread_t thread;
    if (request) {
        request->count = count;
        memcpy(request->descriptors, descriptors, bytes);
    }
    if (request && pthread_create(&thread, nullptr, run_close_request, request) == 0) {
        pthread_detach(thread);
        return;
    }
    free(request);
    thread_count--;
    close_all(descriptors, count);
}

void close_descriptors_async(const int *descriptors, int count)
{
    bool is_memfd = count == 1 && fcntl(descriptors[0], F_GET_SEALS) >= 0;
    struct stat status;
    if (is_memfd && fstat(descriptors[0], &status) == 0 && status.st_size <= MAX_INLINE_CLOSE_BYTES)
        close(descriptors[0]);
    else if (count > 0)
        close_on_new_thread(descriptors, count);
}

void close_socket_async(int socket)
{
    int unread_bytes = 0;
    shutdown(socket, SHUT_RDWR);
    if (ioctl(socket, FIONREAD, &unread_bytes) == 0 && unread_bytes == 0)
        close(socket);
    else
        close_on_new_thread(&socket, 1);
}
