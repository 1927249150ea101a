/* Creates, configures and destroys the daemon, apart from its endpoints.
 *
 * To run it in process, call server_create, connection_open on one end of a socket pair, uv_run,
 * and finally server_destroy. */
#ifndef SERVER_SERVER_H
#define SERVER_SERVER_H

#include "server/state/server_state.h"

/* Creates a server and opens its devices. `config` must stay valid until it is replaced or the
 * server is destroyed. */
enum convd_error server_create(uv_loop_t *loop, const struct config *config,
                               struct server **created, struct error *error);

/* Applies the tenants, limits and disabled solvers of `config`. Changes nothing on failure. */
enum convd_error server_configure(struct server *server, const struct config *config,
                                  struct error *error);

/* Aborts every unfinished job with `code` and `message`. */
void server_abort_jobs(struct server *server, enum convd_error code, const char *message);

/* Closes every connection and client, runs the loop until their jobs have completed, and frees
 * `server`. Must be called from outside the loop. */
void server_destroy(struct server *server);

#endif
