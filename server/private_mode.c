#include "server/private_mode.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/util/list.h"

#define DIRECTORY_TEMPLATE "/convd-XXXXXX"

enum convd_error private_mode_create_directory(struct private_mode *private_mode,
                                               struct error *error)
{
    /* Socket paths are limited in length, and batch systems set a long $TMPDIR. */
    const char *parent = getenv("TMPDIR");
    if (!parent || parent[0] != '/' ||
        strlen(parent) + sizeof DIRECTORY_TEMPLATE > sizeof private_mode->directory)
        parent = "/tmp";
    snprintf(private_mode->directory, sizeof private_mode->directory, "%s" DIRECTORY_TEMPLATE,
             parent);
    if (!mkdtemp(private_mode->directory)) {
        private_mode->directory[0] = '\0';
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot create a directory in %s: %s", parent,
                         strerror(errno));
    }
    snprintf(private_mode->url, sizeof private_mode->url, "ipc://%s/convd.sock",
             private_mode->directory);
    return CONVD_OK;
}

enum convd_error private_mode_prepare(struct private_mode *private_mode, struct config *config,
                                      struct error *error)
{
    /* If the parent is a systemd service, these variables are meant for it. */
    unsetenv("NOTIFY_SOCKET");
    unsetenv("WATCHDOG_USEC");
    return private_mode_create_directory(private_mode, error)
               ? error->code
               : config_set(config, "listen", private_mode->url, error);
}

static void on_input(uv_poll_t *poll, int status, int)
{
    char ignored[256];
    ssize_t size = status < 0 ? 0 : read(STDIN_FILENO, ignored, sizeof ignored);
    if (size > 0 || (size < 0 && errno == EAGAIN))
        return;
    uv_poll_stop(poll);
    struct private_mode *private_mode = CONTAINER_OF(poll, struct private_mode, input);
    private_mode->on_parent_exit(private_mode);
}

enum convd_error private_mode_start(struct private_mode *private_mode, uv_loop_t *loop,
                                    void (*on_parent_exit)(struct private_mode *private_mode),
                                    struct error *error)
{
    if (uv_guess_handle(STDIN_FILENO) != UV_NAMED_PIPE ||
        uv_poll_init(loop, &private_mode->input, STDIN_FILENO) != 0)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT, "--private needs a pipe as standard input");
    private_mode->on_parent_exit = on_parent_exit;
    uv_poll_start(&private_mode->input, UV_READABLE, on_input);
    puts(private_mode->url);
    fflush(stdout);
    return CONVD_OK;
}

void private_mode_stop(struct private_mode *private_mode)
{
    if (private_mode->on_parent_exit)
        uv_close((uv_handle_t *)&private_mode->input, nullptr);
    private_mode->on_parent_exit = nullptr;
}

void private_mode_remove_directory(const struct private_mode *private_mode)
{
    if (private_mode->directory[0])
        rmdir(private_mode->directory);
}
