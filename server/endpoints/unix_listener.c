#include "server/endpoints/unix_listener.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "server/state/connection.h"
#include "server/util/async_close.h"

static constexpr int MAX_ACCEPTS_PER_ITERATION = 32;
static constexpr int SOCKET_TYPE = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

/* Accepts and closes one connection. Otherwise the peer would wait, and the event loop would
 * spin. */
static void reject_connection(struct unix_listener *listener)
{
    close(listener->reserve_fd);
    close(accept4(listener->socket, nullptr, nullptr, SOCK_CLOEXEC));
    listener->reserve_fd = fcntl(listener->socket, F_DUPFD_CLOEXEC, 0);
}

static void on_connection(uv_poll_t *poll, int, int)
{
    struct unix_listener *listener = CONTAINER_OF(poll, struct unix_listener, poll);
    for (int i = 0; i < MAX_ACCEPTS_PER_ITERATION; i++) {
        int peer = accept4(listener->socket, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (peer < 0) {
            if (errno == EMFILE || errno == ENFILE)
                reject_connection(listener);
            return;
        }
        struct ucred credentials;
        socklen_t size = sizeof credentials;
        if (getsockopt(peer, SOL_SOCKET, SO_PEERCRED, &credentials, &size) == 0 &&
            credentials.uid != NO_USER)
            connection_open(listener->server, peer, credentials.uid);
        else
            close_socket_async(peer);
    }
}

static bool is_stale(const struct sockaddr_un *name)
{
    int probe = socket(AF_UNIX, SOCKET_TYPE, 0);
    bool refused = probe >= 0 && connect(probe, (const struct sockaddr *)name, sizeof *name) != 0 &&
                   errno == ECONNREFUSED;
    if (probe >= 0)
        close(probe);
    return refused;
}

/* Binds and listens. Returns NULL, or the reason for the failure. The lock keeps two starting
 * daemons from both replacing the file. */
static const char *bind_socket(struct unix_listener *listener, mode_t mode)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    memcpy(name.sun_path, listener->address.text, strlen(listener->address.text));
    listener->lock_fd = open(listener->lock_path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    if (listener->lock_fd < 0)
        return strerror(errno);
    if (flock(listener->lock_fd, LOCK_EX | LOCK_NB) != 0)
        return "another convd is already serving it";

    struct stat existing;
    if (lstat(name.sun_path, &existing) == 0) {
        if (!S_ISSOCK(existing.st_mode))
            return "the file exists and is not a socket";
        if (!is_stale(&name))
            return "another program is already serving it";
        unlink(name.sun_path);
    }
    listener->socket = socket(AF_UNIX, SOCKET_TYPE, 0);
    if (listener->socket < 0)
        return strerror(errno);
    /* Nobody can connect before `listen`, so the file's first mode does no harm. */
    if (bind(listener->socket, (const struct sockaddr *)&name, sizeof name) != 0 ||
        chmod(name.sun_path, mode) != 0 || listen(listener->socket, SOMAXCONN) != 0)
        return strerror(errno);
    return nullptr;
}

/* Starts to accept connections, or cleans up and fails if `failure_reason` is not NULL. */
static enum convd_error start_accepting(struct unix_listener *listener, struct server *server,
                                        const char *failure_reason, struct error *error)
{
    int uv_error =
        failure_reason ? 0 : uv_poll_init(server->loop, &listener->poll, listener->socket);
    if (failure_reason || uv_error) {
        if (listener->socket >= 0)
            close(listener->socket);
        if (listener->lock_fd >= 0)
            close(listener->lock_fd);
        return SET_ERROR(error, CONVD_UNAVAILABLE, "cannot listen on %s: %s",
                         listener->address.text,
                         failure_reason ? failure_reason : uv_strerror(uv_error));
    }
    listener->server = server;
    listener->reserve_fd = fcntl(listener->socket, F_DUPFD_CLOEXEC, 0);
    uv_poll_start(&listener->poll, UV_READABLE, on_connection);
    return CONVD_OK;
}

enum convd_error unix_listener_open(struct unix_listener *listener, struct server *server,
                                    const struct listen_address *address, mode_t mode,
                                    struct error *error)
{
    *listener = (struct unix_listener){.socket = -1, .lock_fd = -1, .address = *address};
    snprintf(listener->lock_path, sizeof listener->lock_path, "%s.lock", address->text);
    if (mode == 0)
        mode = strcmp(address->text, SYSTEM_SOCKET_PATH) == 0 ? 0660 : 0600;
    return start_accepting(listener, server, bind_socket(listener, mode), error);
}

enum convd_error unix_listener_adopt(struct unix_listener *listener, struct server *server,
                                     int socket, struct error *error)
{
    *listener = (struct unix_listener){.socket = socket, .lock_fd = -1};
    struct sockaddr_un name = {};
    getsockname(socket, (struct sockaddr *)&name, &(socklen_t){sizeof name});
    snprintf(listener->address.text, sizeof listener->address.text, "%.*s",
             (int)sizeof name.sun_path - 1, name.sun_path);
    return start_accepting(listener, server, nullptr, error);
}

void unix_listener_close(struct unix_listener *listener)
{
    if (!listener->server)
        return;
    listener->server = nullptr;
    uv_close((uv_handle_t *)&listener->poll, nullptr);
    if (listener->lock_fd >= 0) {
        unlink(listener->address.text);
        unlink(listener->lock_path);
        close(listener->lock_fd);
    }
    close(listener->socket);
    close(listener->reserve_fd);
}
