#include "server/config/command_line.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"
#include "server/config/listen_address.h"
#include "server/util/log.h"

static constexpr int EXIT_USAGE = 2;

static const char help_text[] =
    "Usage: convd [OPTION]...\n"
    "Serves convolution, deconvolution and matmul jobs, in the foreground.\n"
    "\n"
    "  --listen URL     ipc:///path, tcp://address:port, or http://address:port for the Open\n"
    "                   Inference Protocol; may be repeated. The default is\n"
    "                   $XDG_RUNTIME_DIR/convd.sock, or else " SYSTEM_SOCKET_PATH "\n"
    "  --config FILE    tenants, limits and models, in INI; SIGHUP reads it again\n"
    "  --cache-dir DIR  directory of the tuning store; the default is ~/.cache/convd\n"
    "  --threads N      CPU threads; the default follows affinity and cgroup limits\n"
    "  --device NAME    cpu, cuda:N, hip:N or emulator; may be repeated. The default is\n"
    "                   every GPU, or else the CPU\n"
    "  --metrics ADDR   address:port for metrics and health checks over HTTP; the default is off\n"
    "  --check          validate the configuration and exit\n"
    "  --loading        until SIGUSR1, clients that open a missing name wait for it\n"
    "  --private        listen in a new directory, print the URL, and stop when stdin closes\n"
    "  --on-demand SEC  detach once serving, and stop after SEC seconds without clients or names\n"
    "  --help, --version\n"
    "\n"
    "CONVD_ISA caps the instruction set (generic, avx2, avx512, neon), and\n"
    "CONVD_DISABLE_SOLVERS disables solvers (names, separated by commas).\n"
    "\n"
    "Examples:\n"
    "  convd\n"
    "  convd --config convd.ini --listen ipc://$HOME/convd.sock --listen tcp://127.0.0.1:7410\n";

static int64_t parse_idle_timeout(const char *text)
{
    char *end;
    double seconds = strtod(text, &end);
    if (!*end && seconds >= 0.1 && seconds <= 1e9)
        return clock_from_seconds(seconds);
    log_message(LOG_ERR, "--on-demand is \"%.40s\", expected 0.1 to 1e9 seconds", text);
    exit(EXIT_USAGE);
}

void command_line_parse(struct command_line *options, int count, char **arguments)
{
    /* The first five long options set these keys of the [daemon] section. */
    static const char *const settings[] = {"listen", "cache_dir", "threads", "device", "metrics"};
    static const struct option long_options[] = {{"listen", required_argument, nullptr, 's'},
                                                 {"cache-dir", required_argument, nullptr, 's'},
                                                 {"threads", required_argument, nullptr, 's'},
                                                 {"device", required_argument, nullptr, 's'},
                                                 {"metrics", required_argument, nullptr, 's'},
                                                 {"config", required_argument, nullptr, 'f'},
                                                 {"check", no_argument, nullptr, 'c'},
                                                 {"loading", no_argument, nullptr, 'l'},
                                                 {"private", no_argument, nullptr, 'p'},
                                                 {"on-demand", required_argument, nullptr, 'd'},
                                                 {"help", no_argument, nullptr, 'h'},
                                                 {"version", no_argument, nullptr, 'v'},
                                                 {nullptr, 0, nullptr, 0}};
    struct error error;
    for (int index = 0, option;
         (option = getopt_long(count, arguments, "h", long_options, &index)) >= 0;) {
        if (option == 'h' || option == 'v') {
            fputs(option == 'h' ? help_text : "convd " CONVD_VERSION "\n", stdout);
            exit(EXIT_SUCCESS);
        } else if (option == 'f') {
            options->config_path = optarg;
        } else if (option == 'c') {
            options->check = true;
        } else if (option == 'l') {
            options->loading = true;
        } else if (option == 'p') {
            options->private = true;
        } else if (option == 'd') {
            options->on_demand_timeout_ns = parse_idle_timeout(optarg);
        } else if (option != 's') {
            log_message(LOG_ERR, "convd --help lists the options");
            exit(EXIT_USAGE);
        } else if (config_set(&options->overrides, settings[index], optarg, &error)) {
            log_message(LOG_ERR, "%s", error.message);
            exit(EXIT_USAGE);
        }
    }
    if (optind < count) {
        log_message(LOG_ERR, "unexpected argument \"%s\"; convd --help lists the options",
                    arguments[optind]);
        exit(EXIT_USAGE);
    }
}

static void apply_overrides(struct config *config, const struct config *overrides)
{
    if (overrides->listen.count > 0)
        config->listen = overrides->listen;
    if (overrides->devices.count > 0)
        config->devices = overrides->devices;
    if (overrides->threads > 0)
        config->threads = overrides->threads;
    if (overrides->cache_dir[0])
        memcpy(config->cache_dir, overrides->cache_dir, sizeof config->cache_dir);
    if (overrides->metrics[0])
        memcpy(config->metrics, overrides->metrics, sizeof config->metrics);
}

static enum convd_error add_default_listener(struct config *config, struct error *error)
{
    char url[CONFIG_TEXT_SIZE] = "ipc://" SYSTEM_SOCKET_PATH;
    const char *directory = getenv("XDG_RUNTIME_DIR");
    if (directory && *directory)
        snprintf(url, sizeof url, "ipc://%s/convd.sock", directory);
    return config_set(config, "listen", url, error);
}

/* Uses systemd's CacheDirectory= if it is set, and otherwise the user's cache directory. */
static void set_default_cache_dir(struct config *config)
{
    static const char *const candidates[][2] = {
        {"CACHE_DIRECTORY", ""}, {"XDG_CACHE_HOME", "/convd"}, {"HOME", "/.cache/convd"}};
    for (size_t i = 0; i < sizeof candidates / sizeof *candidates && !config->cache_dir[0]; i++) {
        const char *directory = getenv(candidates[i][0]);
        if (directory && directory[0] == '/')
            snprintf(config->cache_dir, sizeof config->cache_dir, "%s%s", directory,
                     candidates[i][1]);
    }
}

static enum convd_error check_network(const struct config *config, const char *url,
                                      bool needs_token, struct error *error)
{
    struct listen_address address;
    if (listen_address_parse(&address, url, error))
        return error->code;
    if (address.is_network && !address.is_loopback && !config->trusted_network)
        return SET_ERROR(
            error, CONVD_PERMISSION_DENIED,
            "%s is not a loopback address, and tokens and tensors would cross the network "
            "unencrypted; to allow that, set `trusted_network = yes` under [daemon] in the "
            "configuration file",
            url);
    if (address.is_network && needs_token)
        return SET_ERROR(
            error, CONVD_INVALID_ARGUMENT,
            "%s would reject every client: the network needs a [tenant NAME] with a `token` "
            "in the file that --config names; `convctl token` generates one",
            url);
    return CONVD_OK;
}

static enum convd_error check_metrics(const struct config *config, struct error *error)
{
    struct listen_address address;
    if (config->metrics_token[0] && listen_address_parse_network(&address, config->metrics) &&
        !address.is_loopback && !config->trusted_network)
        return SET_ERROR(
            error, CONVD_PERMISSION_DENIED,
            "metrics_token would cross the network to %s unencrypted; to allow that, set "
            "`trusted_network = yes` under [daemon] in the configuration file",
            config->metrics);
    return CONVD_OK;
}

static enum convd_error load_config(const struct command_line *options, struct config *config,
                                    struct error *error)
{
    if (options->config_path && config_read(config, options->config_path, error))
        return error->code;
    apply_overrides(config, &options->overrides);
    set_default_cache_dir(config);
    if (config->listen.count == 0 && !options->inherits_sockets &&
        add_default_listener(config, error))
        return error->code;
    /* A file without tokens is accepted, because a reload can add or revoke any token. */
    for (int i = 0; i < config->listen.count; i++)
        if (check_network(config, config->listen.text[i], !options->config_path, error))
            return error->code;
    return check_metrics(config, error);
}

struct config *command_line_load_config(const struct command_line *options, struct error *error)
{
    struct config *config = calloc(1, sizeof *config);
    if (!config) {
        (void)SET_NO_MEMORY_ERROR(error);
        return nullptr;
    }
    if (load_config(options, config, error) == CONVD_OK)
        return config;
    command_line_free_config(config);
    return nullptr;
}

void command_line_free_config(struct config *config)
{
    config_free(config);
    free(config);
}
