/* OpenSSL, loaded on first use: linking it would triple the start-up time of every local client. */
#ifndef CLIENT_LIB_TRANSPORT_OPENSSL_LOADER_H
#define CLIENT_LIB_TRANSPORT_OPENSSL_LOADER_H

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>

#define OPENSSL_FUNCTIONS(X)                                                                       \
    X(BIO_free)                                                                                    \
    X(BIO_new_bio_pair)                                                                            \
    X(BIO_nread)                                                                                   \
    X(BIO_nread0)                                                                                  \
    X(BIO_nwrite)                                                                                  \
    X(BIO_nwrite0)                                                                                 \
    X(ERR_clear_error)                                                                             \
    X(ERR_peek_error)                                                                              \
    X(ERR_reason_error_string)                                                                     \
    X(OPENSSL_init_ssl)                                                                            \
    X(SSL_CTX_ctrl)                                                                                \
    X(SSL_CTX_free)                                                                                \
    X(SSL_CTX_load_verify_file)                                                                    \
    X(SSL_CTX_new)                                                                                 \
    X(SSL_CTX_set_default_verify_paths)                                                            \
    X(SSL_CTX_set_verify)                                                                          \
    X(SSL_connect)                                                                                 \
    X(SSL_ctrl)                                                                                    \
    X(SSL_free)                                                                                    \
    X(SSL_get0_param)                                                                              \
    X(SSL_get_error)                                                                               \
    X(SSL_get_verify_result)                                                                       \
    X(SSL_new)                                                                                     \
    X(SSL_read_ex)                                                                                 \
    X(SSL_set1_host)                                                                               \
    X(SSL_set_bio)                                                                                 \
    X(SSL_set_hostflags)                                                                           \
    X(SSL_write_ex)                                                                                \
    X(TLS_client_method)                                                                           \
    X(X509_VERIFY_PARAM_set1_ip_asc)                                                               \
    X(X509_verify_cert_error_string)

/* OpenSSL's macros also work as members of this table, because they expand to these functions. */
extern struct openssl_functions {
#define DECLARE(name) typeof(name) *(name);
    OPENSSL_FUNCTIONS(DECLARE)
#undef DECLARE
} openssl;

/* Loads OpenSSL if necessary, and blocks fork and exit until openssl_leave, so that neither
 * interrupts an OpenSSL call. Must precede every use. Until openssl_leave, which follows a success,
 * the caller must not wait or take the state lock. */
int openssl_enter(void);
void openssl_leave(void);

void openssl_before_fork(void);
void openssl_after_fork(bool in_child);

/* Returns the reason for this thread's last OpenSSL error. */
const char *openssl_get_error_reason(void);

#endif
