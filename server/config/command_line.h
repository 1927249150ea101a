/* Parses the command line, and merges it with the configuration file. */
#ifndef SERVER_CONFIG_COMMAND_LINE_H
#define SERVER_CONFIG_COMMAND_LINE_H

#include "server/config/config.h"

struct command_line {
    const char *config_path;
    bool check, loading, private;
    int64_t on_demand_timeout_ns; /* 0 without --on-demand */
    bool inherits_sockets;        /* from systemd, so no default listener is added */
    struct config overrides;
};

/* Parses `arguments` into the zeroed `options`. Exits after --help, --version or a usage error. */
void command_line_parse(struct command_line *options, int count, char **arguments);

/* Reads the configuration file, if any, applies the overrides and validates the result. Returns a
 * configuration for command_line_free_config, or NULL with `error` set. */
struct config *command_line_load_config(const struct command_line *options, struct error *error);
void command_line_free_config(struct config *config);

#endif
