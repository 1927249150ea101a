/* Defines the options of all commands in one table, which also supplies the keys of JSON lines. */
#ifndef CLIENT_CONVCTL_PARSE_OPTIONS_H
#define CLIENT_CONVCTL_PARSE_OPTIONS_H

#include "client/convctl/parse/layer_spec.h"
#include "common/model_config.h"

constexpr int MAX_BENCH_CLIENTS = 256;

/* Each command accepts a set of these groups. */
enum option_group : unsigned {
    OPTIONS_JOB = 1 << 0,    /* all that describe an operator's job */
    OPTIONS_FILES = 1 << 1,  /* operands in files */
    OPTIONS_OUTPUT = 1 << 2, /* an operator's result */
    OPTIONS_SHAPES = 1 << 3, /* operands as shapes */
    OPTIONS_PLANS = 1 << 4,
    OPTIONS_JSON = 1 << 5,
    OPTIONS_DAEMON = 1 << 6,
    OPTIONS_HELP = 1 << 7,
    OPTIONS_BENCH = 1 << 8,
    OPTIONS_LOAD = 1 << 9,
    OPTIONS_TOP = 1 << 10,
    OPTIONS_TRACE = 1 << 11,
    OPTIONS_MODEL_OUTPUT = 1 << 12,
    OPTIONS_MODEL_INPUTS = 1 << 13, /* synthetic inputs */
    OPTIONS_CLIENTS = 1 << 14,

    /* Subsets of OPTIONS_JOB and OPTIONS_FILES. */
    OPTIONS_RUN = 1 << 15, /* those that also apply to a model */
    OPTIONS_DIRECT = 1 << 16,
    OPTIONS_OPERATOR = 1 << 17, /* those that apply to every operator */
    OPTIONS_FORCED_PLAN = 1 << 18,
    OPTIONS_LAYOUT = 1 << 19,
    OPTIONS_GEOMETRY = 1 << 20,
    OPTIONS_OUTPUT_PADDING = 1 << 21,
    OPTIONS_EPILOGUE = 1 << 22,
    OPTIONS_X_SHAPE = 1 << 23,
    OPTIONS_W_SHAPE = 1 << 24,
};

struct text_list {
    int count;
    const char *text[MAX_WARM_UP_RUNS];
};

struct settings {
    struct layer_spec layer;
    const char *bias_path, *residual_path, *output, *jobs_path, *url;
    const char *name, *list_path, *tenant, *precision, *input_shapes;
    struct text_list warm_up;
    double timeout, interval, duration; /* in seconds */
    int64_t frame_count, client_count;
    bool shared, resident_filter, fresh_filter, all_plans, json, help;
};

struct option_spec {
    const char *name;
    char letter;
    const char *value_name; /* NULL for a switch */
    unsigned groups;        /* a mask of enum option_group */
    /* Parses `text` into `member`, which is at `offset` in `struct settings`. */
    bool (*parse)(const char *text, void *member);
    size_t offset;
    const char *help;
};

/* All options, terminated by an entry with a NULL name. */
extern const struct option_spec option_specs[];

/* Returns the option `name` in `groups`, or NULL. */
const struct option_spec *option_find(const char *name, unsigned groups);
/* Returns true if option_apply stores a pointer to its `text`, which must then outlive the
 * settings. */
bool option_borrows_text(const struct option_spec *option);
/* Parses `text` as the value of `option` into `settings`. A switch accepts "true" or "false". */
bool option_apply(const struct option_spec *option, const char *text, struct settings *settings);

/* Applies the options among the `*count` `arguments`, which exclude the program name. Moves the
 * positional arguments to the front, and sets `*count` to their number. A pasted MIOpenDriver or
 * benchdnn command counts as positional arguments. */
bool options_parse(char **arguments, int *count, unsigned groups, struct settings *settings);

#endif
