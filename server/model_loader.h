/* Loads the models of the configuration, one after another. Each is loaded by a `convctl load`
 * child process, which is an ordinary local client, so the daemon never parses an ONNX file. */
#ifndef SERVER_MODEL_LOADER_H
#define SERVER_MODEL_LOADER_H

#include "server/state/server_state.h"

struct model_loader {
    /* The caller sets these and zeroes the other fields. */
    struct server *server;
    const char *config_path;
    /* Called after each model, and with `is_done` after the last. */
    void (*on_progress)(struct model_loader *loader, bool is_done);

    char socket_path[CONFIG_TEXT_SIZE];
    int next_index;
    char model_name[INI_TEXT_SIZE];
    uv_process_t child;
    bool has_child;
    struct timer timeout;
};

/* Loads every model of the server's current configuration through the socket at `socket_path`.
 * Starts over if a previous call has not finished. */
void model_loader_start(struct model_loader *loader, const char *socket_path);

/* Kills the child process, if any, and waits for it. The server must be stopping. */
void model_loader_stop(struct model_loader *loader);

#endif
