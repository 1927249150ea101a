/* Creates, connects and closes clients, and handles fork. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/lib/background_thread.h"
#include "client/lib/base/user_directory.h"
#include "client/lib/jobs/completion_queue.h"
#include "client/lib/jobs/future.h"
#include "client/lib/memory/allocator.h"
#include "client/lib/models/model_fork.h"
#include "client/lib/transport/openssl_loader.h"
#include "client/lib/transport/rpc.h"

#define SYSTEM_URL "ipc:///run/convd/convd.sock"
constexpr int DEFAULT_CONNECT_SECONDS = 10;
constexpr int DEFAULT_RECONNECT_SECONDS = 3;

/* Serializes forks, because prepare_fork releases the state lock at times. Acquire this first. */
static pthread_mutex_t fork_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, convd_client) clients;
static uint64_t created_client_count;

static void prepare_fork(void)
{
    pthread_mutex_lock(&fork_lock);
    state_lock();
    for (struct convd_client *client = LIST_FIRST(&clients), *next; client; client = next) {
        client->reference_count++;
        models_before_fork(client);
        next = LIST_NEXT(client, link);
        client_unreference(client);
    }
    openssl_before_fork();
    arenas_before_fork();
}

static void resume_parent(void)
{
    allocator_after_fork(false);
    openssl_after_fork(false);
    struct convd_client *client;
    LIST_FOREACH (client, &clients, link)
        models_after_fork(client, false);
    state_unlock();
    pthread_mutex_unlock(&fork_lock);
}

static void reset_child(void)
{
    allocator_after_fork(true);
    openssl_after_fork(true);
    completions_after_fork();
    struct convd_client *client;
    LIST_FOREACH (client, &clients, link) {
        models_after_fork(client, true);
        client_start_session(client);
        client->changed = client->background_thread_cond = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
        /* The child has only this thread, so everything that other threads held is free. */
        connection_pool_reset(client);
        client->reference_count -= client->background_thread_running && client->reference_count > 1;
        client->background_thread_running = false;
        futures_after_fork(client);
    }
    state_unlock();
    pthread_mutex_unlock(&fork_lock);
}

static int atfork_error;

static void register_fork_handlers(void)
{
    atfork_error = pthread_atfork(prepare_fork, resume_parent, reset_child);
}

static bool release_idle_memory(struct convd_client *client)
{
    return allocator_trim(client, NO_TIMEOUT, 0);
}

static void destroy_client(struct convd_client *client)
{
    LIST_REMOVE(client, link);
    allocator_detach_all(client);
    for (int i = 0; i < client->connection_count; i++)
        connection_destroy(client->connections[i]);
    tls_context_free(client->tls_context);
    free(client->releases);
    free(client->token);
    free(client->tenant);
    free(client);
}

static const char *get_option_or_environment(const char *option, const char *variable)
{
    const char *value = option ? option : secure_getenv(variable);
    return value && *value ? value : nullptr;
}

static int64_t get_duration_ns(double seconds, int64_t default_ns)
{
    return seconds > 0 ? clock_from_seconds(seconds) : default_ns;
}

static int create_client(const struct convd_options *options, struct convd_client **created)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, register_fork_handlers);
    const char *token = get_option_or_environment(options->token, "CONVD_TOKEN");
    struct convd_client *client = atfork_error ? nullptr : calloc(1, sizeof *client);
    if (!client || !(client->token = strdup(token ? token : "")) ||
        !(client->tenant = strdup(options->tenant ? options->tenant : ""))) {
        free(client ? client->token : nullptr);
        free(client);
        return set_no_memory_error();
    }
    static const struct client_callbacks callbacks = {
        .run_background_thread = background_thread_run,
        .release_idle_memory = release_idle_memory,
        .destroy = destroy_client,
    };
    client->callbacks = &callbacks;
    client->connect_timeout_ns =
        get_duration_ns(options->connect_timeout, DEFAULT_CONNECT_SECONDS * SECOND_NS);
    client->reconnect_timeout_ns =
        get_duration_ns(options->reconnect_timeout, DEFAULT_RECONNECT_SECONDS * SECOND_NS);
    client->timeout_ns = get_duration_ns(options->timeout, NO_TIMEOUT);
    client->interrupted = options->interrupted;
    client->reference_count = 1;
    client->changed = client->background_thread_cond = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    TAILQ_INIT(&client->futures);

    state_lock();
    client->session = ++created_client_count << 32;
    client_start_session(client);
    LIST_INSERT_HEAD(&clients, client, link);
    state_unlock();
    *created = client;
    return client->closed ? set_last_error(CONVD_UNSUPPORTED,
                                           "cannot generate the client key: getrandom failed: %m")
                          : CONVD_OK;
}

/* rpc_perform starts the session before it calls this, which is all that connecting needs. */
static int attempt_nothing(struct rpc_call *, void *)
{
    return CONVD_OK;
}

static int connect_to_url(struct convd_client *client, const char *url)
{
    int code = endpoint_parse(&client->endpoint, url);
    if (!code && client->endpoint.encrypted)
        code = tls_context_create(&client->endpoint, &client->tls_context);
    return code ? code : rpc_perform(client, attempt_nothing, nullptr);
}

static int connect_to_default(struct convd_client *client)
{
    const char *runtime_directory = get_option_or_environment(nullptr, "XDG_RUNTIME_DIR");
    char user_url[URL_SIZE] = "";
    if (runtime_directory) {
        (void)snprintf(user_url, sizeof user_url, "ipc://%s/convd.sock", runtime_directory);
        int code = connect_to_url(client, user_url);
        if (code != CONVD_UNAVAILABLE)
            return code;
    }
    int code = connect_to_url(client, SYSTEM_URL);
    char directory[PATH_MAX], on_demand_url[PATH_MAX + sizeof "ipc:///convd.sock"];
    if (code == CONVD_UNAVAILABLE && user_directory_find(false, directory)) {
        (void)snprintf(on_demand_url, sizeof on_demand_url, "ipc://%s/convd.sock", directory);
        code = connect_to_url(client, on_demand_url);
    }
    if (code != CONVD_UNAVAILABLE)
        return code;
    return set_last_error(code,
                          "no convd daemon answers at %s%s%s; start `convd`, or set CONVD_URL",
                          user_url, runtime_directory ? " or " : "", SYSTEM_URL);
}

int convd_connect(const struct convd_options *options, convd_client **connected)
{
    static const struct convd_options defaults;
    options = options ? options : &defaults;
    *connected = nullptr;
    if (!(options->connect_timeout >= 0 && options->reconnect_timeout >= 0 &&
          options->timeout >= 0))
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "convd_connect: connect_timeout is %g, reconnect_timeout is %g and "
                              "timeout is %g; expected 0 or more seconds for each",
                              options->connect_timeout, options->reconnect_timeout,
                              options->timeout);

    struct convd_client *client = nullptr;
    int code = create_client(options, &client);
    const char *url = get_option_or_environment(options->url, "CONVD_URL");
    if (!code)
        code = url ? connect_to_url(client, url) : connect_to_default(client);
    if (code)
        convd_close(client);
    else
        *connected = client;
    return code;
}

void convd_disconnect(convd_client *client)
{
    if (!client)
        return;
    Convd__Goodbye goodbye = CONVD__GOODBYE__INIT;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_GOODBYE;
    request.goodbye = &goodbye;
    if (!atomic_exchange(&client->closed, true))
        rpc_send_best_effort(client, client->session, &request);

    state_lock();
    client_end_session(client, client->session);
    for (struct connection *connection = client->idle_connections; connection;
         connection = connection->next_idle)
        connection_close(connection);
    allocator_detach_all(client);
    models_release_holders(client);
    state_unlock();
}

void convd_close(convd_client *client)
{
    if (!client)
        return;
    convd_disconnect(client);
    state_lock();
    /* Wait for the background thread, which could otherwise free OpenSSL's objects too late, after
     * OpenSSL's cleanup at exit. */
    for (int64_t deadline_ns = clock_get_ns() + CLEANUP_TIMEOUT_NS;
         client->tls_context && client->background_thread_running && clock_get_ns() < deadline_ns;)
        state_wait(&client->changed, deadline_ns);
    client_unreference(client);
    state_unlock();
}

const char *convd_version(void)
{
    return CONVD_VERSION;
}
