/* Declares convctl's commands and the parsed command line that they receive. */
#ifndef CLIENT_CONVCTL_COMMANDS_H
#define CLIENT_CONVCTL_COMMANDS_H

#include "client/convctl/parse/options.h"

struct invocation {
    const struct command *command;
    struct settings settings;
    char **positional_arguments; /* the arguments that are not options */
    int positional_count;
    char **arguments; /* all arguments after the command's name */
    int argument_count;
    convd_client *client; /* NULL until invocation_connect */
};

struct command {
    const char *name, *operands, *summary;
    const char *example; /* the arguments of the example in the help text */
    bool (*run)(struct invocation *invocation);
    unsigned option_groups;                         /* a mask of enum option_group */
    int min_positional_count, max_positional_count; /* of positional arguments */
    /* For a command that takes either a job or a model: these replace `run` and `option_groups`
     * for a model. */
    bool (*run_model)(struct invocation *invocation);
    unsigned model_option_groups;
};

/* All commands, terminated by an entry with a NULL name. */
extern const struct command commands[];

/* Sets `invocation->client`, unless it is connected already. Commands call this as late as
 * possible, so that errors in files are reported even when no daemon runs. */
bool invocation_connect(struct invocation *invocation);

/* Returns false if `settings->output` cannot be written as a .npy file. */
bool check_output_file(const struct settings *settings);

/* The handlers. Each returns false after set_error(). */
bool command_operator(struct invocation *invocation);
bool command_explain(struct invocation *invocation);
bool command_bench(struct invocation *invocation);
bool command_tune(struct invocation *invocation);
bool command_explain_model(struct invocation *invocation);
bool command_bench_model(struct invocation *invocation);
bool command_tune_model(struct invocation *invocation);
bool command_load(struct invocation *invocation);
bool command_run(struct invocation *invocation);
bool command_list(struct invocation *invocation);
bool command_unload(struct invocation *invocation);
bool command_status(struct invocation *invocation);
bool command_top(struct invocation *invocation);
bool command_trace(struct invocation *invocation);
bool command_tensors(struct invocation *invocation);
bool command_jobs(struct invocation *invocation);
bool command_delete(struct invocation *invocation);
bool command_token(struct invocation *invocation);

/* Prints the help text of `command`, or the list of commands if it is NULL. */
void print_help(const struct command *command);

#endif
