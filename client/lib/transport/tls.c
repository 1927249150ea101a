#include "client/lib/transport/tls.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

#include "client/lib/base/error.h"
#include "client/lib/transport/openssl_loader.h"

/* Large enough for many records in each system call, and small enough to stay in the cache. */
constexpr size_t BATCH_BYTES = (size_t)256 << 10;
constexpr size_t BUFFER_BYTES = BATCH_BYTES + BATCH_BYTES / 16;

struct tls {
    SSL *session;
    BIO *network; /* the socket's end of the BIO pair */
    int fd;
    bool has_unsent;
};

int tls_context_create(const struct endpoint *endpoint, struct tls_context **tls_context)
{
    int code = openssl_enter();
    if (code)
        return code;
    const char *file = endpoint->ca_file;
    SSL_CTX *ssl_context = openssl.SSL_CTX_new(openssl.TLS_client_method());
    if (!ssl_context || !openssl.SSL_CTX_set_min_proto_version(ssl_context, TLS1_2_VERSION) ||
        (!*file && !openssl.SSL_CTX_set_default_verify_paths(ssl_context)))
        code =
            set_last_error(CONVD_UNSUPPORTED, "cannot set up TLS: %s", openssl_get_error_reason());
    else if (*file && !openssl.SSL_CTX_load_verify_file(ssl_context, file))
        code =
            set_last_error(CONVD_INVALID_ARGUMENT, "cannot read %s as certificates in PEM form: %s",
                           file, openssl_get_error_reason());
    if (code) {
        openssl.SSL_CTX_free(ssl_context);
    } else {
        openssl.SSL_CTX_set_verify(ssl_context, SSL_VERIFY_PEER, nullptr);
        *tls_context = (struct tls_context *)ssl_context;
    }
    openssl_leave();
    return code;
}

void tls_context_free(struct tls_context *tls_context)
{
    if (tls_context && !openssl_enter()) {
        openssl.SSL_CTX_free((SSL_CTX *)tls_context);
        openssl_leave();
    }
}

/* Sets the `host` that the certificate must match. SNI may carry a name, but never an address. */
static bool set_expected_host(SSL *session, const char *host)
{
    openssl.SSL_set_hostflags(session, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
    return openssl.X509_VERIFY_PARAM_set1_ip_asc(openssl.SSL_get0_param(session), host) ||
           (openssl.SSL_set1_host(session, host) &&
            openssl.SSL_set_tlsext_host_name(session, host));
}

int tls_create(struct tls_context *tls_context, const struct endpoint *endpoint, int fd,
               struct tls **created)
{
    int code = openssl_enter();
    if (code)
        return code;
    struct tls *tls = calloc(1, sizeof *tls);
    BIO *ssl_bio;
    if (tls && (tls->session = openssl.SSL_new((SSL_CTX *)tls_context)) &&
        set_expected_host(tls->session, endpoint->host) &&
        openssl.BIO_new_bio_pair(&ssl_bio, BUFFER_BYTES, &tls->network, BUFFER_BYTES)) {
        openssl.SSL_set_bio(tls->session, ssl_bio, ssl_bio);
        tls->fd = fd;
        *created = tls;
    } else {
        code = set_no_memory_error();
    }
    openssl_leave();
    if (code)
        tls_free(tls);
    return code;
}

void tls_free(struct tls *tls)
{
    if (tls && !openssl_enter()) {
        openssl.SSL_free(tls->session);
        openssl.BIO_free(tls->network);
        openssl_leave();
    }
    free(tls);
}

static int fail_with_errno(int error_number)
{
    errno = error_number;
    return -1;
}

/* Sends all encrypted bytes. Returns false, with errno set, if some remain. */
static bool flush_output(struct tls *tls)
{
    char *bytes;
    for (int size; (size = openssl.BIO_nread0(tls->network, &bytes)) > 0;) {
        ssize_t sent = send(tls->fd, bytes, (size_t)size, MSG_NOSIGNAL);
        if (sent < 0)
            return false;
        openssl.BIO_nread(tls->network, &bytes, (int)sent);
    }
    return true;
}

/* Moves bytes from the socket to OpenSSL. Returns false, with errno set, if there are none. */
static bool fill_input(struct tls *tls)
{
    char *free_space;
    int size = openssl.BIO_nwrite0(tls->network, &free_space);
    ssize_t received = recv(tls->fd, free_space, (size_t)size, 0);
    if (received > 0)
        openssl.BIO_nwrite(tls->network, &free_space, (int)received);
    if (received == 0)
        errno = ECONNRESET;
    return received > 0;
}

static int set_handshake_error(const struct tls *tls, const struct endpoint *endpoint)
{
    long verify_result = openssl.SSL_get_verify_result(tls->session);
    if (verify_result == X509_V_OK)
        return set_last_error(CONVD_PROTOCOL,
                              "TLS handshake with %s failed (%s); a daemon's own port takes tcp://",
                              endpoint->url, openssl_get_error_reason());
    bool is_unknown_issuer = verify_result == X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY ||
                             verify_result == X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT ||
                             verify_result == X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN;
    return set_last_error(
        CONVD_UNAUTHENTICATED, "cannot verify the certificate of %s: %s%s", endpoint->url,
        openssl.X509_verify_cert_error_string(verify_result),
        is_unknown_issuer ? "; end the URL with ?ca=FILE to name its certificate authority" : "");
}

int tls_handshake(struct tls *tls, const struct endpoint *endpoint)
{
    int code = openssl_enter();
    if (code)
        return code;
    int state;
    bool sent;
    do {
        state = openssl.SSL_get_error(tls->session, openssl.SSL_connect(tls->session));
        /* Flush after a failure too, to send the alert. */
        sent = flush_output(tls);
    } while (state == SSL_ERROR_WANT_READ && sent && fill_input(tls));
    if (state != SSL_ERROR_NONE && state != SSL_ERROR_WANT_READ)
        code = set_handshake_error(tls, endpoint);
    else if (state != SSL_ERROR_NONE || !sent)
        code = -1;
    openssl_leave();
    return code;
}

/* Encrypts up to BATCH_BYTES of `iovecs` and returns their count. The send buffer must be empty. */
static ssize_t encrypt_batch(struct tls *tls, const struct iovec *iovecs, size_t count)
{
    size_t byte_count = 0;
    for (size_t i = 0; i < count && byte_count < BATCH_BYTES; i++) {
        size_t free_space = BATCH_BYTES - byte_count,
               size = iovecs[i].iov_len < free_space ? iovecs[i].iov_len : free_space;
        if (size && !openssl.SSL_write_ex(tls->session, iovecs[i].iov_base, size, &size))
            return fail_with_errno(EPROTO);
        byte_count += size;
    }
    tls->has_unsent = !flush_output(tls);
    return (ssize_t)byte_count;
}

ssize_t tls_send(struct tls *tls, const struct iovec *iovecs, size_t count)
{
    if (openssl_enter())
        return fail_with_errno(ESHUTDOWN);
    ssize_t byte_count = flush_output(tls) ? encrypt_batch(tls, iovecs, count) : -1;
    openssl_leave();
    return byte_count;
}

ssize_t tls_receive(struct tls *tls, void *bytes, size_t size)
{
    if (openssl_enter())
        return fail_with_errno(ESHUTDOWN);
    size_t byte_count = 0;
    for (size_t read_bytes; byte_count < size;) {
        if (openssl.SSL_read_ex(tls->session, (char *)bytes + byte_count, size - byte_count,
                                &read_bytes)) {
            byte_count += read_bytes;
            continue;
        }
        int state = openssl.SSL_get_error(tls->session, 0);
        errno = state == SSL_ERROR_ZERO_RETURN ? ECONNRESET : EPROTO;
        if (byte_count || state != SSL_ERROR_WANT_READ || !fill_input(tls))
            break;
    }
    openssl_leave();
    return byte_count ? (ssize_t)byte_count : -1;
}

bool tls_has_unsent(const struct tls *tls)
{
    return tls->has_unsent;
}
