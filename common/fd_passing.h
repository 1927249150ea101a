/* Sends and receives bytes with file descriptors (SCM_RIGHTS) on a Unix socket. Both functions
 * return what send and recv would, retry on EINTR, and never raise SIGPIPE. */
#ifndef COMMON_FD_PASSING_H
#define COMMON_FD_PASSING_H

#include <stddef.h>
#include <sys/types.h>

/* Sends `size` bytes, and `descriptor` with the first. If `descriptor` is -1, sends only the bytes,
 * and `socket` may be any stream socket. */
ssize_t descriptor_send(int socket, const void *bytes, size_t size, int descriptor);

/* Has capacity for SCM_MAX_FD, Linux's limit for one message, so that the kernel never closes a
 * received descriptor itself. */
struct descriptors {
    int count;
    int fds[253];
};

ssize_t descriptor_receive(int socket, void *bytes, size_t size, struct descriptors *descriptors);

#endif
