/* TLS on a non-blocking socket. OpenSSL uses memory buffers and never the socket, so it cannot
 * raise SIGPIPE or write to a connection that a forked child shares with its parent. */
#ifndef CLIENT_LIB_TRANSPORT_TLS_H
#define CLIENT_LIB_TRANSPORT_TLS_H

#include <sys/uio.h>

#include "client/lib/base/endpoint.h"

/* The certificate authorities that one client trusts. */
struct tls_context;
struct tls;

int tls_context_create(const struct endpoint *endpoint, struct tls_context **tls_context);
void tls_context_free(struct tls_context *tls_context); /* accepts NULL */

int tls_create(struct tls_context *tls_context, const struct endpoint *endpoint, int fd,
               struct tls **created);
void tls_free(struct tls *tls); /* accepts NULL; sends nothing */

/* Advances the handshake. Returns CONVD_OK, an error code, or -1 with errno set; EAGAIN means that
 * it needs more input. */
int tls_handshake(struct tls *tls, const struct endpoint *endpoint);

/* Equivalents of sendmsg and recv. Accepted bytes may stay buffered until the next tls_send, which
 * tls_has_unsent reports. */
ssize_t tls_send(struct tls *tls, const struct iovec *iovecs, size_t count);
ssize_t tls_receive(struct tls *tls, void *bytes, size_t size);
bool tls_has_unsent(const struct tls *tls);

#endif
