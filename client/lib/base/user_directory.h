/* Locates the directory of the daemon that sessions start on demand. No other user can write to it,
 * so none can substitute the socket. */
#ifndef CLIENT_LIB_BASE_USER_DIRECTORY_H
#define CLIENT_LIB_BASE_USER_DIRECTORY_H

#include <limits.h>

/* Gets the `path` of $XDG_RUNTIME_DIR/convd-on-demand or, if that is unusable, of
 * $HOME/.cache/convd/HOSTNAME. With `create`, creates missing directories below the variable's.
 * Returns false unless each exists, belongs to this user and is not writable by others. */
bool user_directory_find(bool create, char path[PATH_MAX]);

#endif
