/* Prints the help texts, from the tables of commands and options. */
#include <stdio.h>

#include "client/convctl/commands.h"

constexpr int OPTION_COLUMN = 28;

static const char overview_footer[] =
    "\nExamples:\n"
    "  convctl conv x.npy w.npy -o y.npy --bias b.npy --stride 2 --padding 1\n"
    "  convctl copy w.npy -o @weights && convctl conv x.npy @weights -o y.npy\n"
    "  convctl explain conv --x 1,64,56,56 --w 64,64,3,3 --padding 1\n"
    "  convctl bench mb1_ic64ih56_oc64oh56_kh3ph1\n"
    "  convctl tune --file tests/shapes.jsonl\n"
    "  convctl bench classifier --clients 16\n"
    "  convctl status --json\n"
    "\n"
    "convctl COMMAND --help lists a command's options. $CONVD_URL is the daemon's address\n"
    "(default: the user's daemon, then the system's), and $CONVD_TOKEN is its token.\n";

static const char operand_help[] =
    "\nAn operand is a .npy file, - for standard input, @NAME for a named tensor in the daemon,\n"
    "or TENANT@NAME for one that another tenant shares.\n";

static const char job_format_help[] =
    "\nJOB has one of these formats. Options on the command line override the job's options.\n"
    "  conv --x 1,64,56,56 --w 64,64,3,3 --padding 1     any operator, by its forward shapes\n"
    "  conv x.npy w.npy --padding 1                      or by its operands\n"
    "  MIOpenDriver conv -n 1 -c 64 -H 56 -W 56 ...      pasted, after convctl's own options\n"
    "  --dir=BWD_D mb1_ic64ih56_oc64oh56_kh3ph1          a benchdnn descriptor\n"
    "  --file FILE                                       these or JSON, one job per line\n";

static const char model_help[] =
    "\nMODEL is NAME, @NAME, TENANT@NAME for another tenant's, or FILE.onnx.\n";

static void print_overview(void)
{
    puts("usage: convctl COMMAND [ARGUMENT...] [OPTION...]\n\nCommands:");
    for (const struct command *command = commands; command->name; command++)
        printf("  %-24s%s\n", command->name, command->summary);
    fputs(overview_footer, stdout);
}

static void print_option(const struct option_spec *option)
{
    int width = option->letter ? printf("  -%c, ", option->letter) : printf("  ");
    width += printf("--%s %s", option->name, option->value_name ? option->value_name : "");
    printf("%*s %s\n", OPTION_COLUMN - width, "", option->help);
}

static void print_options(const char *heading, unsigned groups)
{
    printf("\n%s:\n", heading);
    for (const struct option_spec *option = option_specs; option->name; option++)
        if (option->groups & (groups | OPTIONS_HELP))
            print_option(option);
}

void print_help(const struct command *command)
{
    if (!command) {
        print_overview();
        return;
    }
    printf("usage: convctl %s %s%s[OPTION...]\n", command->name, command->operands,
           *command->operands ? " " : "");
    if (command->run_model)
        printf("   or: convctl %s MODEL [[NAME=]X...] [OPTION...]\n", command->name);
    printf("\n%s: %s.\n", command->name, command->summary);
    if (command->option_groups & (OPTIONS_OUTPUT | OPTIONS_PLANS))
        fputs(command->option_groups & OPTIONS_PLANS ? job_format_help : operand_help, stdout);
    if (command->run_model || command->run == command_run)
        fputs(model_help, stdout);
    print_options(command->run_model ? "Options for a job" : "Options", command->option_groups);
    if (command->run_model)
        print_options("Options for a model", command->model_option_groups);
    printf("\nExample:\n  convctl %s %s\n", command->name, command->example);
}
