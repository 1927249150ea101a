#include "client/lib/models/graph_holder.h"

#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* Returns 0 unless `fd` is a socket. */
static ino_t get_socket_inode(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && S_ISSOCK(status.st_mode) ? status.st_ino : 0;
}

void graph_holder_set_socket(struct graph_holder *holder, int fd)
{
    holder->fd = fd;
    holder->inode = get_socket_inode(fd);
}

void graph_holder_release(struct graph_holder **holder)
{
    struct graph_holder *released = *holder;
    *holder = nullptr;
    if (!released || --released->reference_count > 0)
        return;
    /* A child may have closed all that it inherited, and reused the number. */
    if (released->fd >= 0 && get_socket_inode(released->fd) == released->inode)
        close(released->fd);
    free(released);
}
