/* Parses benchdnn's problem descriptors, with the defaults and inference rules of oneDNN's
 * str2desc. */
#include <ctype.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "client/convctl/error.h"
#include "client/convctl/parse/job_file.h"
#include "client/convctl/parse/values.h"

constexpr char AXIS_LETTERS[] = "dhw";
constexpr int MAX_VALUE = 1 << 30;
constexpr int UNSET = -1;

enum { DEPTH, HEIGHT, WIDTH, AXIS_COUNT };

struct axis_spec {
    int64_t in, out, kernel, stride, pad;
    int64_t dilation; /* counts from 0: the usual dilation minus 1 */
};

struct problem_sizes {
    int64_t groups, batch_size, in_channels, out_channels;
    struct axis_spec axis[AXIS_COUNT];
};

/* Advances `*text` past a key such as "mb" or "kh". Returns the key's field in `sizes`, or
 * NULL. */
static int64_t *consume_key(const char **text, struct problem_sizes *sizes)
{
    const char *key = *text;
    *text += key[0] == 'g' || !key[1] ? 1 : 2;
    if (key[0] == 'g')
        return &sizes->groups;
    if (strncmp(key, "mb", 2) == 0)
        return &sizes->batch_size;
    if (strncmp(key, "ic", 2) == 0)
        return &sizes->in_channels;
    if (strncmp(key, "oc", 2) == 0)
        return &sizes->out_channels;

    static const char kind_letters[] = "iokspd";
    const char *letter = key[1] ? strchr(AXIS_LETTERS, key[1]) : nullptr;
    const char *kind = strchr(kind_letters, key[0]);
    if (!letter || !kind)
        return nullptr;
    struct axis_spec *axis = &sizes->axis[letter - AXIS_LETTERS];
    int64_t *fields[] = {&axis->in,     &axis->out, &axis->kernel,
                         &axis->stride, &axis->pad, &axis->dilation};
    return fields[kind - kind_letters];
}

static bool parse_sizes(const char *text, struct problem_sizes *sizes, struct layer_spec *layer)
{
    *sizes = (struct problem_sizes){.groups = 1, .batch_size = 2};
    for (int i = 0; i < AXIS_COUNT; i++)
        sizes->axis[i] = (struct axis_spec){.stride = 1, .pad = UNSET};
    while (*text && *text != 'n') {
        const char *start = text;
        int64_t *value = consume_key(&text, sizes);
        if (!value || !isdigit((unsigned char)*text))
            return set_error("invalid benchdnn descriptor at \"%.20s\"", start);
        if (!consume_integer(&text, value) || *value > MAX_VALUE)
            return set_error("the number in \"%.20s\" is above %d", start, MAX_VALUE);
        text += *text == '_';
    }
    if (*text)
        snprintf(layer->label, sizeof layer->label, "%s", text + 1);
    if (!sizes->groups || !sizes->in_channels || !sizes->out_channels)
        return set_error("ic, oc and g must be above 0");
    if (sizes->in_channels % sizes->groups != 0 || sizes->out_channels % sizes->groups != 0)
        return set_error("ic (%" PRId64 ") and oc (%" PRId64 ") must be multiples of g (%" PRId64
                         ")",
                         sizes->in_channels, sizes->out_channels, sizes->groups);
    return true;
}

static bool is_specified(const struct axis_spec *axis)
{
    return axis->in || axis->out || axis->kernel || axis->dilation || axis->stride != 1 ||
           axis->pad > 0;
}

/* Infers unspecified axes: depth alone means a cube, and height alone a square. Sets `*first_axis`
 * to the outermost spatial axis. */
static bool infer_axes(struct axis_spec *axis, int *first_axis)
{
    bool depth = is_specified(&axis[DEPTH]), height = is_specified(&axis[HEIGHT]);
    bool width = is_specified(&axis[WIDTH]);
    *first_axis = depth ? DEPTH : height ? HEIGHT : WIDTH;
    if (depth && height != width)
        return set_error("with a depth, specify both the height and the width, or neither");
    if (depth && !height)
        axis[HEIGHT] = axis[DEPTH];
    if ((depth || height) && !width)
        axis[WIDTH] = axis[HEIGHT];
    return true;
}

/* Appends one spatial axis to `layer`. Derives the trailing padding from the output size,
 * which a descriptor has instead. */
static bool append_axis(struct axis_spec axis, char letter, bool transposed,
                        struct layer_spec *layer)
{
    if (!axis.in || !axis.kernel || !axis.stride)
        return set_error("i%c, k%c and s%c must be above 0", letter, letter, letter);
    int64_t window = (axis.kernel - 1) * (axis.dilation + 1) + 1;
    int64_t before = axis.pad == UNSET ? 0 : axis.pad, after = before, output_padding = 0;
    if (axis.out) {
        int64_t strided_size = transposed ? axis.in : axis.out,
                full_size = transposed ? axis.out : axis.in;
        int64_t total_padding = (strided_size - 1) * axis.stride + window - full_size;
        before = axis.pad == UNSET ? total_padding / 2 : axis.pad;
        after = total_padding - before;
        output_padding = after < 0 ? -after : 0;
        after += output_padding;
        if (!transposed && output_padding >= axis.stride)
            return set_error("o%c%" PRId64 " would crop the output", letter, axis.out);
    }
    ints_append(&layer->x, axis.in);
    ints_append(&layer->w, axis.kernel);
    ints_append(&layer->job.stride, axis.stride);
    ints_append(&layer->job.dilation, axis.dilation + 1);
    ints_append(&layer->job.padding, before);
    ints_append(&layer->job.padding_after, after);
    if (transposed)
        ints_append(&layer->job.output_padding, output_padding);
    return true;
}

static bool parse_convolution(const char *descriptor, struct layer_spec *layer)
{
    struct problem_sizes sizes;
    int first_axis;
    if (!parse_sizes(descriptor, &sizes, layer) || !infer_axes(sizes.axis, &first_axis))
        return false;
    bool transposed = layer->job.op >= CONVD_DECONV;
    int64_t in = sizes.in_channels, out = sizes.out_channels, groups = sizes.groups;
    layer->job.groups = CONVD_INTS(groups);
    layer->x = CONVD_INTS(sizes.batch_size, in);
    layer->w = transposed ? CONVD_INTS(in, out / groups) : CONVD_INTS(out, in / groups);
    for (int i = first_axis; i < AXIS_COUNT; i++)
        if (!append_axis(sizes.axis[i], AXIS_LETTERS[i], transposed, layer))
            return false;
    return true;
}

/* Parses "2x64x32:2x32x16", optionally followed by the output shape, and by "_n" and a name. */
static bool parse_matmul(const char *descriptor, struct layer_spec *layer)
{
    const char *name = strchrnul(descriptor, '_');
    char *rest = strndupa(descriptor, name - descriptor);
    if (*name)
        snprintf(layer->label, sizeof layer->label, "%s", name + 1 + (name[1] == 'n'));
    const char *a = strsep(&rest, ":"), *b = strsep(&rest, ":");
    if (!b)
        return set_error("invalid benchdnn matmul descriptor: expected a form such as 64x32:32x16");
    return parse_integers(a, &layer->x) && parse_integers(b, &layer->w);
}

bool benchdnn_parse_shapes(const char *descriptor, struct layer_spec *layer)
{
    return layer->job.op == CONVD_MATMUL ? parse_matmul(descriptor, layer)
                                         : parse_convolution(descriptor, layer);
}
