/* The HTTP server for metrics and health checks. It has its own thread, and queries the event loop
 * only for a status and a snapshot, so that no scraper can delay a job. */
#ifndef SERVER_ENDPOINTS_HTTP_SERVER_H
#define SERVER_ENDPOINTS_HTTP_SERVER_H

#include "server/endpoints/relay_supervisor.h"

struct http_server;

/* Starts the server. Leaves `opened` unchanged if the `metrics` setting is absent or off. */
enum convd_error http_server_open(struct http_server **opened, struct server *server,
                                  const struct relay_supervisor *supervisor, struct error *error);

/* Stops `http_server`, which may be NULL. It is freed in the next loop iteration. */
void http_server_close(struct http_server *http_server);

/* These are shared with inference_listener.h. */

struct MHD_Connection;
struct MHD_Response;

/* Returns a non-blocking socket that listens on `address`, or -1 with errno set. */
int http_open_socket(const struct listen_address *address);

/* Queues and frees `response`, which may be NULL, with the media `type` and the headers that
 * `status` requires. Returns false if memory has run out. */
bool http_send_response(struct MHD_Connection *connection, unsigned status, const char *type,
                        const char *allowed_methods, struct MHD_Response *response);

#endif
