#include "client/lib/base/endpoint.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "client/lib/base/error.h"

#define TLS_SCHEME "tls+tcp://"

/* Returns the rest of `text` after `prefix`, or NULL if it does not start with `prefix`. */
static const char *skip_prefix(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) ? nullptr : text + strlen(prefix);
}

static int parse_path(struct endpoint *endpoint, const char *path)
{
    size_t size = strlen(path);
    if (!size || size >= sizeof endpoint->unix_address.sun_path)
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "invalid URL %s: the socket path has %zu bytes, expected 1 to %zu",
                              endpoint->url, size, sizeof endpoint->unix_address.sun_path - 1);
    endpoint->unix_address.sun_family = AF_UNIX;
    memcpy(endpoint->unix_address.sun_path, path, size);
    return CONVD_OK;
}

static int parse_host_and_port(struct endpoint *endpoint, const char *host)
{
    const char *colon = strrchr(host, ':'), *port = colon ? colon + 1 : "";
    size_t host_size = colon ? (size_t)(colon - host) : 0, digit_count = strspn(port, "0123456789");
    if (host_size > 2 && host[0] == '[' && host[host_size - 1] == ']') {
        host++;
        host_size -= 2;
    }
    long port_number = strtol(port, nullptr, 10);
    if (!host_size || host_size >= sizeof endpoint->host || port[digit_count] ||
        digit_count >= sizeof endpoint->port || port_number < 1 || port_number > UINT16_MAX)
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "invalid URL %s: expected %shost:port, with a port from 1 to 65535",
                              endpoint->url, endpoint->encrypted ? TLS_SCHEME : "tcp://");
    endpoint->remote = true;
    memcpy(endpoint->host, host, host_size);
    memcpy(endpoint->port, port, digit_count);
    return CONVD_OK;
}

static int parse_query(struct endpoint *endpoint, const char *query)
{
    const char *file = skip_prefix(query, "?ca=");
    if (!file || !*file || strlen(file) >= sizeof endpoint->ca_file)
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "invalid URL %s%s: only ?ca=FILE may follow the port", endpoint->url,
                              query);
    memcpy(endpoint->ca_file, file, strlen(file));
    return CONVD_OK;
}

int endpoint_parse(struct endpoint *endpoint, const char *url)
{
    *endpoint = (struct endpoint){.encrypted = skip_prefix(url, TLS_SCHEME) != nullptr};
    size_t size = strcspn(url, endpoint->encrypted ? "?" : "");
    if (size >= sizeof endpoint->url)
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "invalid URL of %zu bytes: it is longer than the limit of %d", size,
                              URL_SIZE - 1);
    memcpy(endpoint->url, url, size);
    if (url[size] && parse_query(endpoint, url + size))
        return CONVD_INVALID_ARGUMENT;

    const char *path = skip_prefix(endpoint->url, "ipc://");
    const char *host = skip_prefix(endpoint->url, endpoint->encrypted ? TLS_SCHEME : "tcp://");
    if (path)
        return parse_path(endpoint, path);
    if (host)
        return parse_host_and_port(endpoint, host);
    return set_last_error(
        CONVD_INVALID_ARGUMENT,
        "invalid URL \"%s\": it is neither ipc:///path nor tcp://host:port nor tls+tcp://host:port",
        url);
}
