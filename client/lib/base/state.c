#include "client/lib/base/state.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void state_lock(void)
{
    pthread_mutex_lock(&lock);
}

void state_unlock(void)
{
    pthread_mutex_unlock(&lock);
}

void state_wait(pthread_cond_t *condition, int64_t deadline_ns)
{
    struct timespec deadline = clock_to_timespec(deadline_ns);
    pthread_cond_clockwait(condition, &lock, CLOCK_MONOTONIC, &deadline);
}

void client_start_session(struct convd_client *client)
{
    client->session++;
    client->instance = 0;
    client->release_count = 0;
    client->cached_arena = (struct remote_arena){};
    /* Two processes must never share a key. */
    if (TEMP_FAILURE_RETRY(getrandom(client->key, sizeof client->key, 0)) != sizeof client->key)
        client->closed = true;
}

void client_unreference(struct convd_client *client)
{
    if (--client->reference_count == 0)
        client->callbacks->destroy(client);
}

void client_queue_release(struct convd_client *client, uint64_t session, uint64_t handle)
{
    if (session != client->session || !handle)
        return;
    if (client->release_count == client->release_capacity) {
        size_t capacity = client->release_capacity * 2 + 16;
        uint64_t *grown = reallocarray(client->releases, capacity, sizeof *grown);
        if (!grown)
            return; /* the daemon frees it with the session */
        client->releases = grown;
        client->release_capacity = capacity;
    }
    client->releases[client->release_count++] = handle;
}

int client_wake_background_thread(struct convd_client *client)
{
    if (client->background_thread_running) {
        pthread_cond_signal(&client->background_thread_cond);
        return CONVD_OK;
    }
    /* Block all signals, so that they are delivered to the application's threads. */
    sigset_t all_signals;
    sigfillset(&all_signals);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_t thread;
    int error_number = pthread_attr_setsigmask_np(&attributes, &all_signals);
    if (!error_number)
        error_number =
            pthread_create(&thread, &attributes, client->callbacks->run_background_thread, client);
    pthread_attr_destroy(&attributes);
    if (error_number)
        return set_last_error(CONVD_OUT_OF_MEMORY, "cannot start the background thread: %s",
                              strerror(error_number));
    client->background_thread_running = true;
    client->reference_count++;
    return CONVD_OK;
}
