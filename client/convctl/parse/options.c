#include "client/convctl/parse/options.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/parse/enum_names.h"
#include "client/convctl/parse/job_file.h"
#include "client/convctl/parse/values.h"
#include "common/setting_values.h"

constexpr float DEFAULT_LEAKY_RELU_SLOPE = 0.01F;

static bool set_text(const char *text, void *member)
{
    *(const char **)member = text;
    return *text || set_error("the value is empty");
}

static bool set_switch(const char *text, void *member)
{
    static const struct named_value boolean_names[] = {{"true", 1}, {"false", 0}, {}};
    int value = 0;
    bool parsed = parse_name(boolean_names, text, &value);
    *(bool *)member = value;
    return parsed;
}

static bool set_integers(const char *text, void *member)
{
    return parse_integers(text, member);
}

static bool set_seconds(const char *text, void *member)
{
    return parse_seconds(text, member);
}

static bool set_count(const char *text, void *member)
{
    return parse_integer(text, 1, INT_MAX, member);
}

static bool set_client_count(const char *text, void *member)
{
    return parse_integer(text, 1, MAX_BENCH_CLIENTS, member);
}

static bool set_precision(const char *text, void *member)
{
    *(const char **)member = text;
    return is_valid_precision(text) ||
           set_error("expected " PRECISION_NAMES ", not \"%.60s\"", text);
}

static bool append_text(const char *text, void *member)
{
    struct text_list *list = member;
    return list->count < COUNT_OF(list->text)
               ? set_text(text, &list->text[list->count++])
               : set_error("the option is given more than %d times", list->count);
}

static bool set_dtype(const char *text, void *member)
{
    return parse_name(get_dtype_names(), text, member);
}

static bool set_layout(const char *text, void *member)
{
    return parse_name(get_layout_names(), text, member);
}

static bool set_filter_layout(const char *text, void *member)
{
    return parse_name(get_filter_layout_names(), text, member);
}

static bool set_priority(const char *text, void *member)
{
    int64_t priority;
    if (!parse_integer(text, INT_MIN, INT_MAX, &priority))
        return false;
    *(int *)member = (int)priority;
    return true;
}

static bool set_workspace(const char *text, void *member)
{
    struct convd_job *job = member;
    job->limit_workspace = true;
    return parse_byte_size(text, &job->max_workspace) ||
           set_error("\"%.60s\" is not a size, such as 4096, 64K, 512M or 2G", text);
}

static bool set_padding(const char *text, void *member)
{
    struct convd_job *job = member;
    job->padding = job->padding_after = (struct convd_ints){};
    job->pad_same = names_match(text, "same");
    if (job->pad_same || names_match(text, "valid"))
        return true;

    const char *rest = text;
    int64_t before, after;
    while (job->padding.count < CONVD_MAX_RANK && consume_integer(&rest, &before)) {
        after = before;
        if (*rest == ':') {
            rest++;
            if (!consume_integer(&rest, &after))
                break;
        }
        ints_append(&job->padding, before);
        ints_append(&job->padding_after, after);
        if (!*rest)
            return true;
        if (*rest++ != ',')
            break;
    }
    return set_error("\"%.60s\" is not same, valid, or integers such as 1 or 1,2 or 0:1,0:1", text);
}

static bool consume_parameter(const char **text, float *value)
{
    if (**text != ':' && **text != ',')
        return false;
    char *end;
    *value = strtof(*text + 1, &end);
    bool parsed = end != *text + 1;
    *text = end;
    return parsed;
}

static bool set_activation(const char *text, void *member)
{
    struct convd_job *job = member;
    const char *rest = text + strcspn(text, ":,");
    int kind;
    if (!parse_name(get_activation_names(), strndupa(text, rest - text < 64 ? rest - text : 64),
                    &kind))
        return false;
    job->activation = kind;
    job->alpha = kind == CONVD_LEAKY_RELU ? DEFAULT_LEAKY_RELU_SLOPE : 0;
    job->beta = 0;
    bool complete = true;
    if (kind == CONVD_CLAMP)
        complete = consume_parameter(&rest, &job->alpha) && consume_parameter(&rest, &job->beta);
    else if (kind == CONVD_LEAKY_RELU && *rest)
        complete = consume_parameter(&rest, &job->alpha);
    return (complete && !*rest) ||
           set_error("invalid parameters in \"%.60s\": expected clamp:LOW:HIGH or leaky-relu:SLOPE",
                     text);
}

#define SETTING(member) offsetof(struct settings, member)
#define JOB_SETTING(member) SETTING(layer.job.member)

const struct option_spec option_specs[] = {
    {"output", 'o', "FILE", OPTIONS_OUTPUT, set_text, SETTING(output),
     "a .npy file, - for standard output, or @NAME"},
    {"shared", 0, nullptr, OPTIONS_OUTPUT, set_switch, SETTING(shared),
     "let other tenants read the output @NAME"},
    {"report", 'v', nullptr, OPTIONS_OUTPUT, set_switch, JOB_SETTING(report),
     "show the result, its plan and its times"},
    {"bias", 0, "FILE", OPTIONS_FILES | OPTIONS_EPILOGUE, set_text, SETTING(bias_path),
     "added to each output channel"},
    {"residual", 0, "FILE", OPTIONS_FILES | OPTIONS_EPILOGUE, set_text, SETTING(residual_path),
     "added before the activation"},
    {"x-shape", 0, "SHAPE", OPTIONS_FILES | OPTIONS_X_SHAPE, set_integers, JOB_SETTING(target),
     "the result's shape, for *-backward-data"},
    {"w-shape", 0, "SHAPE", OPTIONS_FILES | OPTIONS_W_SHAPE, set_integers, JOB_SETTING(target),
     "the result's shape, for *-backward-filter"},

    {"x", 0, "SHAPE", OPTIONS_SHAPES, set_integers, SETTING(layer.x),
     "the forward input, as N,C,... in any layout"},
    {"w", 0, "SHAPE", OPTIONS_SHAPES, set_integers, SETTING(layer.w),
     "the filter, in PyTorch's order"},
    {"dtype", 0, "TYPE", OPTIONS_SHAPES, set_dtype, SETTING(layer.dtype),
     "the operands' type: f32 (default), f16, bf16 or i8"},
    {"with-bias", 0, nullptr, OPTIONS_SHAPES, set_switch, SETTING(layer.with_bias), "add a bias"},
    {"with-residual", 0, nullptr, OPTIONS_SHAPES, set_switch, SETTING(layer.with_residual),
     "add a residual"},
    {"file", 'f', "FILE", OPTIONS_PLANS, set_text, SETTING(jobs_path),
     "jobs, one per line; - for standard input"},
    {"resident-filter", 0, nullptr, OPTIONS_PLANS, set_switch, SETTING(resident_filter),
     "the filter is a resident tensor, packed once"},
    {"fresh-filter", 0, nullptr, OPTIONS_PLANS, set_switch, SETTING(fresh_filter),
     "the filter is sent with every job"},
    {"all-plans", 0, nullptr, OPTIONS_BENCH, set_switch, SETTING(all_plans),
     "time every candidate plan, as tune does, but store nothing"},

    {"stride", 0, "N[,N...]", OPTIONS_JOB | OPTIONS_GEOMETRY, set_integers, JOB_SETTING(stride),
     "one number, or one for each spatial axis"},
    {"padding", 0, "PAD", OPTIONS_JOB | OPTIONS_GEOMETRY, set_padding, SETTING(layer.job),
     "1, or 1,2 by axis, or 0:1,0:1 as before:after, or same or valid"},
    {"dilation", 0, "N[,N...]", OPTIONS_JOB | OPTIONS_GEOMETRY, set_integers, JOB_SETTING(dilation),
     "the spacing of filter taps; 1 is dense"},
    {"output-padding", 0, "N[,N...]", OPTIONS_JOB | OPTIONS_OUTPUT_PADDING, set_integers,
     JOB_SETTING(output_padding), "for deconvolution, as in PyTorch"},
    {"groups", 0, "N", OPTIONS_JOB | OPTIONS_GEOMETRY, set_integers, JOB_SETTING(groups),
     "the number of channel groups, as in PyTorch"},
    {"layout", 0, "NAME", OPTIONS_JOB | OPTIONS_LAYOUT, set_layout, JOB_SETTING(layout),
     "nchw (default), nhwc or nchw4"},
    {"out-layout", 0, "NAME", OPTIONS_JOB | OPTIONS_LAYOUT, set_layout, JOB_SETTING(out_layout),
     "the result's layout (default: --layout); any, for @NAME"},
    {"filter-layout", 0, "NAME", OPTIONS_JOB | OPTIONS_GEOMETRY, set_filter_layout,
     JOB_SETTING(filter_layout), "oihw (default), ohwi, hwio or blocked4"},
    {"out-dtype", 0, "TYPE", OPTIONS_JOB | OPTIONS_OPERATOR, set_dtype, JOB_SETTING(out_dtype),
     "f32 from f16 or bf16; i32 (default) or i16 from i8"},
    {"activation", 0, "NAME", OPTIONS_JOB | OPTIONS_EPILOGUE, set_activation, SETTING(layer.job),
     "relu, clamp:LOW:HIGH, leaky-relu[:SLOPE], sigmoid, silu, hard-swish, gelu"},
    {"device", 0, "NAME", OPTIONS_JOB | OPTIONS_RUN, set_text, JOB_SETTING(device),
     "the device to run on, such as cpu or cuda:1"},
    {"solver", 0, "PLAN", OPTIONS_JOB | OPTIONS_FORCED_PLAN, set_text, JOB_SETTING(solver),
     "force a solver or a plan, such as 'repeat(gemm)'"},
    {"direct", 0, nullptr, OPTIONS_JOB | OPTIONS_DIRECT, set_switch, JOB_SETTING(direct),
     "forbid Winograd's methods and FFT"},
    {"tf32", 0, nullptr, OPTIONS_JOB | OPTIONS_RUN, set_switch, JOB_SETTING(tf32), "allow TF32"},
    {"nondeterministic", 0, nullptr, OPTIONS_JOB | OPTIONS_OPERATOR, set_switch,
     JOB_SETTING(nondeterministic), "allow plans whose results vary between runs"},
    {"max-workspace", 0, "SIZE", OPTIONS_JOB | OPTIONS_FORCED_PLAN, set_workspace,
     SETTING(layer.job), "the workspace limit, such as 0 or 64M"},
    {"priority", 0, "N", OPTIONS_JOB | OPTIONS_RUN, set_priority, JOB_SETTING(priority),
     "jobs with a higher priority run first"},
    {"deadline", 0, "TIME", OPTIONS_JOB | OPTIONS_RUN, set_seconds, JOB_SETTING(deadline),
     "cancel the job after this time, such as 2s or 20ms"},

    {"name", 0, "NAME", OPTIONS_LOAD, set_text, SETTING(name),
     "the model's name (default: the file name without .onnx)"},
    {"shared", 0, nullptr, OPTIONS_LOAD, set_switch, SETTING(shared),
     "let other tenants run the model"},
    {"precision", 0, "TYPE", OPTIONS_LOAD | OPTIONS_MODEL_INPUTS, set_precision, SETTING(precision),
     PRECISION_NAMES " (default: the file's own types)"},
    {"warm-up", 0, "SHAPES", OPTIONS_LOAD, append_text, SETTING(warm_up),
     "first run it on inputs of these shapes; may be repeated"},
    {"list", 0, "FILE", OPTIONS_LOAD, set_text, SETTING(list_path),
     "load every model listed in FILE"},

    {"output", 'o', "FILE", OPTIONS_MODEL_OUTPUT, set_text, SETTING(output),
     "a .npy file, or - for standard output"},
    {"x", 0, "SHAPES", OPTIONS_MODEL_INPUTS, set_text, SETTING(input_shapes),
     "the inputs' shapes, such as 1,3,224,224 or '1,128 1,128'"},
    {"clients", 0, "N", OPTIONS_CLIENTS, set_client_count, SETTING(client_count),
     "measure throughput and latency with N concurrent clients"},
    {"duration", 0, "TIME", OPTIONS_CLIENTS, set_seconds, SETTING(duration),
     "the time to measure them for (default: 3s)"},

    {"interval", 0, "TIME", OPTIONS_TOP, set_seconds, SETTING(interval),
     "the time between frames (default: 1s)"},
    {"count", 'n', "N", OPTIONS_TOP, set_count, SETTING(frame_count),
     "stop after N frames (default: unlimited on a terminal, else 1)"},
    {"output", 'o', "FILE", OPTIONS_TRACE, set_text, SETTING(output),
     "a .json file, or - for standard output"},
    {"duration", 0, "TIME", OPTIONS_TRACE, set_seconds, SETTING(duration),
     "the recording time (default: 5s); Ctrl-C stops early"},

    {"json", 0, nullptr, OPTIONS_JSON, set_switch, SETTING(json), "print JSON"},
    {"url", 0, "URL", OPTIONS_DAEMON, set_text, SETTING(url),
     "the daemon's address (default: $CONVD_URL)"},
    {"tenant", 0, "NAME", OPTIONS_DAEMON, set_text, SETTING(tenant),
     "act as this tenant; for administrators"},
    {"timeout", 0, "TIME", OPTIONS_DAEMON, set_seconds, SETTING(timeout),
     "the timeout for requests to the daemon"},
    {"help", 'h', nullptr, OPTIONS_HELP, set_switch, SETTING(help), "show this help"},
    {},
};

const struct option_spec *option_find(const char *name, unsigned groups)
{
    for (const struct option_spec *option = option_specs; option->name; option++)
        if (option->groups & groups && names_match(option->name, name))
            return option;
    return nullptr;
}

bool option_borrows_text(const struct option_spec *option)
{
    return option->parse == set_text;
}

bool option_apply(const struct option_spec *option, const char *text, struct settings *settings)
{
    return option->parse(text, (char *)settings + option->offset);
}

/* Returns the option for "--name", "--name=value", "-n" or "-nvalue", or NULL. Sets `*value` to the
 * value within `argument`, or NULL. */
static const struct option_spec *match_option(const char *argument, unsigned groups,
                                              const char **value)
{
    if (argument[1] == '-') {
        size_t length = strcspn(argument + 2, "=");
        *value = argument[2 + length] ? argument + 3 + length : nullptr;
        return option_find(strndupa(argument + 2, length < 64 ? length : 64), groups);
    }
    *value = argument[2] ? argument + 2 : nullptr;
    for (const struct option_spec *option = option_specs; option->name; option++)
        if (option->groups & groups && option->letter == argument[1])
            return option;
    return nullptr;
}

static bool is_option(const char *argument)
{
    return argument[0] == '-' && argument[1] && !strchr(argument, ' ');
}

bool options_parse(char **arguments, int *count, unsigned groups, struct settings *settings)
{
    int positional_count = 0;
    bool options_ended = false;
    for (int i = 0; i < *count; i++) {
        const char *value = nullptr;
        const struct option_spec *option =
            !options_ended && arguments[i][0] == '-' && arguments[i][1]
                ? match_option(arguments[i], groups, &value)
                : nullptr;
        if (option) {
            if (!value && option->value_name && i + 1 == *count)
                return set_error("--%s needs a value", option->name);
            if (!value)
                value = option->value_name ? arguments[++i] : "true";
            if (!option_apply(option, value, settings))
                return prefix_error("--%s", option->name);
        } else if (!options_ended && strcmp(arguments[i], "--") == 0) {
            options_ended = true;
        } else if (options_ended || !is_option(arguments[i]) ||
                   (groups & OPTIONS_PLANS && benchdnn_is_option(arguments[i]))) {
            options_ended =
                options_ended || (groups & OPTIONS_PLANS && miopen_is_driver(arguments[i]));
            arguments[positional_count++] = arguments[i];
        } else {
            return set_error("this command has no option %.60s", arguments[i]);
        }
    }
    *count = positional_count;
    return true;
}
