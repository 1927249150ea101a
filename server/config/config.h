/* The daemon's settings, from its INI file and its command line. */
#ifndef SERVER_CONFIG_CONFIG_H
#define SERVER_CONFIG_CONFIG_H

#include <stdint.h>
#include <sys/types.h>

#include "common/model_config.h"

static constexpr int CONFIG_TEXT_SIZE = 1024;
static constexpr int CONFIG_LIST_CAPACITY = 16;
static constexpr int TENANT_NAME_SIZE = 33;
static constexpr int TOKEN_SIZE = 129;
static constexpr uid_t NO_USER = (uid_t)-1;

/* A tenant's limits, named as in the configuration file. There, 0 means that one is not set. */
struct tenant_limits {
    int64_t memory, jobs, connections, arenas, weight;
};

struct tenant_config {
    char name[TENANT_NAME_SIZE];
    uid_t user;
    char token[TOKEN_SIZE]; /* padded with zeros */
    struct tenant_limits limits;
    int line_number;
};

struct string_list {
    int count;
    char text[CONFIG_LIST_CAPACITY][CONFIG_TEXT_SIZE];
};

/* The fields are named as in the configuration file. A zero field selects the default. */
struct config {
    struct string_list listen, devices;
    char cache_dir[CONFIG_TEXT_SIZE];
    char disable_solvers[CONFIG_TEXT_SIZE];
    int64_t threads, socket_mode, trusted_network, lease_seconds, relay_memory, relay_connections;
    int64_t stuck_seconds, gpu_idle_seconds;
    char metrics[CONFIG_TEXT_SIZE], metrics_token[TOKEN_SIZE];
    char http_tenant[CONFIG_TEXT_SIZE];
    int64_t http_max_body, http_connections, http_timeout_seconds;
    struct tenant_limits defaults;
    struct tenant_config *tenants;
    int tenant_count;
    struct model_config *models;
    int model_count;
};

/* Reads `path` into the zeroed `config`. An error names the file, the line and the cause. The
 * caller calls config_free in either case. */
enum convd_error config_read(struct config *config, const char *path, struct error *error);

/* Sets the key `name` of the [daemon] section to `value`. */
enum convd_error config_set(struct config *config, const char *name, const char *value,
                            struct error *error);

/* Returns true, and sets `user`, if `name` has the form uid:N. */
bool config_parse_user_tenant(const char *name, uid_t *user);

void config_free(struct config *config);

#endif
