/* Reads the inputs and attributes of the current node. */
#include <math.h>
#include <string.h>

#include "engine/graph/lowering/emit.h"

/* Integers are clamped to this magnitude. It exceeds any size, so a slice bound that means "to the
 * end" keeps that meaning, and sums cannot overflow. */
static constexpr double MAX_INTEGER_MAGNITUDE = 0x1p42;

bool has_input(const struct lowering *lowering, int index)
{
    return node_get_input(lowering->node, index) != NO_NODE;
}

struct value get_input(const struct lowering *lowering, int index)
{
    return has_input(lowering, index) ? lowering->values[lowering->node->inputs[index]]
                                      : (struct value){};
}

static bool is_numbers_input(const struct lowering *lowering, int index)
{
    return has_input(lowering, index) &&
           lowering->graph->uses[lowering->node->inputs[index]].is_numbers;
}

struct value get_float_input(struct lowering *lowering, int index)
{
    struct value x = get_input(lowering, index);
    if (!dtype_is_integer(x.array.dtype))
        return x;
    if (!is_numbers_input(lowering, index))
        FAIL_LOWERING(lowering, "input %d is %s, but must have a floating-point type", index,
                      dtype_get_name(x.array.dtype));
    return emit_cast(lowering, x, DTYPE_F32);
}

enum dtype get_common_type(const struct lowering *lowering, int first, int end)
{
    enum dtype dtype = DTYPE_I64;
    for (int i = first; i < end; i++) {
        enum dtype input_dtype = get_input(lowering, i).array.dtype;
        if (input_dtype && !is_numbers_input(lowering, i))
            return input_dtype;
        if (input_dtype && (i == first || dtype == DTYPE_BOOL || !dtype_is_integer(input_dtype)))
            dtype = input_dtype;
    }
    return dtype;
}

struct value cast_input(struct lowering *lowering, int index, enum dtype dtype)
{
    const struct node *source = &lowering->graph->nodes[lowering->node->inputs[index]];
    /* The value of that node has been rounded to float32. */
    if (source->kind == NODE_NUMBERS && dtype == DTYPE_F64)
        return emit_numbers(lowering, source, dtype);
    return emit_cast(lowering, get_input(lowering, index), dtype);
}

struct value get_input_as(struct lowering *lowering, int index, enum dtype dtype)
{
    struct value x = get_input(lowering, index);
    if (x.array.dtype && x.array.dtype != dtype && !is_numbers_input(lowering, index))
        FAIL_LOWERING(lowering, "input %d is %s, but must be %s", index,
                      dtype_get_name(x.array.dtype), dtype_get_name(dtype));
    return x.array.dtype ? cast_input(lowering, index, dtype) : x;
}

bool is_output_used(const struct lowering *lowering, int index)
{
    return !index || (index < lowering->node->settings.parts &&
                      lowering->graph->uses[lowering->node_index + index].live);
}

void set_extra_output(struct lowering *lowering, int index, struct value value)
{
    value.producer_node = NO_NODE;
    if (index < lowering->node->settings.parts)
        lowering->values[lowering->node_index + index] = value;
}

int64_t get_integer_attribute(struct lowering *lowering, const char *name, int64_t default_value)
{
    const struct attribute *attribute = node_find_attribute(lowering->node, name);
    if (attribute && attribute->integer_count != 1)
        FAIL_LOWERING(lowering, "the attribute %s must be one integer", name);
    return attribute ? attribute->integers[0] : default_value;
}

float get_float_attribute(struct lowering *lowering, const char *name, float default_value)
{
    const struct attribute *attribute = node_find_attribute(lowering->node, name);
    if (attribute && attribute->float_count != 1)
        FAIL_LOWERING(lowering, "the attribute %s must be one float", name);
    return attribute ? attribute->floats[0] : default_value;
}

struct integer_list get_list_attribute(const struct lowering *lowering, const char *name)
{
    const struct attribute *attribute = node_find_attribute(lowering->node, name);
    return attribute ? (struct integer_list){attribute->integer_count, attribute->integers}
                     : (struct integer_list){};
}

int get_choice_attribute(const struct lowering *lowering, const char *name)
{
    const struct attribute *attribute = node_find_attribute(lowering->node, name);
    return attribute && lowering->node->operator_id
               ? operator_find_choice(lowering->node->operator_id, name, attribute->text)
               : 0;
}

enum dtype get_type_attribute(struct lowering *lowering, const char *name, enum dtype default_value)
{
    int64_t onnx_type = get_integer_attribute(lowering, name, 0);
    if (onnx_type && !dtype_from_onnx(onnx_type))
        FAIL_UNSUPPORTED(lowering,
                         "the attribute %s is ONNX's type %" PRId64 ", which is not supported",
                         name, onnx_type);
    return onnx_type ? (enum dtype)dtype_from_onnx(onnx_type) : default_value;
}

bool attribute_equals(const struct lowering *lowering, const char *name, const char *text)
{
    const struct attribute *attribute = node_find_attribute(lowering->node, name);
    return attribute && strcmp(attribute->text, text) == 0;
}

struct number_list read_numbers(struct lowering *lowering, int index, const char *name)
{
    struct value value = get_input(lowering, index);
    int64_t count = value.array.dtype ? tensor_desc_count_elements(&value.array) : 0;
    if (count > MAX_FOLDED_ELEMENTS || (count && !is_known(lowering, &value)))
        FAIL_LOWERING(lowering, "%s must be at most %d numbers that are known while planning", name,
                      MAX_FOLDED_ELEMENTS);
    double *numbers = lowering_allocate(lowering, count, sizeof *numbers);
    for (int64_t i = 0; i < count; i++)
        numbers[i] = get_known_number(lowering, &value, i);
    return (struct number_list){(int)count, numbers};
}

struct integer_list read_integers(struct lowering *lowering, int index, const char *name)
{
    struct number_list numbers = read_numbers(lowering, index, name);
    int64_t *integers = lowering_allocate(lowering, numbers.count, sizeof *integers);
    for (int i = 0; i < numbers.count; i++) {
        double number = numbers.values[i];
        if (number != trunc(number))
            FAIL_LOWERING(lowering, "%s[%d] is %g, but must be an integer", name, i, number);
        integers[i] = (int64_t)fmin(fmax(number, -MAX_INTEGER_MAGNITUDE), MAX_INTEGER_MAGNITUDE);
    }
    return (struct integer_list){numbers.count, integers};
}

int64_t read_integer(struct lowering *lowering, int index, const char *name, int64_t default_value)
{
    struct integer_list integers = read_integers(lowering, index, name);
    if (has_input(lowering, index) && integers.count != 1)
        FAIL_LOWERING(lowering, "%s has %d elements, but must have one", name, integers.count);
    return integers.count ? integers.values[0] : default_value;
}

int normalize_axis(struct lowering *lowering, int64_t requested, int rank)
{
    if (!rank)
        FAIL_LOWERING(lowering, "axis is %" PRId64 ", but a scalar has no axes", requested);
    if (requested < -rank || requested >= rank)
        FAIL_LOWERING(lowering, "axis is %" PRId64 ", but must be from %d to %d", requested, -rank,
                      rank - 1);
    return (int)(requested < 0 ? requested + rank : requested);
}

struct integer_list normalize_axes(struct lowering *lowering, struct integer_list axes, int rank)
{
    int64_t *normalized = lowering_allocate(lowering, MAX_RANK, sizeof *normalized);
    unsigned seen_mask = 0;
    for (int i = 0; i < axes.count; i++) {
        int axis = normalize_axis(lowering, axes.values[i], rank);
        if (seen_mask >> axis & 1)
            FAIL_LOWERING(lowering, "axes contains axis %d twice, but its values must be distinct",
                          axis);
        seen_mask |= 1U << axis;
        normalized[i] = axis;
    }
    return (struct integer_list){axes.count, normalized};
}

struct integer_list read_axes(struct lowering *lowering, int index, int rank)
{
    return normalize_axes(lowering,
                          has_input(lowering, index) ? read_integers(lowering, index, "axes")
                                                     : get_list_attribute(lowering, "axes"),
                          rank);
}

struct integer_list read_axes_or_default(struct lowering *lowering, int index, int rank, int count)
{
    static const int64_t all_axes[MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
    if (has_input(lowering, index) || node_find_attribute(lowering->node, "axes"))
        return read_axes(lowering, index, rank);
    if (count > rank)
        FAIL_LOWERING(lowering, "there are values for %d axes, but x has only %d", count, rank);
    return (struct integer_list){count, all_axes};
}

unsigned get_axis_mask(struct integer_list axes)
{
    unsigned mask = 0;
    for (int i = 0; i < axes.count; i++)
        mask |= 1U << axes.values[i];
    return mask;
}
