/* Parses "MIOpenDriver conv ..." lines, as MIOPEN_ENABLE_LOGGING_CMD=1 prints them. The flags and
 * their defaults are those of MIOpen's driver/conv_driver.hpp. */
#include <inttypes.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/parse/job_file.h"
#include "client/convctl/parse/values.h"

constexpr int AXIS_COUNT = 3; /* depth, height, width */

enum field {
    IN = 0,
    FILTER = IN + AXIS_COUNT,
    STRIDE = FILTER + AXIS_COUNT,
    PAD = STRIDE + AXIS_COUNT,
    DILATION = PAD + AXIS_COUNT,
    OUTPUT_PAD = DILATION + AXIS_COUNT,
    BATCH = OUTPUT_PAD + AXIS_COUNT,
    IN_CHANNELS,
    OUT_CHANNELS,
    GROUPS,
    SPATIAL_DIM,
    DIRECTIONS,
    BIAS,
    MODE,
    PAD_MODE,
    IN_LAYOUT,
    OUT_LAYOUT,
    FILTER_LAYOUT,
    PAD_VALUE,
    VECTORIZED,
    FIELD_COUNT
};

enum pad_mode { PAD_EXPLICIT, PAD_SAME, PAD_VALID };

static const struct named_value commands[] = {{"conv", CONVD_F32},
                                              {"convfp16", CONVD_F16},
                                              {"convbfp16", CONVD_BF16},
                                              {"convint8", CONVD_I8},
                                              {}};
static const struct named_value modes[] = {{"conv", false}, {"trans", true}, {}};
static const struct named_value pad_modes[] = {
    {"default", PAD_EXPLICIT}, {"same", PAD_SAME}, {"valid", PAD_VALID}, {}};
static const struct named_value layouts[] = {{"NCHW", CONVD_LAYOUT_NCHW},
                                             {"NHWC", CONVD_LAYOUT_NHWC},
                                             {"NCDHW", CONVD_LAYOUT_NCHW},
                                             {"NDHWC", CONVD_LAYOUT_NHWC},
                                             {}};

/* The flags that set a field, followed by those that only control how the driver runs and verifies
 * a job. */
static const struct flag {
    const char *name;
    char letter;
    int64_t default_value;
    const struct named_value *choices;
} flags[] = {
    [IN] = {"in_d", '!', 32, nullptr},
    {"in_h", 'H', 32, nullptr},
    {"in_w", 'W', 32, nullptr},
    [FILTER] = {"fil_d", '@', 3, nullptr},
    {"fil_h", 'y', 3, nullptr},
    {"fil_w", 'x', 3, nullptr},
    [STRIDE] = {"conv_stride_d", '#', 1, nullptr},
    {"conv_stride_h", 'u', 1, nullptr},
    {"conv_stride_w", 'v', 1, nullptr},
    [PAD] = {"pad_d", '$', 0, nullptr},
    {"pad_h", 'p', 0, nullptr},
    {"pad_w", 'q', 0, nullptr},
    [DILATION] = {"dilation_d", '^', 1, nullptr},
    {"dilation_h", 'l', 1, nullptr},
    {"dilation_w", 'j', 1, nullptr},
    [OUTPUT_PAD] = {"trans_output_pad_d", '%', 0, nullptr},
    {"trans_output_pad_h", 'Y', 0, nullptr},
    {"trans_output_pad_w", 'X', 0, nullptr},
    [BATCH] = {"batchsize", 'n', 100, nullptr},
    [IN_CHANNELS] = {"in_channels", 'c', 3, nullptr},
    [OUT_CHANNELS] = {"out_channels", 'k', 32, nullptr},
    [GROUPS] = {"group_count", 'g', 1, nullptr},
    [SPATIAL_DIM] = {"spatial_dim", '_', 2, nullptr},
    [DIRECTIONS] = {"forw", 'F', 0, nullptr},
    [BIAS] = {"bias", 'b', 0, nullptr},
    [MODE] = {"mode", 'm', false, modes},
    [PAD_MODE] = {"pad_mode", 'z', PAD_EXPLICIT, pad_modes},
    [IN_LAYOUT] = {"in_layout", 'I', CONVD_LAYOUT_NCHW, layouts},
    [OUT_LAYOUT] = {"out_layout", 'O', CONVD_LAYOUT_NCHW, layouts},
    [FILTER_LAYOUT] = {"fil_layout", 'f', CONVD_LAYOUT_NCHW, layouts},
    [PAD_VALUE] = {"pad_val", 'r', 0, nullptr},
    [VECTORIZED] = {"tensor_vect", 'Z', 0, nullptr},
    {"vector_length", 'L', 0, nullptr},
    {"iter", 'i', 0, nullptr},
    {"verify", 'V', 0, nullptr},
    {"verification_cache", 'C', 0, nullptr},
    {"time", 't', 0, nullptr},
    {"wall", 'w', 0, nullptr},
    {"search", 's', 0, nullptr},
    {"printconv", 'P', 0, nullptr},
    {"dump_output", 'o', 0, nullptr},
    {"in_data", 'd', 0, nullptr},
    {"weights", 'e', 0, nullptr},
    {"in_bias", 'a', 0, nullptr},
    {"dout_data", 'D', 0, nullptr},
    {"solution", 'S', 0, nullptr},
};

bool miopen_is_driver(const char *token)
{
    return strcmp(basename(token), "MIOpenDriver") == 0;
}

bool miopen_is_command(const char *token)
{
    int dtype;
    return find_name(commands, token, &dtype);
}

static int find_flag(const char *token)
{
    for (int i = 0; token[0] == '-' && i < COUNT_OF(flags); i++)
        if (token[1] == '-' ? strcmp(token + 2, flags[i].name) == 0
                            : token[1] == flags[i].letter && !token[2])
            return i;
    return -1;
}

static bool parse_field(const struct flag *flag, const char *text, int64_t *field)
{
    if (!flag->choices)
        return parse_integer(text, 0, INT32_MAX, field);
    int choice = 0;
    bool parsed = parse_name(flag->choices, text, &choice);
    *field = choice;
    return parsed;
}

static bool parse_fields(char **tokens, int count, int64_t *field)
{
    for (int i = 0; i < FIELD_COUNT; i++)
        field[i] = flags[i].default_value;
    for (int i = 0; i < count; i += 2) {
        int index = find_flag(tokens[i]);
        if (index < 0)
            return set_error("unknown flag %.60s; convctl's options must go before MIOpenDriver",
                             tokens[i]);
        if (i + 1 == count)
            return set_error("%s needs a value", tokens[i]);
        if (index < FIELD_COUNT && !parse_field(&flags[index], tokens[i + 1], &field[index]))
            return prefix_error("%s", tokens[i]);
    }
    if (field[GROUPS] == 0)
        field[GROUPS] = 1;
    if (field[IN_CHANNELS] % field[GROUPS] != 0 || field[OUT_CHANNELS] % field[GROUPS] != 0)
        return set_error("-c (%" PRId64 ") and -k (%" PRId64 ") must be multiples of -g (%" PRId64
                         ")",
                         field[IN_CHANNELS], field[OUT_CHANNELS], field[GROUPS]);
    if (field[SPATIAL_DIM] != 2 && field[SPATIAL_DIM] != 3)
        return set_error("--spatial_dim is %" PRId64 ": expected 2 or 3", field[SPATIAL_DIM]);
    if (field[DIRECTIONS] > 7)
        return set_error("-F is %" PRId64
                         ": expected 0, or a sum of 1 (forward), 2 (data) and 4 (filter)",
                         field[DIRECTIONS]);
    if (field[PAD_VALUE] || field[VECTORIZED])
        return set_error("--pad_val and --tensor_vect must be 0");
    return true;
}

/* Returns true if the driver applies --pad_mode: only to a non-transposed convolution whose taps
 * are adjacent. */
static bool uses_pad_mode(const int64_t *field)
{
    bool undilated = true, pointwise = true;
    for (int axis = AXIS_COUNT - field[SPATIAL_DIM]; axis < AXIS_COUNT; axis++) {
        undilated &= field[DILATION + axis] == 1;
        pointwise &= field[FILTER + axis] == 1;
    }
    return !field[MODE] && (undilated || pointwise);
}

/* Returns the padding of each side of `axis`. MIOpen's "same" rounds an odd total down, so that
 * both sides are equal. */
static int64_t compute_padding(const int64_t *field, int axis)
{
    int64_t stride = field[STRIDE + axis];
    if (field[PAD_MODE] == PAD_EXPLICIT || !uses_pad_mode(field) || stride == 0)
        return field[PAD + axis];
    int64_t remainder = field[IN + axis] % stride;
    int64_t total = field[FILTER + axis] - (remainder ? remainder : stride);
    return field[PAD_MODE] == PAD_SAME && total > 0 ? total / 2 : 0;
}

static struct layer_spec make_layer(const int64_t *field, enum direction direction)
{
    bool transposed = field[MODE];
    int64_t in = field[IN_CHANNELS], out = field[OUT_CHANNELS], groups = field[GROUPS];
    struct layer_spec layer = {
        .job = {.op = get_conv_op(transposed, direction),
                .groups = CONVD_INTS(groups),
                .layout = field[IN_LAYOUT],
                .filter_layout = field[FILTER_LAYOUT] == CONVD_LAYOUT_NHWC ? CONVD_FILTER_OHWI
                                                                           : CONVD_FILTER_OIHW},
        .x = CONVD_INTS(field[BATCH], in),
        .w = transposed ? CONVD_INTS(in, out / groups) : CONVD_INTS(out, in / groups),
    };
    if (direction == DIRECTION_FORWARD) {
        layer.with_bias = field[BIAS];
        layer.job.out_layout = field[OUT_LAYOUT];
    }
    for (int axis = AXIS_COUNT - field[SPATIAL_DIM]; axis < AXIS_COUNT; axis++) {
        ints_append(&layer.x, field[IN + axis]);
        ints_append(&layer.w, field[FILTER + axis]);
        ints_append(&layer.job.stride, field[STRIDE + axis]);
        ints_append(&layer.job.dilation, field[DILATION + axis]);
        ints_append(&layer.job.padding, compute_padding(field, axis));
        if (transposed)
            ints_append(&layer.job.output_padding, field[OUTPUT_PAD + axis]);
    }
    return layer;
}

bool miopen_read(struct descriptor_reader *reader, char **tokens, int count)
{
    int dtype;
    int64_t field[FIELD_COUNT];
    if (!parse_name(commands, count ? tokens[0] : "", &dtype) ||
        !parse_fields(tokens + 1, count - 1, field))
        return prefix_error("MIOpenDriver");

    /* -F 0 means every direction, and int8 has only one. */
    int64_t directions = field[DIRECTIONS] ? field[DIRECTIONS] : dtype == CONVD_I8 ? 1 : 7;
    for (int direction = DIRECTION_FORWARD; direction <= DIRECTION_BACKWARD_FILTER; direction++) {
        struct layer_spec layer = make_layer(field, direction);
        layer.dtype = dtype;
        if (directions >> direction & 1 && !reader->visit(reader->context, &layer))
            return false;
    }
    return true;
}
