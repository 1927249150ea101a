/* A daemon that belongs to one parent process (--private). It listens in a new directory that only
 * its user can enter, and stops when its standard input closes, which happens however the parent
 * exits. */
#ifndef SERVER_PRIVATE_MODE_H
#define SERVER_PRIVATE_MODE_H

#include <uv.h>

#include "server/config/config.h"

struct private_mode {
    char directory[96], url[CONFIG_TEXT_SIZE];
    uv_poll_t input;
    /* NULL unless standard input is being polled. */
    void (*on_parent_exit)(struct private_mode *private_mode);
};

/* Creates the directory and sets `url`. The caller must call private_mode_remove_directory. */
enum convd_error private_mode_create_directory(struct private_mode *private_mode,
                                               struct error *error);
/* Calls private_mode_create_directory, and adds a socket in it to `config`. */
enum convd_error private_mode_prepare(struct private_mode *private_mode, struct config *config,
                                      struct error *error);

/* Prints the URL for the parent, and calls `on_parent_exit` when standard input closes. */
enum convd_error private_mode_start(struct private_mode *private_mode, uv_loop_t *loop,
                                    void (*on_parent_exit)(struct private_mode *private_mode),
                                    struct error *error);

/* Stops polling standard input. Does nothing if `private_mode` is zeroed. */
void private_mode_stop(struct private_mode *private_mode);
/* Removes the directory, if it was created. */
void private_mode_remove_directory(const struct private_mode *private_mode);

#endif
