#include "server/config/listen_address.h"

#include <arpa/inet.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/un.h>

static constexpr int SCHEME_LENGTH = 6;

static bool parse_host(struct listen_address *address, char *host, uint16_t port)
{
    struct sockaddr_in *v4 = &address->socket.v4;
    struct sockaddr_in6 *v6 = &address->socket.v6;
    size_t length = strlen(host);
    if (host[0] != '[' || host[length - 1] != ']') {
        *v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(port)};
        bool is_valid = strcmp(host, "*") == 0 || inet_pton(AF_INET, host, &v4->sin_addr) == 1;
        address->is_loopback = ntohl(v4->sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
        return is_valid;
    }
    *v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
    host[length - 1] = '\0';
    bool is_valid = inet_pton(AF_INET6, host + 1, &v6->sin6_addr) == 1;
    address->is_loopback = IN6_IS_ADDR_LOOPBACK(&v6->sin6_addr);
    return is_valid;
}

bool listen_address_parse_network(struct listen_address *address, const char *host_and_port)
{
    *address = (struct listen_address){.is_network = true};
    char host[INET6_ADDRSTRLEN + 2];
    const char *colon = strrchr(host_and_port, ':');
    if (!colon || (size_t)(colon - host_and_port) >= sizeof host)
        return false;
    snprintf(host, sizeof host, "%.*s", (int)(colon - host_and_port), host_and_port);
    if (strcmp(host, "localhost") == 0)
        snprintf(host, sizeof host, "127.0.0.1");

    char *end;
    long port = strtol(colon + 1, &end, 10);
    snprintf(address->text, sizeof address->text, "tcp://%s:%ld", host, port);
    return !*end && port >= 1 && port <= UINT16_MAX && parse_host(address, host, (uint16_t)port);
}

enum convd_error listen_address_parse(struct listen_address *address, const char *url,
                                      struct error *error)
{
    if (strncmp(url, "tcp://", SCHEME_LENGTH) == 0 &&
        listen_address_parse_network(address, url + SCHEME_LENGTH))
        return CONVD_OK;
    static const char http_scheme[] = "http://";
    if (strncmp(url, http_scheme, strlen(http_scheme)) == 0 &&
        listen_address_parse_network(address, url + strlen(http_scheme))) {
        address->is_http = true;
        snprintf(address->text, sizeof address->text, "%s", url);
        return CONVD_OK;
    }
    *address = (struct listen_address){.is_network = false};
    if (strncmp(url, "ipc://", SCHEME_LENGTH) != 0 || !url[SCHEME_LENGTH])
        return SET_ERROR(
            error, CONVD_INVALID_ARGUMENT,
            "cannot listen on \"%s\": expected ipc:///path, or tcp://address:port or "
            "http://address:port with an IP address, localhost or * and a port from 1 to 65535",
            url);

    int max_length = (int)sizeof((struct sockaddr_un *)nullptr)->sun_path - 1;
    if (snprintf(address->text, sizeof address->text, "%s", url + SCHEME_LENGTH) > max_length)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "cannot listen on %s: a socket path has at most %d bytes", url,
                         max_length);
    return CONVD_OK;
}
