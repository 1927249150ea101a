#include "server/model_loader.h"

#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/util/log.h"

static constexpr int LOAD_TIMEOUT_SECONDS = 600;
static constexpr int MAX_ARGUMENTS = 16 + 2 * MAX_WARM_UP_RUNS;
#define TOKEN_VARIABLE "CONVD_TOKEN="

static void load_next_model(struct model_loader *loader);

static void on_child_closed(uv_handle_t *handle)
{
    struct model_loader *loader = CONTAINER_OF(handle, struct model_loader, child);
    loader->has_child = false;
    load_next_model(loader);
}

static void on_child_exit(uv_process_t *child, int64_t status, int signal_number)
{
    struct model_loader *loader = CONTAINER_OF(child, struct model_loader, child);
    timer_cancel(&loader->timeout);
    if ((status || signal_number) && !loader->server->stopping)
        log_message(LOG_ERR, "model %s was not loaded: convctl %s %d", loader->model_name,
                    signal_number ? "was killed by signal" : "exited with status",
                    signal_number ? signal_number : (int)status);
    uv_close((uv_handle_t *)child, on_child_closed);
}

static void on_timeout(struct timer *timer)
{
    struct model_loader *loader = CONTAINER_OF(timer, struct model_loader, timeout);
    log_message(LOG_ERR, "loading model %s has taken over %d s", loader->model_name,
                LOAD_TIMEOUT_SECONDS);
    uv_process_kill(&loader->child, SIGKILL);
}

/* Sets `path`, of PATH_MAX bytes, to the convctl that is installed beside this program. */
static void find_convctl(char *path)
{
    char own_path[PATH_MAX] = "";
    uv_exepath(own_path, &(size_t){sizeof own_path});
    snprintf(path, PATH_MAX, "%s/convctl", dirname(own_path));
}

/* Returns the environment without CONVD_TOKEN, which would replace the child's identity as an
 * administrator, or NULL. The caller frees the array. */
static char **create_child_environment(void)
{
    size_t count = 0;
    while (environ[count])
        count++;
    char **variables = calloc(count + 1, sizeof *variables), **next = variables;
    for (size_t i = 0; variables && i < count; i++)
        if (strncmp(environ[i], TOKEN_VARIABLE, strlen(TOKEN_VARIABLE)) != 0)
            *next++ = environ[i];
    return variables;
}

static char **add_option(char **next, char *option, char *value)
{
    if (*value) {
        *next++ = option;
        *next++ = value;
    }
    return next;
}

static void spawn_child(struct model_loader *loader, struct model_config *model)
{
    char program[PATH_MAX], url[CONFIG_TEXT_SIZE + 8], name[INI_TEXT_SIZE + 1];
    find_convctl(program);
    snprintf(url, sizeof url, "ipc://%s", loader->socket_path);
    snprintf(name, sizeof name, "@%s", model->name);
    char file[PATH_MAX];
    bool is_absolute = model->file[0] == '/';
    snprintf(file, sizeof file, "%s%s%s", is_absolute ? "" : dirname(strdupa(loader->config_path)),
             is_absolute ? "" : "/", model->file);

    char *arguments[MAX_ARGUMENTS] = {"convctl", "load"}, **next = arguments + 2;
    next = add_option(next, "--url", url);
    next = add_option(next, "--name", name);
    next = add_option(next, "--tenant", model->tenant);
    next = add_option(next, "--precision", model->precision);
    for (int i = 0; i < model->warm_up_count; i++)
        next = add_option(next, "--warm-up", model->warm_up[i]);
    if (model->shared)
        *next++ = "--shared";
    add_option(next, "--", file);

    uv_stdio_container_t descriptors[] = {[STDERR_FILENO] = {UV_INHERIT_FD, {.fd = STDERR_FILENO}}};
    uv_process_options_t options = {.file = program,
                                    .args = arguments,
                                    .env = create_child_environment(),
                                    .exit_cb = on_child_exit,
                                    .stdio_count = STDERR_FILENO + 1,
                                    .stdio = descriptors};
    memcpy(loader->model_name, model->name, sizeof loader->model_name);
    loader->has_child = true;
    int uv_error = uv_spawn(loader->server->loop, &loader->child, &options);
    free(options.env);
    if (uv_error) {
        log_message(LOG_ERR, "model %s was not loaded: cannot run %s: %s", model->name, program,
                    uv_strerror(uv_error));
        uv_close((uv_handle_t *)&loader->child, on_child_closed);
        return;
    }
    timer_init(&loader->timeout, on_timeout);
    timer_schedule(&loader->server->timers, &loader->timeout,
                   clock_get_ns() + LOAD_TIMEOUT_SECONDS * SECOND_NS);
}

static void load_next_model(struct model_loader *loader)
{
    const struct config *config = loader->server->config;
    if (loader->server->stopping)
        return;
    bool is_done = loader->next_index >= config->model_count;
    if (!is_done)
        spawn_child(loader, &config->models[loader->next_index++]);
    loader->on_progress(loader, is_done);
}

void model_loader_start(struct model_loader *loader, const char *socket_path)
{
    snprintf(loader->socket_path, sizeof loader->socket_path, "%s", socket_path);
    loader->next_index = 0;
    if (!loader->has_child)
        load_next_model(loader);
}

void model_loader_stop(struct model_loader *loader)
{
    if (loader->has_child && !uv_is_closing((uv_handle_t *)&loader->child))
        uv_process_kill(&loader->child, SIGKILL);
    while (loader->has_child)
        uv_run(loader->server->loop, UV_RUN_ONCE);
}
