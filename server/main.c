/* The entry point of convd: opens the endpoints, handles signals and runs the event loop. */
#include <malloc.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "common/spin_backoff.h"
#include "server/config/command_line.h"
#include "server/endpoints/http_server.h"
#include "server/endpoints/inference_listener.h"
#include "server/endpoints/relay_supervisor.h"
#include "server/endpoints/unix_listener.h"
#include "server/gpu_probes.h"
#include "server/model_loader.h"
#include "server/on_demand.h"
#include "server/private_mode.h"
#include "server/rpc/deferred_requests.h"
#include "server/server.h"
#include "server/shutdown.h"
#include "server/systemd.h"
#include "server/transport/relay.h"
#include "server/util/log.h"

static constexpr int64_t LOOP_SLICE_NS = 300000;

static const int handled_signals[] = {SIGTERM, SIGINT, SIGXCPU, SIGHUP, SIGUSR1};
static constexpr size_t SIGNAL_COUNT = sizeof handled_signals / sizeof *handled_signals;
/* These terminate or stop a process by default. Ignored, they leave the system call that raised
 * them to proceed or to return an error. */
static const int ignored_signals[] = {SIGPIPE, SIGXFSZ, SIGTTOU, SIGUSR2};

struct daemon {
    struct command_line options;
    struct config *config;
    struct server *server;
    struct inherited_sockets inherited;
    struct unix_listener listeners[2 * CONFIG_LIST_CAPACITY];
    int listener_count;
    struct relay_supervisor relay_supervisor;
    struct http_server *http_server;
    struct inference_listener inference_listeners[CONFIG_LIST_CAPACITY]; /* by index in `listen` */
    struct conversion_queue conversion_queue;
    uv_signal_t signals[SIGNAL_COUNT];
    struct watchdog watchdog;
    struct model_loader model_loader;
    bool has_loaded_models; /* those that the configuration listed at the start */
    struct private_mode private;
    struct on_demand on_demand;
    struct shutdown_state shutdown_state;
};

static void stop_accepting(struct shutdown_state *shutdown_state)
{
    struct daemon *daemon = CONTAINER_OF(shutdown_state, struct daemon, shutdown_state);
    for (int i = 0; i < daemon->listener_count; i++)
        unix_listener_close(&daemon->listeners[i]);
}

static void begin_shutdown(struct server *server)
{
    struct daemon *daemon = server->owner;
    systemd_notify_stopping();
    shutdown_begin(&daemon->shutdown_state);
}

/* No client is left to collect results, so the second call aborts the jobs. */
static void on_parent_exit(struct private_mode *private)
{
    struct daemon *daemon = CONTAINER_OF(private, struct daemon, private);
    shutdown_begin(&daemon->shutdown_state);
    shutdown_begin(&daemon->shutdown_state);
}

static void update_loading_state(struct daemon *daemon)
{
    daemon->server->loading = daemon->options.loading || !daemon->has_loaded_models;
    retry_deferred_requests(daemon->server);
}

static void on_loader_progress(struct model_loader *loader, bool is_done)
{
    struct daemon *daemon = CONTAINER_OF(loader, struct daemon, model_loader);
    if (is_done && !daemon->has_loaded_models)
        systemd_notify_ready("serving");
    daemon->has_loaded_models |= is_done;
    update_loading_state(daemon);
}

/* The loader needs a local socket, so a daemon without one gets one in a private directory. */
static enum convd_error start_loading_models(struct daemon *daemon, struct error *error)
{
    struct listen_address address;
    if (daemon->config->model_count > 0 && daemon->listener_count == 0) {
        if (private_mode_create_directory(&daemon->private, error) ||
            listen_address_parse(&address, daemon->private.url, error) ||
            unix_listener_open(daemon->listeners, daemon->server, &address, 0, error))
            return error->code;
        daemon->listener_count = 1;
    }
    model_loader_start(&daemon->model_loader, daemon->listeners[0].address.text);
    return CONVD_OK;
}

static void reload_config(struct daemon *daemon)
{
    systemd_notify_reloading();
    struct error error;
    struct config *config = command_line_load_config(&daemon->options, &error);
    if (!config || server_configure(daemon->server, config, &error)) {
        log_message(LOG_ERR, "keeping the old configuration: %s", error.message);
        systemd_notify_ready("serving, with the old configuration");
    } else {
        log_message(LOG_INFO, "reloaded the configuration");
        systemd_notify_ready("serving");
        struct config *old_config = daemon->config;
        daemon->config = config;
        config = old_config;
        if (start_loading_models(daemon, &error))
            log_message(LOG_ERR, "cannot load the models: %s", error.message);
    }
    if (config)
        command_line_free_config(config);
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct daemon *daemon = handle->data;
    if (number == SIGTERM || number == SIGINT) {
        begin_shutdown(daemon->server);
    } else if (number == SIGXCPU) {
        /* The kernel repeats it every second, which must not cancel the remaining jobs. */
        if (daemon->server->stopping)
            return;
        log_message(LOG_ERR, "stopping, because the soft limit RLIMIT_CPU is reached");
        begin_shutdown(daemon->server);
    } else if (number == SIGUSR1) {
        daemon->options.loading = false;
        update_loading_state(daemon);
    } else if (!daemon->server->stopping) {
        reload_config(daemon);
    }
}

static bool is_inherited(const struct daemon *daemon, const struct listen_address *address)
{
    for (int i = 0; i < daemon->inherited.count; i++)
        if (strcmp(daemon->listeners[i].address.text, address->text) == 0)
            return true;
    return false;
}

static enum convd_error open_listeners(struct daemon *daemon,
                                       const struct listen_address *addresses, int count,
                                       struct error *error)
{
    for (int i = 0; i < daemon->inherited.count; i++)
        if (unix_listener_adopt(&daemon->listeners[daemon->listener_count++], daemon->server,
                                daemon->inherited.first + i, error))
            return error->code;
    for (int i = 0; i < count; i++) {
        if (addresses[i].is_network || is_inherited(daemon, &addresses[i]))
            continue;
        if (strcmp(addresses[i].text, SYSTEM_SOCKET_PATH) == 0)
            mkdir(SYSTEM_SOCKET_DIRECTORY, 0755);
        if (unix_listener_open(&daemon->listeners[daemon->listener_count++], daemon->server,
                               &addresses[i], daemon->config->socket_mode, error))
            return error->code;
    }
    return CONVD_OK;
}

/* The network opens first, so that the daemon is fully started once its local socket responds. */
static enum convd_error open_endpoints(struct daemon *daemon, struct error *error)
{
    struct string_list urls = daemon->config->listen;
    struct listen_address addresses[CONFIG_LIST_CAPACITY];
    list_init(&daemon->conversion_queue.waiting);
    list_init(&daemon->conversion_queue.running);
    for (int i = 0; i < urls.count; i++) {
        if (listen_address_parse(&addresses[i], urls.text[i], error))
            return error->code;
        if (addresses[i].is_http &&
            inference_listener_open(&daemon->inference_listeners[i], daemon->server,
                                    &daemon->conversion_queue, &addresses[i], error))
            return error->code;
        if (addresses[i].is_network && !addresses[i].is_http)
            daemon->relay_supervisor.addresses[daemon->relay_supervisor.address_count++] =
                addresses[i];
    }
    if (daemon->relay_supervisor.address_count > 0 &&
        relay_supervisor_open(&daemon->relay_supervisor, daemon->server, error))
        return error->code;
    if (http_server_open(&daemon->http_server, daemon->server, &daemon->relay_supervisor, error) ||
        open_listeners(daemon, addresses, urls.count, error))
        return error->code;

    for (int i = 0; i < daemon->server->device_count; i++)
        log_message(LOG_INFO, "device %s: %s", daemon->server->devices[i]->name,
                    daemon->server->devices[i]->model);
    for (int i = 0; i < daemon->relay_supervisor.address_count; i++)
        log_message(LOG_INFO, "listening on %s", daemon->relay_supervisor.addresses[i].text);
    for (int i = 0; i < urls.count; i++)
        if (addresses[i].is_http)
            log_message(LOG_INFO, "listening on %s", addresses[i].text);
    for (int i = 0; i < daemon->listener_count; i++)
        log_message(LOG_INFO, "listening on ipc://%s", daemon->listeners[i].address.text);
    return CONVD_OK;
}

/* Since Linux 6.12, a thread that requests short time slices preempts busy threads when it wakes,
 * so that requests do not wait behind the device's workers. Older kernels ignore the request. */
static void request_short_time_slices(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } attributes = {};
    if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) != 0 ||
        attributes.policy != SCHED_OTHER)
        return;
    attributes.runtime_ns = LOOP_SLICE_NS;
    syscall(SYS_sched_setattr, 0, &attributes, 0);
}

static void spin_for_event(struct daemon *daemon, struct spin_backoff *spin)
{
    struct server *server = daemon->server;
    int64_t last_ns = server->last_activity_ns, now_ns = clock_get_ns(),
            deadline_ns = now_ns + SPIN_NS;
    /* If the client slept, it may have woken on this core. */
    bool client_slept = now_ns - last_ns > SPIN_NS;
    for (int attempt = 0; !daemon->shutdown_state.is_done; attempt++) {
        /* Counts a miss if another thread holds the core past the deadline, even if a request
         * arrived. */
        if (client_slept)
            sched_yield();
        if (clock_get_ns() >= deadline_ns)
            break;
        uv_run(server->loop, UV_RUN_NOWAIT);
        if (server->last_activity_ns != last_ns) {
            spin_record_success(spin, attempt);
            return;
        }
    }
    spin_record_failure(spin);
}

static bool has_only_one_gpu_job(const struct server *server)
{
    bool is_on_gpu = false;
    for (int i = 0; i < server->device_count; i++)
        is_on_gpu |= server->schedulers[i].running_count > 0 && !server->devices[i]->host_memory;
    return server->unfinished_job_count == 1 && is_on_gpu;
}

/* Spins only just after an event, and only while no job needs the core: for the next request, or
 * for the completion of a GPU job. Each case has its own backoff. */
static void run_loop(struct daemon *daemon)
{
    struct server *server = daemon->server;
    struct spin_backoff request_spin = {}, completion_spin = {};
    for (int64_t seen_ns = server->last_activity_ns; !daemon->shutdown_state.is_done;) {
        struct spin_backoff *spin = server->last_activity_ns == seen_ns ? nullptr
                                    : server->unfinished_job_count == 0 ? &request_spin
                                    : has_only_one_gpu_job(server)      ? &completion_spin
                                                                        : nullptr;
        seen_ns = server->last_activity_ns;
        if (spin && spin_should_poll(spin))
            spin_for_event(daemon, spin);
        else
            uv_run(server->loop, UV_RUN_ONCE);
    }
}

/* Opening a GPU can take seconds. SIGHUP and SIGUSR1 stay pending until their handlers exist. */
static void mask_control_signals(int how)
{
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGHUP);
    sigaddset(&signals, SIGUSR1);
    pthread_sigmask(how, &signals, nullptr);
}

static void do_nothing(uv_work_t *)
{
}

/* libuv creates its threads on first use and aborts if it cannot. Created now, their stacks are
 * also counted before the memory budget is set. */
static void start_thread_pool(uv_loop_t *loop)
{
    static uv_work_t work;
    uv_queue_work(loop, &work, do_nothing, nullptr);
}

static enum convd_error run_server(struct daemon *daemon, uv_loop_t *loop, struct error *error)
{
    start_thread_pool(loop);
    if (server_create(loop, daemon->config, &daemon->server, error))
        return error->code;
    struct server *server = daemon->server;
    request_short_time_slices();
    server->owner = daemon;
    server->on_device_lost = begin_shutdown;
    for (int i = 0; i < server->device_count; i++)
        probes_apply(server->devices[i], daemon->config->cache_dir);
    server->loading = true;
    daemon->model_loader = (struct model_loader){.server = server,
                                                 .config_path = daemon->options.config_path,
                                                 .on_progress = on_loader_progress};
    server->socket_activated = daemon->inherited.count > 0;
    shutdown_init(&daemon->shutdown_state, server, stop_accepting);
    watchdog_start(&daemon->watchdog, server);
    for (size_t i = 0; i < SIGNAL_COUNT; i++) {
        uv_signal_init(loop, &daemon->signals[i]);
        daemon->signals[i].data = daemon;
        uv_signal_start(&daemon->signals[i], on_signal, handled_signals[i]);
    }

    enum convd_error code = open_endpoints(daemon, error);
    if (!code && daemon->options.private)
        code = private_mode_start(&daemon->private, loop, on_parent_exit, error);
    if (!code && daemon->options.on_demand_timeout_ns)
        on_demand_start(&daemon->on_demand, &daemon->shutdown_state,
                        daemon->options.on_demand_timeout_ns);
    if (!code && !(code = start_loading_models(daemon, error))) {
        mask_control_signals(SIG_UNBLOCK);
        run_loop(daemon);
    }
    if (!code && server->device_lost)
        code = SET_ERROR(error, CONVD_DEVICE_LOST, "exiting, because a device is lost");

    stop_accepting(&daemon->shutdown_state);
    model_loader_stop(&daemon->model_loader);
    if (daemon->shutdown_state.has_stuck_device) {
        /* Closing the device would wait for it, and so might its driver's exit handlers. */
        log_message(LOG_ERR, "exiting without waiting for a stuck device");
        private_mode_remove_directory(&daemon->private);
        _exit(EXIT_FAILURE);
    }
    private_mode_stop(&daemon->private);
    for (size_t i = 0; i < SIGNAL_COUNT; i++) {
        uv_close((uv_handle_t *)&daemon->signals[i], nullptr);
        signal(handled_signals[i], SIG_IGN);
    }
    timer_cancel(&daemon->shutdown_state.check_timer);
    timer_cancel(&daemon->watchdog.timer);
    timer_cancel(&daemon->on_demand.timer);
    for (int i = 0; i < CONFIG_LIST_CAPACITY; i++)
        inference_listener_close(&daemon->inference_listeners[i]);
    http_server_close(daemon->http_server);
    relay_supervisor_close(&daemon->relay_supervisor);
    server_destroy(server);
    return code;
}

static void prepare_process(void)
{
    for (size_t i = 0; i < sizeof ignored_signals / sizeof *ignored_signals; i++)
        signal(ignored_signals[i], SIG_IGN);
    mask_control_signals(SIG_BLOCK);
    struct rlimit descriptors;
    if (getrlimit(RLIMIT_NOFILE, &descriptors) == 0) {
        descriptors.rlim_cur = descriptors.rlim_max;
        setrlimit(RLIMIT_NOFILE, &descriptors);
    }
    /* Makes malloc reuse message buffers instead of mapping each one. An idle daemon trims them. */
    mallopt(M_MMAP_THRESHOLD, 2 * CONVD__CONSTANT__MAX_MESSAGE_BYTES);
    mallopt(M_TRIM_THRESHOLD, 8 * CONVD__CONSTANT__MAX_MESSAGE_BYTES);
    /* Each further malloc arena would reserve 64 MiB of address space outside the memory budget. */
    struct rlimit address_space;
    if (getrlimit(RLIMIT_AS, &address_space) == 0 && address_space.rlim_cur != RLIM_INFINITY)
        mallopt(M_ARENA_MAX, 1);
}

static enum convd_error run_daemon(struct daemon *daemon, struct error *error)
{
    struct command_line *options = &daemon->options;
    if (systemd_take_sockets(&daemon->inherited, error) ||
        (options->private && private_mode_prepare(&daemon->private, &options->overrides, error)))
        return error->code;
    options->inherits_sockets = daemon->inherited.count > 0;
    if (!(daemon->config = command_line_load_config(options, error)))
        return error->code;
    if (options->check) {
        puts("the configuration is valid");
        return CONVD_OK;
    }
    if (options->on_demand_timeout_ns && on_demand_detach(&daemon->on_demand, error))
        return error->code;
    uv_loop_t *loop = uv_default_loop();
    return loop ? run_server(daemon, loop, error)
                : SET_ERROR(error, CONVD_UNAVAILABLE, "cannot start the event loop");
}

int main(int count, char **arguments)
{
    prepare_process();
    if (count > 1 && strcmp(arguments[1], RELAY_FLAG) == 0)
        return relay_main(count - 2, arguments + 2);
    if (count == 4 && strcmp(arguments[1], PROBES_ARGUMENT) == 0)
        return probes_main(arguments[2], (int)strtol(arguments[3], nullptr, 10));

    static struct daemon daemon;
    struct error error;
    command_line_parse(&daemon.options, count, arguments);
    enum convd_error code = run_daemon(&daemon, &error);
    if (code)
        log_message(LOG_ERR, "%s", error.message);
    if (daemon.config)
        command_line_free_config(daemon.config);
    private_mode_remove_directory(&daemon.private);
    return code ? EXIT_FAILURE : EXIT_SUCCESS;
}
