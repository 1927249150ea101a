/* The address of a daemon, parsed from a URL. */
#ifndef CLIENT_LIB_BASE_ENDPOINT_H
#define CLIENT_LIB_BASE_ENDPOINT_H

#include <limits.h>
#include <sys/un.h>

constexpr int URL_SIZE = 280;

struct endpoint {
    char url[URL_SIZE]; /* without the ?ca=FILE suffix */
    bool remote, encrypted;
    struct sockaddr_un unix_address;
    char host[256], port[6];
    char ca_file[PATH_MAX]; /* empty for the system's certificate authorities */
};

/* Parses an ipc://, tcp:// or tls+tcp:// `url`. Returns CONVD_OK or CONVD_INVALID_ARGUMENT. */
int endpoint_parse(struct endpoint *endpoint, const char *url);

#endif
