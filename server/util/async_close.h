/* Closes descriptors from local peers on background threads, because close() can block indefinitely
 * on a socket with SO_LINGER or on a FUSE file. */
#ifndef SERVER_UTIL_ASYNC_CLOSE_H
#define SERVER_UTIL_ASYNC_CLOSE_H

/* Closes `count` descriptors that a peer passed with SCM_RIGHTS. */
void close_descriptors_async(const int *descriptors, int count);

/* Closes the socket of a peer, whose unread data may carry further descriptors. */
void close_socket_async(int socket);

#endif
