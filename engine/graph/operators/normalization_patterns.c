/* Recognizes the normalizations that exporters decompose, with the scale and bias after them:
 *
 *   layer norm   d = x - mean(x); d / sqrt(mean(d^2) + epsilon)
 *   RMS norm     x / sqrt(mean(x^2) + epsilon)
 *   group norm   reshape(InstanceNormalization(reshape(x, [N, groups, -1])), shape(x))
 *
 * The layers of the replaced nodes are deleted later, since nothing reads them. */
#include "engine/graph/operators/normalization.h"

/* Returns input `index` of `node` if that node has `kind`, and otherwise NO_NODE. */
static int get_input_of(const struct lowering *lowering, int node, enum node_kind kind, int index)
{
    return node != NO_NODE && lowering->graph->nodes[node].kind == kind
               ? node_get_input(&lowering->graph->nodes[node], index)
               : NO_NODE;
}

static bool has_one_reader(const struct lowering *lowering, int node)
{
    return node != NO_NODE && lowering->graph->uses[node].reader_count == 1;
}

/* If `*node` has `kind`, one constant input and another that only it reads, moves `*node` to the
 * latter and returns the constant. Otherwise returns an absent value. */
static struct value skip_constant_operand(const struct lowering *lowering, int *node,
                                          enum node_kind kind)
{
    for (int i = 0; i < 2; i++) {
        const int data = get_input_of(lowering, *node, kind, i),
                  constant = get_input_of(lowering, *node, kind, 1 - i);
        if (!has_one_reader(lowering, data) ||
            !is_constant(lowering, &lowering->values[constant]) ||
            !tensor_desc_shapes_equal(&lowering->values[data].array,
                                      &lowering->values[*node].array))
            continue;
        *node = data;
        return lowering->values[constant];
    }
    return (struct value){};
}

static bool is_known_scalar(const struct lowering *lowering, const struct value *value)
{
    return is_known(lowering, value) && tensor_desc_count_elements(&value->array) == 1;
}

/* Returns the node of which `node` is the square, or NO_NODE. */
static int find_squared_node(const struct lowering *lowering, int node)
{
    const int base = get_input_of(lowering, node, NODE_OPERATOR, 0),
              factor = get_input_of(lowering, node, NODE_MULTIPLY, 0);
    if (base == NO_NODE || !node_is_operator(&lowering->graph->nodes[node], OPERATOR_Pow))
        return factor == get_input_of(lowering, node, NODE_MULTIPLY, 1) ? factor : NO_NODE;
    const struct value *exponent =
        &lowering->values[get_input_of(lowering, node, NODE_OPERATOR, 1)];
    return is_known_scalar(lowering, exponent) && get_known_number(lowering, exponent, 0) == 2
               ? base
               : NO_NODE;
}

/* Returns a mask of the axes of `x` with several elements that the mean `node` reduces, or 0 if it
 * drops them. */
static unsigned get_mean_axes(const struct lowering *lowering, int node,
                              const struct tensor_desc *x)
{
    const struct tensor_desc *mean = &lowering->values[node].array;
    unsigned mask = 0;
    for (int i = 0; mean->rank == x->rank && i < min64(x->rank, MAX_RANK); i++)
        mask |= (unsigned)(mean->shape[i] != x->shape[i]) << i;
    return mask;
}

/* Returns whether `value` broadcasts to `x`, and varies only along the axes in `axis_mask`. */
static bool varies_only_along(const struct value *value, const struct tensor_desc *x,
                              unsigned axis_mask)
{
    bool is_valid = value->array.rank <= x->rank;
    for (int i = 0; is_valid && i < value->array.rank; i++)
        is_valid = value->array.shape[i] == 1 || axis_mask >> (i + x->rank - value->array.rank) & 1;
    return is_valid;
}

static struct value match_layer_norm(struct lowering *lowering, int quotient, struct value scale,
                                     struct value bias)
{
    const int numerator = get_input_of(lowering, quotient, NODE_DIVIDE, 0);
    int variance =
        get_input_of(lowering, get_input_of(lowering, quotient, NODE_DIVIDE, 1), NODE_SQRT, 0);
    const struct value epsilon = skip_constant_operand(lowering, &variance, NODE_ADD);
    if (!is_known_scalar(lowering, &epsilon))
        return (struct value){};
    const int square = get_input_of(lowering, variance, NODE_MEAN, 0);
    const struct tensor_desc *array = &lowering->values[numerator].array;
    if (find_squared_node(lowering, square) != numerator ||
        !tensor_desc_shapes_equal(&lowering->values[square].array, array))
        return (struct value){};
    const unsigned mask = get_mean_axes(lowering, variance, array);
    if (!mask || !varies_only_along(&scale, array, mask) || !varies_only_along(&bias, array, mask))
        return (struct value){};
    const int x = get_input_of(lowering, numerator, NODE_SUBTRACT, 0),
              mean = get_input_of(lowering, numerator, NODE_SUBTRACT, 1);
    const bool is_centered = x != NO_NODE && get_input_of(lowering, mean, NODE_MEAN, 0) == x &&
                             tensor_desc_shapes_equal(&lowering->values[x].array, array) &&
                             get_mean_axes(lowering, mean, array) == mask;
    return emit_normalization(lowering, is_centered ? AUX_OP_LAYER_NORM : AUX_OP_RMS_NORM,
                              lowering->values[is_centered ? x : numerator], mask,
                              (float)get_known_number(lowering, &epsilon, 0), scale, bias);
}

static struct value match_group_norm(struct lowering *lowering, int reshape, struct value scale,
                                     struct value bias)
{
    const int norm = get_input_of(lowering, reshape, NODE_RESHAPE, 0);
    if (!has_one_reader(lowering, norm) ||
        !node_is_operator(&lowering->graph->nodes[norm], OPERATOR_InstanceNormalization))
        return (struct value){};
    const struct node *node = &lowering->graph->nodes[norm];
    const int source = get_input_of(lowering, node->inputs[0], NODE_RESHAPE, 0);
    if (source == NO_NODE)
        return (struct value){};
    const struct value x = lowering->values[source];
    const int64_t *groups_shape = lowering->values[norm].array.shape;
    const int64_t group_count = groups_shape[AXIS_C], channel_count = x.array.shape[AXIS_C];
    if (x.array.rank <= AXIS_C || groups_shape[AXIS_N] != x.array.shape[AXIS_N] ||
        !tensor_desc_shapes_equal(&x.array, &lowering->values[reshape].array) ||
        channel_count % group_count || !varies_only_along(&scale, &x.array, 1U << AXIS_C) ||
        !varies_only_along(&bias, &x.array, 1U << AXIS_C))
        return (struct value){};
    struct value parameters[2];
    for (int i = 0; i < 2; i++) {
        parameters[i] = expand_groups(lowering, lowering->values[node->inputs[1 + i]], group_count,
                                      channel_count);
        if (scale.array.dtype)
            parameters[i] =
                emit_binary(lowering, AUX_OP_MULTIPLY, parameters[i],
                            expand_groups(lowering, scale, tensor_desc_count_elements(&scale.array),
                                          channel_count));
    }
    if (bias.array.dtype)
        parameters[1] = emit_binary(
            lowering, AUX_OP_ADD, parameters[1],
            expand_groups(lowering, bias, tensor_desc_count_elements(&bias.array), channel_count));
    const struct attribute *epsilon = node_find_attribute(node, "epsilon");
    return emit_group_norm(lowering, x, group_count, epsilon ? epsilon->floats[0] : DEFAULT_EPSILON,
                           parameters[0], parameters[1]);
}

void match_normalization(struct lowering *lowering)
{
    int node = lowering->node_index;
    struct value *result = &lowering->values[node];
    if ((result->array.dtype != DTYPE_F32 && !dtype_is_half(result->array.dtype)) ||
        is_constant(lowering, result))
        return;
    const struct value bias = skip_constant_operand(lowering, &node, NODE_ADD);
    const struct value scale = skip_constant_operand(lowering, &node, NODE_MULTIPLY);
    struct value fused = match_layer_norm(lowering, node, scale, bias);
    if (!fused.array.dtype)
        fused = match_group_norm(lowering, node, scale, bias);
    if (fused.array.dtype == result->array.dtype)
        *result = fused;
}
