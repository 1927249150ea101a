/* Parses the URLs that the daemon can listen on. */
#ifndef SERVER_CONFIG_LISTEN_ADDRESS_H
#define SERVER_CONFIG_LISTEN_ADDRESS_H

#include <netinet/in.h>

#include "common/error.h"

#define SYSTEM_SOCKET_DIRECTORY "/run/convd"
#define SYSTEM_SOCKET_PATH SYSTEM_SOCKET_DIRECTORY "/convd.sock"

struct listen_address {
    bool is_network, is_loopback, is_http;
    char text[128]; /* a Unix socket's path, or a URL; tcp:// in nanomsg's syntax */
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    } socket; /* valid if `is_network` */
};

/* Parses `host_and_port`, such as "127.0.0.1:7410". Returns false if it is invalid. */
bool listen_address_parse_network(struct listen_address *address, const char *host_and_port);

/* Parses an ipc://, tcp:// or http:// `url`. */
enum convd_error listen_address_parse(struct listen_address *address, const char *url,
                                      struct error *error);

#endif
