/* Defines the table of commands, parses the command line and runs the selected command. */
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

#include "client/convctl/commands/models.h"
#include "client/convctl/error.h"
#include "client/convctl/output/format.h"
#include "client/convctl/parse/values.h"

constexpr int EXIT_USAGE = 2;

constexpr unsigned OPERATOR_OPTIONS = OPTIONS_OPERATOR | OPTIONS_RUN | OPTIONS_DIRECT |
                                      OPTIONS_FORCED_PLAN | OPTIONS_OUTPUT | OPTIONS_DAEMON;
constexpr unsigned CONV_OPTIONS = OPERATOR_OPTIONS | OPTIONS_LAYOUT | OPTIONS_GEOMETRY;
constexpr unsigned DECONV_OPTIONS = CONV_OPTIONS | OPTIONS_OUTPUT_PADDING;
constexpr unsigned TUNE_OPTIONS = OPTIONS_OPERATOR | OPTIONS_RUN | OPTIONS_LAYOUT |
                                  OPTIONS_GEOMETRY | OPTIONS_OUTPUT_PADDING | OPTIONS_EPILOGUE |
                                  OPTIONS_FILES | OPTIONS_SHAPES | OPTIONS_PLANS | OPTIONS_JSON |
                                  OPTIONS_DAEMON;
constexpr unsigned PLANNER_OPTIONS = TUNE_OPTIONS | OPTIONS_JOB;
constexpr unsigned MODEL_OPTIONS =
    OPTIONS_MODEL_INPUTS | OPTIONS_RUN | OPTIONS_JSON | OPTIONS_DAEMON;
constexpr unsigned LISTING_OPTIONS = OPTIONS_JSON | OPTIONS_DAEMON;

/* A command without a form for models omits the last two fields. */
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
const struct command commands[] = {
    {"conv", "X W -o Y", "convolution", "x.npy w.npy -o y.npy --bias b.npy --stride 2 --padding 1",
     command_operator, CONV_OPTIONS | OPTIONS_EPILOGUE, 2, 2},
    {"conv-backward-data", "DY W --x-shape SHAPE -o DX", "gradient of a convolution's input",
     "dy.npy w.npy --x-shape 8,64,56,56 --padding 1 -o dx.npy", command_operator,
     CONV_OPTIONS | OPTIONS_X_SHAPE, 2, 2},
    {"conv-backward-filter", "X DY --w-shape SHAPE -o DW", "gradient of a convolution's filter",
     "x.npy dy.npy --w-shape 64,64,3,3 --padding 1 -o dw.npy", command_operator,
     CONV_OPTIONS | OPTIONS_W_SHAPE, 2, 2},
    {"deconv", "X W -o Y", "transposed convolution",
     "x.npy w.npy --stride 2 --padding 1 --output-padding 1 -o y.npy", command_operator,
     DECONV_OPTIONS | OPTIONS_EPILOGUE, 2, 2},
    {"deconv-backward-data", "DY W --x-shape SHAPE -o DX",
     "gradient of a transposed convolution's input",
     "dy.npy w.npy --x-shape 1,128,16,16 --stride 2 -o dx.npy", command_operator,
     DECONV_OPTIONS | OPTIONS_X_SHAPE, 2, 2},
    {"deconv-backward-filter", "X DY --w-shape SHAPE -o DW",
     "gradient of a transposed convolution's filter",
     "x.npy dy.npy --w-shape 128,64,4,4 --stride 2 -o dw.npy", command_operator,
     DECONV_OPTIONS | OPTIONS_W_SHAPE, 2, 2},
    {"bias-backward", "DY -o DB", "gradient of a bias", "dy.npy -o db.npy", command_operator,
     OPERATOR_OPTIONS | OPTIONS_LAYOUT, 1, 1},
    {"matmul", "A B -o C", "matrix product, with NumPy's broadcasting",
     "a.npy b.npy --activation gelu -o c.npy", command_operator,
     OPERATOR_OPTIONS | OPTIONS_EPILOGUE, 2, 2},
    {"copy", "X -o Y", "upload, download, or change a type or layout",
     "w.npy --out-dtype bf16 -o @weights", command_operator, OPERATOR_OPTIONS | OPTIONS_LAYOUT, 1,
     1},
    {"explain", "JOB", "list the plans for a job, or time a model's layers",
     "conv --x 1,64,56,56 --w 64,64,3,3 --padding 1", command_explain, PLANNER_OPTIONS, 0, INT_MAX,
     command_explain_model, MODEL_OPTIONS | OPTIONS_DIRECT},
    {"bench", "JOB", "time a job, or a model under load",
     "MIOpenDriver conv -n 1 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1", command_bench,
     PLANNER_OPTIONS | OPTIONS_BENCH, 0, INT_MAX, command_bench_model,
     MODEL_OPTIONS | OPTIONS_DIRECT | OPTIONS_CLIENTS},
    {"tune", "JOB", "time the plans of a job or a model, and store the fastest",
     "--file tests/shapes.jsonl", command_tune, TUNE_OPTIONS, 0, INT_MAX, command_tune_model,
     MODEL_OPTIONS},
    {"load", "FILE.onnx", "load a network into the daemon, under a name",
     "resnet50.onnx --name classifier", command_load, OPTIONS_LOAD | OPTIONS_DAEMON, 0, 1},
    {"run", "MODEL [NAME=]X... -o Y", "run a network: a name, or an ONNX file",
     "classifier x.npy -o y.npy", command_run,
     OPTIONS_RUN | OPTIONS_DIRECT | OPTIONS_MODEL_OUTPUT | OPTIONS_DAEMON, 1, INT_MAX},
    {"list", "", "list networks, with their versions, holders and memory", "", command_list,
     LISTING_OPTIONS, 0, 0},
    {"unload", "MODEL...", "delete named networks", "classifier", command_unload, OPTIONS_DAEMON, 1,
     INT_MAX},
    {"status", "", "show the daemon's status; exits 0 only if it is healthy", "--json",
     command_status, LISTING_OPTIONS, 0, 0},
    {"top", "", "watch devices, streams, pools, queues and tenants", "--interval 0.5", command_top,
     OPTIONS_TOP | OPTIONS_DAEMON, 0, 0},
    {"trace", "-o FILE", "record a timeline of jobs on streams, for Perfetto",
     "--duration 2s -o trace.json", command_trace, OPTIONS_TRACE | OPTIONS_DAEMON, 0, 0},
    {"tensors", "", "list named tensors", "", command_tensors, LISTING_OPTIONS, 0, 0},
    {"delete", "NAME...", "delete named tensors", "weights", command_delete, OPTIONS_DAEMON, 1,
     INT_MAX},
    {"jobs", "", "list unfinished jobs", "", command_jobs, LISTING_OPTIONS, 0, 0},
    {"token", "", "generate a token for a tenant in the configuration file", "", command_token, 0,
     0, 0},
    {},
};

bool invocation_connect(struct invocation *invocation)
{
    const struct settings *settings = &invocation->settings;
    struct convd_options options = {.url = settings->url,
                                    .tenant = settings->tenant,
                                    .connect_timeout = settings->timeout,
                                    .timeout = settings->timeout};
    return invocation->client || check_status(convd_connect(&options, &invocation->client));
}

static const struct command *find_command(const char *name)
{
    for (const struct command *command = commands; command->name; command++)
        if (names_match(command->name, name))
            return command;
    return nullptr;
}

static bool parse_options(struct invocation *invocation, unsigned groups)
{
    invocation->settings = (struct settings){};
    invocation->positional_count = invocation->argument_count;
    memcpy(invocation->positional_arguments, invocation->arguments,
           invocation->argument_count * sizeof *invocation->arguments);
    return options_parse(invocation->positional_arguments, &invocation->positional_count,
                         groups | OPTIONS_HELP, &invocation->settings);
}

/* Returns whether the arguments of a command that takes a job or a model name a model. */
static bool has_model_argument(struct invocation *invocation)
{
    const struct command *command = invocation->command;
    return command->run_model &&
           (parse_options(invocation, command->model_option_groups) ||
            parse_options(invocation, command->option_groups | command->model_option_groups)) &&
           invocation->positional_count > 0 &&
           is_model_argument(invocation->positional_arguments[0]);
}

static bool parse_arguments(struct invocation *invocation, bool is_model_form)
{
    const struct command *command = invocation->command;
    if (!parse_options(invocation,
                       is_model_form ? command->model_option_groups : command->option_groups))
        return is_model_form && prefix_error("with a model");
    unsigned output_groups = OPTIONS_OUTPUT | OPTIONS_MODEL_OUTPUT | OPTIONS_TRACE;
    if (invocation->settings.help ||
        (invocation->positional_count >= command->min_positional_count &&
         invocation->positional_count <= command->max_positional_count &&
         (invocation->settings.output || !(command->option_groups & output_groups))))
        return true;
    return set_error("usage: convctl %s %s", command->name, command->operands);
}

static bool flush_stdout(void)
{
    return (fflush(stdout) == 0 && !ferror(stdout)) ||
           set_error("cannot write to standard output: %s", strerror(errno));
}

/* Returns the exit status. */
static int dispatch_command(const struct command *command, char **arguments, int argument_count)
{
    struct invocation invocation = {.command = command,
                                    .arguments = arguments,
                                    .argument_count = argument_count,
                                    .positional_arguments =
                                        calloc(argument_count + 1, sizeof *arguments)};
    if (!invocation.positional_arguments) {
        perror("convctl");
        return EXIT_FAILURE;
    }

    int status = EXIT_SUCCESS;
    bool is_model_form = has_model_argument(&invocation);
    if (!parse_arguments(&invocation, is_model_form))
        status = EXIT_USAGE;
    else if (invocation.settings.help)
        print_help(command);
    else if (!(is_model_form ? command->run_model : command->run)(&invocation) || !flush_stdout())
        status = EXIT_FAILURE;

    if (status != EXIT_SUCCESS)
        print_error();
    if (status == EXIT_USAGE)
        fprintf(stderr, "See convctl %s --help.\n", command->name);
    if (invocation.client)
        convd_close(invocation.client);
    free(invocation.positional_arguments);
    return status;
}

int main(int argc, char **argv)
{
    /* Turns exceeding RLIMIT_FSIZE into a write error, after which the temporary file is removed.
     */
    signal(SIGXFSZ, SIG_IGN);

    const char *first_argument = argc > 1 ? argv[1] : "--help";
    if (strcmp(first_argument, "--version") == 0) {
        printf("convctl %s\n", convd_version());
        return EXIT_SUCCESS;
    }
    if (strcmp(first_argument, "--help") == 0 || strcmp(first_argument, "-h") == 0 ||
        strcmp(first_argument, "help") == 0) {
        print_help(argc > 2 ? find_command(argv[2]) : nullptr);
        return argc > 1 ? EXIT_SUCCESS : EXIT_USAGE;
    }
    const struct command *command = find_command(first_argument);
    if (command)
        return dispatch_command(command, argv + 2, argc - 2);
    set_error("%.60s is not a command, and the first argument must be one; see convctl --help",
              first_argument);
    print_error();
    return EXIT_USAGE;
}
