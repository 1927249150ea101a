#include "engine/graph/passes/fuse_activations.h"

#include <math.h>

#include "engine/scalar_convert.h"

static constexpr int GELU_FACTOR_COUNT = 3;

static bool is_near(double value, double expected)
{
    return fabs(value - expected) <= 2e-7 * expected;
}

/* A constant of a half type matches if it is `expected` rounded to that type. */
static bool is_scalar(const struct node *node, double expected)
{
    const enum dtype dtype = node->settings.dtype;
    if (node->settings.rank || node->tensor)
        return false;
    if (node->kind == NODE_NUMBERS)
        return is_near(*(const double *)node->data, expected);
    if (node->kind != NODE_CONSTANT || (dtype != DTYPE_F32 && !dtype_is_half(dtype)))
        return false;
    float rounded;
    element_store_float(dtype, &rounded, 0, (float)expected);
    return dtype == DTYPE_F32 ? is_near(*(const float *)node->data, expected)
                              : memcmp(node->data, &rounded, sizeof(uint16_t)) == 0;
}

/* If node `node_index` is a `kind` operation with the constant `scalar`, returns its other input.
 * Otherwise returns NO_NODE. */
static int match_scalar_operation(const struct node *nodes, int node_index, enum node_kind kind,
                                  double scalar)
{
    if (node_index == NO_NODE || nodes[node_index].kind != kind)
        return NO_NODE;
    const int32_t *inputs = nodes[node_index].inputs;
    return is_scalar(&nodes[inputs[1]], scalar)                          ? inputs[0]
           : kind != NODE_DIVIDE && is_scalar(&nodes[inputs[0]], scalar) ? inputs[1]
                                                                         : NO_NODE;
}

/* Returns whether `gate` computes 1 + erf(x / sqrt(2)). */
static bool is_gelu_gate(const struct node *nodes, int gate, int x)
{
    int erf = match_scalar_operation(nodes, gate, NODE_ADD, 1);
    if (erf == NO_NODE || nodes[erf].kind != NODE_ERF)
        return false;
    int scaled = nodes[erf].inputs[0];
    return match_scalar_operation(nodes, scaled, NODE_DIVIDE, M_SQRT2) == x ||
           match_scalar_operation(nodes, scaled, NODE_MULTIPLY, M_SQRT1_2) == x;
}

/* Returns the activation that equals `x` times `gate`, or ACTIVATION_NONE. */
static enum activation_kind match_gated_activation(const struct node *gate, int x)
{
    const struct node_settings *settings = &gate->settings;
    if (gate->input_count != 1 || gate->inputs[0] != x)
        return ACTIVATION_NONE;
    if (gate->kind == NODE_ACTIVATION && settings->activation.kind == ACTIVATION_SIGMOID)
        return ACTIVATION_SILU;
    return gate->kind == NODE_HARD_SIGMOID && is_near(settings->alpha, 1.0 / 6) &&
                   settings->beta == 0.5F
               ? ACTIVATION_HARD_SWISH
               : ACTIVATION_NONE;
}

/* Returns x if `factors` are 0.5, x and its GELU gate in any order, and otherwise NO_NODE. */
static int match_gelu(const struct node *nodes, const int factors[GELU_FACTOR_COUNT])
{
    for (int half = 0; half < GELU_FACTOR_COUNT; half++) {
        int a = factors[(half + 1) % GELU_FACTOR_COUNT],
            b = factors[(half + 2) % GELU_FACTOR_COUNT];
        if (!is_scalar(&nodes[factors[half]], 0.5))
            continue;
        if (is_gelu_gate(nodes, a, b))
            return b;
        if (is_gelu_gate(nodes, b, a))
            return a;
    }
    return NO_NODE;
}

static void replace_with_activation(struct node *node, enum activation_kind kind, int x)
{
    node->kind = NODE_ACTIVATION;
    node->settings.activation = (struct activation){.kind = kind};
    node->input_count = 1;
    *(int32_t *)node->inputs = x;
}

static void fuse_product(struct node *nodes, struct node *product)
{
    for (int side = 0; side < 2 && product->kind == NODE_MULTIPLY; side++) {
        int x = product->inputs[side];
        const struct node *other = &nodes[product->inputs[!side]];
        enum activation_kind kind = match_gated_activation(other, x);
        if (!kind && other->kind == NODE_MULTIPLY) {
            x = match_gelu(nodes, (int[]){x, other->inputs[0], other->inputs[1]});
            kind = x == NO_NODE ? ACTIVATION_NONE : ACTIVATION_GELU;
        }
        if (kind)
            replace_with_activation(product, kind, x);
    }
}

void fuse_activation_patterns(struct graph *graph)
{
    for (int i = 0; i < graph->node_count; i++)
        fuse_product(graph->nodes, &graph->nodes[i]);
}
