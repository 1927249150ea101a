/* Parses benchdnn's command lines and batch files: options, and the descriptors that they apply to.
 */
#include <ctype.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/parse/job_file.h"
#include "client/convctl/parse/values.h"

enum benchdnn_option {
    OPTION_CONV = CONVD_CONV,
    OPTION_DECONV = CONVD_DECONV,
    OPTION_MATMUL = CONVD_MATMUL,
    OPTION_RESET,
    OPTION_DIRECTION,
    OPTION_TYPES,
    OPTION_BATCH_SIZE,
    OPTION_SOURCE_TAG,
    OPTION_WEIGHTS_TAG,
    OPTION_DESTINATION_TAG,
    OPTION_POST_OPS,
    OPTION_BATCH_FILE,
    OPTION_IGNORED, /* controls how benchdnn runs a job, not which job */
};

static bool find_option(const char *token, int *option)
{
    static const struct named_value options[] = {
        {"--conv", OPTION_CONV},
        {"--deconv", OPTION_DECONV},
        {"--matmul", OPTION_MATMUL},
        {"--reset", OPTION_RESET},
        {"--dir", OPTION_DIRECTION},
        {"--dt", OPTION_TYPES},
        {"--mb", OPTION_BATCH_SIZE},
        {"--stag", OPTION_SOURCE_TAG},
        {"--wtag", OPTION_WEIGHTS_TAG},
        {"--dtag", OPTION_DESTINATION_TAG},
        {"--attr-post-ops", OPTION_POST_OPS},
        {"--batch", OPTION_BATCH_FILE},
        {"--alg", OPTION_IGNORED},
        {"--mode", OPTION_IGNORED},
        {"--engine", OPTION_IGNORED},
        {"--skip-impl", OPTION_IGNORED},
        {"--verbose", OPTION_IGNORED},
        {"--max-ms-per-prb", OPTION_IGNORED},
        {"--fix-times-per-prb", OPTION_IGNORED},
        {"--perf-template", OPTION_IGNORED},
        {"--allow-enum-tags-only", OPTION_IGNORED},
        {},
    };
    *option = OPTION_IGNORED;
    size_t length = strcspn(token, "=");
    return (strncmp(token, "-v", 2) == 0 && isdigit((unsigned char)token[2])) ||
           find_name(options, strndupa(token, length < 64 ? length : 64), option);
}

bool benchdnn_is_option(const char *token)
{
    int option;
    return find_option(token, &option);
}

static bool set_direction(const char *value, struct benchdnn_options *options)
{
    static const struct named_value directions[] = {
        {"FWD_B", DIRECTION_FORWARD},
        {"FWD_D", DIRECTION_FORWARD},
        {"FWD_I", DIRECTION_FORWARD},
        {"BWD_D", DIRECTION_BACKWARD_DATA},
        {"BWD_W", DIRECTION_BACKWARD_FILTER},
        {"BWD_WB", DIRECTION_BACKWARD_FILTER},
        {},
    };
    options->without_bias = !names_match(value, "FWD_B");
    return parse_name(directions, value, (int *)&options->direction);
}

/* Parses `value`, which is one type or source:weights:destination. */
static bool set_types(char *value, struct benchdnn_options *options)
{
    static const struct named_value types[] = {{"f32", CONVD_F32},   {"f16", CONVD_F16},
                                               {"bf16", CONVD_BF16}, {"s8", CONVD_I8},
                                               {"s32", CONVD_I32},   {}};
    int type[3] = {}, count = 0;
    while (value && count < COUNT_OF(type))
        if (!parse_name(types, strsep(&value, ":"), &type[count++]))
            return false;
    if (value || count == 2 || (count == 3 && type[0] != type[1]))
        return set_error("expected one type, or three with the first two equal, such as s8:s8:s32");
    options->dtype = type[0];
    options->out_dtype = count == 3 && type[2] != type[0] ? type[2] : CONVD_NONE;
    return true;
}

static bool apply_option(const char *token, struct benchdnn_options *options)
{
    static const struct named_value tags[] = {
        {"any", CONVD_LAYOUT_DEFAULT}, {"abx", CONVD_LAYOUT_NCHW},
        {"ab", CONVD_LAYOUT_NCHW},     {"abc", CONVD_LAYOUT_NCHW},
        {"abcd", CONVD_LAYOUT_NCHW},   {"abcde", CONVD_LAYOUT_NCHW},
        {"nchw", CONVD_LAYOUT_NCHW},   {"axb", CONVD_LAYOUT_NHWC},
        {"acb", CONVD_LAYOUT_NHWC},    {"acdb", CONVD_LAYOUT_NHWC},
        {"acdeb", CONVD_LAYOUT_NHWC},  {"nhwc", CONVD_LAYOUT_NHWC},
        {"aBx4b", CONVD_LAYOUT_NCHW4}, {},
    };
    static const struct named_value weights_tags[] = {
        {"any", CONVD_FILTER_OIHW},  {"abx", CONVD_FILTER_OIHW},  {"ab", CONVD_FILTER_OIHW},
        {"oihw", CONVD_FILTER_OIHW}, {"axb", CONVD_FILTER_OHWI},  {"ohwi", CONVD_FILTER_OHWI},
        {"xba", CONVD_FILTER_HWIO},  {"hwio", CONVD_FILTER_HWIO}, {},
    };
    static const struct named_value post_ops[] = {{"relu", true}, {"", false}, {}};

    int option, relu = false;
    if (!find_option(token, &option))
        return set_error("unsupported benchdnn option");
    const char *equals = strchr(token, '=');
    char *value = strdupa(equals ? equals + 1 : "");
    switch (option) {
    case OPTION_DIRECTION:
        return set_direction(value, options);
    case OPTION_TYPES:
        return set_types(value, options);
    case OPTION_BATCH_SIZE:
        return parse_integer(value, 0, INT32_MAX, &options->batch_size);
    case OPTION_SOURCE_TAG:
        return parse_name(tags, value, (int *)&options->layout);
    case OPTION_WEIGHTS_TAG:
        return parse_name(weights_tags, value, (int *)&options->filter_layout);
    case OPTION_DESTINATION_TAG:
        return parse_name(tags, value, (int *)&options->out_layout);
    case OPTION_POST_OPS:
        if (!find_name(post_ops, value, &relu))
            return set_error("only relu is supported; use --activation for other activations");
        options->relu = relu;
        return true;
    case OPTION_BATCH_FILE:
        return set_error("pass the batch file with --file instead");
    case OPTION_RESET:
        *options = (struct benchdnn_options){.driver = options->driver};
        return true;
    case OPTION_IGNORED:
        return true;
    default:
        options->driver = option;
        return true;
    }
}

static bool parse_layer(const char *token, const struct benchdnn_options *options,
                        struct layer_spec *layer)
{
    bool matmul = options->driver == CONVD_MATMUL || isdigit((unsigned char)token[0]);
    bool forward = matmul || options->direction == DIRECTION_FORWARD;
    *layer = (struct layer_spec){
        .job = {.op = matmul ? CONVD_MATMUL : options->driver + options->direction,
                .layout = options->layout,
                .filter_layout = options->filter_layout},
        .dtype = options->dtype,
        .with_bias = !matmul && !options->without_bias,
    };
    if (forward) {
        layer->job.out_dtype = options->out_dtype;
        layer->job.out_layout = options->out_layout;
        layer->job.activation = options->relu ? CONVD_RELU : CONVD_ACTIVATION_NONE;
    }
    if (!benchdnn_parse_shapes(token, layer))
        return false;
    if (options->batch_size && !matmul)
        layer->x.value[0] = options->batch_size;
    return true;
}

bool benchdnn_read(struct descriptor_reader *reader, char **tokens, int count)
{
    for (int i = strcmp(basename(tokens[0]), "benchdnn") == 0; i < count; i++) {
        struct layer_spec layer;
        bool is_option = tokens[i][0] == '-';
        if (is_option ? !apply_option(tokens[i], &reader->options)
                      : !parse_layer(tokens[i], &reader->options, &layer))
            return prefix_error("%.100s", tokens[i]);
        if (!is_option && !reader->visit(reader->context, &layer))
            return false;
    }
    return true;
}
