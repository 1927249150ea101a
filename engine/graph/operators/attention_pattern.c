/* Recognizes attention that is written as separate nodes:
 *
 *     matmul(guard(softmax(mask(scale(matmul(scale(Q), scale(K)))))), V)
 *
 * The search starts at the last matmul, and visits nodes that are already lowered. Any number of
 * reshapes may regroup the batch axes on the way, so the layer gets the finest grouping that
 * occurs, of which each of the others is a view. */
#include <math.h>

#include "engine/graph/operators/attention.h"

enum {
    MAX_MASKS = 3, /* also bounds the branching of the search */
    /* Bounds the nodes of one chain, so that planning is linear in the size of the graph. */
    MAX_CHAIN_LENGTH = 12,
    /* Fewer queries would leave most vector lanes idle, and their scores take little memory. */
    MIN_QUERY_COUNT = 4,
};

struct match {
    struct lowering *lowering;
    enum dtype dtype; /* of the result */
    struct attention_settings settings;
    double scale;
    int score_matmul;
    /* Each is broadcast to the shape of the scores at the node that applies it. */
    struct value masks[MAX_MASKS];
    int mask_count, masking_node_count; /* an addend of 0 needs no mask */
    bool is_condition_inverted;         /* with `mask_selects`: true selects the score */
    /* The batch axes of the layer, with which every operand's are compatible. */
    struct tensor_desc batch;
};

static const struct node *get_node(const struct match *match, int index)
{
    return &match->lowering->graph->nodes[index];
}

static const struct tensor_desc *get_array(const struct match *match, int index)
{
    return &match->lowering->values[index].array;
}

static bool has_reader_count(const struct match *match, int index, int count)
{
    return match->lowering->graph->uses[index].reader_count == count;
}

static bool is_supported_type(enum dtype dtype)
{
    return dtype == DTYPE_F32 || dtype_is_half(dtype);
}

static int64_t count_rows(const struct tensor_desc *array)
{
    return array->shape[array->rank - 2];
}

static int64_t count_columns(const struct tensor_desc *array)
{
    return array->shape[array->rank - 1];
}

/* Returns whether nodes `a` and `b` have equally many floating-point matrices of one shape. */
static bool have_same_matrices(const struct match *match, int a, int b)
{
    const struct tensor_desc *x = get_array(match, a), *y = get_array(match, b);
    return x->rank >= 2 && y->rank >= 2 && is_supported_type(x->dtype) &&
           is_supported_type(y->dtype) && count_rows(x) == count_rows(y) &&
           count_columns(x) == count_columns(y) &&
           tensor_desc_count_elements(x) == tensor_desc_count_elements(y);
}

/* Returns `value` with size 1 on each axis along which it only repeats. */
static struct value drop_broadcast_axes(struct value value)
{
    for (int i = 0; i < value.array.rank; i++)
        if (!value.array.strides[i])
            value = slice_value(value, i, 0, min64(value.array.shape[i], 1));
    return value;
}

/* Sets `number` if node `index` is one known number. */
static bool read_scalar(const struct match *match, int index, double *number)
{
    const struct value *value = &match->lowering->values[index];
    const struct value scalar = drop_broadcast_axes(*value);
    if (!is_known(match->lowering, value) || tensor_desc_count_elements(&scalar.array) != 1)
        return false;
    *number = get_known_number(match->lowering, &scalar, 0);
    return true;
}

/* Returns the input of node `index` if that only regroups the batch axes or widens the type, and
 * otherwise NO_NODE. */
static int find_view_input(const struct match *match, int index)
{
    const struct node *node = get_node(match, index);
    const bool is_view = node->kind == NODE_RESHAPE || node->kind == NODE_FLATTEN ||
                         node->kind == NODE_SQUEEZE || node->kind == NODE_UNSQUEEZE ||
                         node->kind == NODE_EXPAND || node->kind == NODE_CAST;
    if (!is_view || !have_same_matrices(match, index, node->inputs[0]))
        return NO_NODE;
    const enum dtype dtype = get_array(match, index)->dtype;
    return dtype == DTYPE_F32 || dtype == get_array(match, node->inputs[0])->dtype ? node->inputs[0]
                                                                                   : NO_NODE;
}

/* If node `index` scales an input by a known number, includes that in the scale of `match` and
 * returns the input. Otherwise returns NO_NODE. */
static int match_scale(struct match *match, int index)
{
    const struct node *node = get_node(match, index);
    const int side_count = node->kind == NODE_MULTIPLY ? 2 : node->kind == NODE_DIVIDE;
    for (int side = 0; side < side_count; side++) {
        double number;
        if (!have_same_matrices(match, index, node->inputs[side]) ||
            !read_scalar(match, node->inputs[1 - side], &number))
            continue;
        const double scale =
            node->kind == NODE_DIVIDE ? match->scale / number : match->scale * number;
        /* Moving an extreme scale to Q could make that overflow or underflow. */
        if (!(fabs(scale) >= 0x1p-20 && fabs(scale) <= 0x1p20))
            return NO_NODE;
        match->scale = scale;
        return node->inputs[side];
    }
    return NO_NODE;
}

/* Adds input `mask` of node `index` to the masks of `match`. */
static void add_mask(struct match *match, int index, int mask)
{
    match->masks[match->mask_count++] =
        broadcast_to(match->lowering, match->lowering->values[mask], get_array(match, index));
}

/* Matches the nodes from the matmul of Q and K up to node `index`. */
static bool match_scores(struct match *match, int index, int chain_length)
{
    const struct node *node = get_node(match, index);
    if (chain_length == MAX_CHAIN_LENGTH || !has_reader_count(match, index, 1))
        return false;
    if (node->kind == NODE_MATMUL) {
        match->score_matmul = index;
        return get_array(match, node->inputs[0])->rank >= 2 &&
               get_array(match, node->inputs[1])->rank >= 2;
    }
    int input = find_view_input(match, index);
    if (input != NO_NODE || (input = match_scale(match, index)) != NO_NODE)
        return match_scores(match, input, chain_length + 1);

    /* The primitive scales before it masks, and has one kind of mask. */
    const bool is_where = node->kind == NODE_WHERE;
    if ((node->kind != NODE_ADD && !is_where) || match->scale != 1 ||
        match->settings.mask_selects || match->masking_node_count >= (is_where ? 1 : MAX_MASKS))
        return false;
    for (int side = 0; side < 2; side++) {
        const int scores = node->inputs[is_where + side], other = node->inputs[is_where + 1 - side];
        struct match extended = *match;
        double masked_score = 0, addend;
        if (!have_same_matrices(match, index, scores) ||
            !is_supported_type(get_array(match, other)->dtype) ||
            (is_where && !read_scalar(match, other, &masked_score)))
            continue;
        extended.masking_node_count++;
        extended.settings.mask_selects = is_where;
        extended.settings.masked_score = (float)masked_score;
        extended.is_condition_inverted = side == 0;
        if (is_where || !read_scalar(match, other, &addend) || addend != 0)
            add_mask(&extended, index, is_where ? node->inputs[0] : other);
        if (match_scores(&extended, scores, chain_length + 1)) {
            *match = extended;
            return true;
        }
    }
    return false;
}

/* Returns x if node `index` is Where(IsNaN(x), 0, x), and otherwise NO_NODE. */
static int find_guarded_input(const struct match *match, int index)
{
    const struct node *node = get_node(match, index);
    if (node->kind != NODE_WHERE)
        return NO_NODE;
    const struct node *condition = get_node(match, node->inputs[0]);
    double replacement;
    return node_is_operator(condition, OPERATOR_IsNaN) && condition->inputs[0] == node->inputs[2] &&
                   read_scalar(match, node->inputs[1], &replacement) && replacement == 0 &&
                   have_same_matrices(match, index, node->inputs[2])
               ? node->inputs[2]
               : NO_NODE;
}

/* Returns x if node `index` is the softmax of each row of x, and otherwise NO_NODE. Before opset
 * 13, the importer flattens x to one matrix, and reshapes the result. */
static int find_softmax_input(const struct match *match, int index)
{
    const bool is_flattened = get_node(match, index)->kind == NODE_RESHAPE;
    const int softmax = is_flattened ? get_node(match, index)->inputs[0] : index;
    const struct node *node = get_node(match, softmax);
    const struct tensor_desc *rows = get_array(match, softmax);
    if (node->kind != NODE_SOFTMAX ||
        (node->settings.axis != -1 && node->settings.axis != rows->rank - 1))
        return NO_NODE;
    int input = node->inputs[0];
    if (is_flattened) {
        if (get_node(match, input)->kind != NODE_FLATTEN || !has_reader_count(match, softmax, 1) ||
            count_columns(rows) != count_columns(get_array(match, index)))
            return NO_NODE;
        input = get_node(match, input)->inputs[0];
    }
    return have_same_matrices(match, index, input) ? input : NO_NODE;
}

/* Matches the nodes from the matmul of Q and K up to the probabilities, node `index`. */
static bool match_probabilities(struct match *match, int index)
{
    int reader_count = 1;
    for (int i = 0; i < MAX_CHAIN_LENGTH && has_reader_count(match, index, reader_count); i++) {
        const struct node *node = get_node(match, index);
        int input = find_softmax_input(match, index);
        if (input != NO_NODE)
            return match_scores(match, input, 0);
        input = find_guarded_input(match, index);
        reader_count = input == NO_NODE ? 1 : 2;
        if (input != NO_NODE)
            match->settings.guard = ATTENTION_GUARD_NAN;
        else if (node->kind == NODE_CAST && node->settings.dtype == match->dtype &&
                 have_same_matrices(match, index, node->inputs[0]))
            input = node->inputs[0];
        else if ((input = find_view_input(match, index)) == NO_NODE)
            return false;
        index = input;
    }
    return false;
}

/* Splits the batch axes of `match` at every boundary between those of `array`, where the sizes
 * allow it. One axis stays free for batching jobs. */
static void refine_batch_axes(struct match *match, const struct tensor_desc *array)
{
    struct tensor_desc *batch = &match->batch;
    int64_t inner_count = 1;
    for (int i = array->rank - 3; i >= 0 && batch->rank < MAX_RANK - 3; i--) {
        inner_count *= array->shape[i];
        int64_t size = inner_count;
        int axis = batch->rank - 1;
        for (; axis >= 0 && size % batch->shape[axis] == 0; axis--)
            size /= batch->shape[axis];
        if (axis < 0 || size == 1 || batch->shape[axis] % size)
            continue;
        for (int moved = batch->rank++; moved > axis; moved--)
            batch->shape[moved] = batch->shape[moved - 1];
        batch->shape[axis] /= size;
        batch->shape[axis + 1] = size;
    }
}

/* Returns `x` with the batch axes of `match`. */
static struct value regroup_batch_axes(const struct match *match, struct value x)
{
    struct tensor_desc shape = match->batch;
    shape.shape[shape.rank++] = count_rows(&x.array);
    shape.shape[shape.rank++] = count_columns(&x.array);
    return emit_reshape(match->lowering, x, shape);
}

static struct value transpose_matrices(struct value x)
{
    return move_axis(x, x.array.rank - 1, x.array.rank - 2);
}

/* Returns whether node `index` exchanges only the last two axes. */
static bool transposes_matrices(const struct match *match, int index)
{
    const struct node *node = get_node(match, index);
    if (node->kind != NODE_TRANSPOSE)
        return false;
    const struct value transposed = transpose_matrices(match->lowering->values[node->inputs[0]]);
    return tensor_desc_equal(&transposed.array, get_array(match, index));
}

/* Returns the value of node `index`, an operand of a matmul whose result has the batch axes of
 * `product`. It is taken from before the reshapes, which may copy, and if `includes_scales` from
 * before the scales. */
static struct value match_operand(struct match *match, int index, struct tensor_desc product,
                                  bool includes_scales)
{
    const struct tensor_desc *array = get_array(match, index);
    product.shape[product.rank - 2] = count_rows(array);
    product.shape[product.rank - 1] = count_columns(array);
    struct value value = broadcast_to(match->lowering, match->lowering->values[index], &product);
    const bool is_broadcast =
        tensor_desc_count_elements(array) != tensor_desc_count_elements(&product);
    bool is_transposed = false;
    for (int i = 0; !is_broadcast && i < MAX_CHAIN_LENGTH; i++) {
        int input = find_view_input(match, index);
        if (input == NO_NODE && transposes_matrices(match, index)) {
            input = get_node(match, index)->inputs[0];
            is_transposed = !is_transposed;
        }
        if (input == NO_NODE && includes_scales)
            input = match_scale(match, index);
        if (input == NO_NODE)
            break;
        index = input;
        value = match->lowering->values[index];
    }
    refine_batch_axes(match, &value.array);
    return is_transposed ? transpose_matrices(value) : value;
}

/* Returns the masks of `match` as one operand, which keeps their common broadcast axes. */
static struct value combine_masks(const struct match *match)
{
    struct lowering *lowering = match->lowering;
    struct value sum = {};
    for (int i = 0; i < match->mask_count; i++) {
        struct value mask = drop_broadcast_axes(regroup_batch_axes(match, match->masks[i]));
        if (match->settings.mask_selects) {
            const struct value if_true =
                emit_scalar(lowering, DTYPE_F32, !match->is_condition_inverted);
            return emit_where(lowering, emit_cast(lowering, mask, DTYPE_BOOL), if_true,
                              emit_scalar(lowering, DTYPE_F32, match->is_condition_inverted));
        }
        if (match->mask_count > 1)
            mask = emit_cast(lowering, mask, DTYPE_F32);
        sum = i ? emit_binary(lowering, AUX_OP_ADD, sum, mask) : mask;
    }
    return sum;
}

/* Returns whether the batch axes of `array` can be broadcast to those of `product`. */
static bool has_compatible_batch(const struct tensor_desc *array, const struct tensor_desc *product)
{
    bool is_compatible = array->rank <= product->rank;
    for (int i = 3; is_compatible && i <= array->rank; i++)
        is_compatible = array->shape[array->rank - i] == 1 ||
                        array->shape[array->rank - i] == product->shape[product->rank - i];
    return is_compatible;
}

bool lower_attention_pattern(struct lowering *lowering, struct value *result)
{
    const int *inputs = lowering->node->inputs;
    struct tensor_desc shape = lowering->values[inputs[0]].array;
    const struct tensor_desc *values = &lowering->values[inputs[1]].array;
    struct match match = {.lowering = lowering, .dtype = shape.dtype, .scale = 1};
    if (shape.rank < 2 || values->rank < 2 || values->dtype != shape.dtype ||
        count_rows(values) != count_columns(&shape) || !has_compatible_batch(values, &shape) ||
        count_rows(&shape) < MIN_QUERY_COUNT || !tensor_desc_count_elements(&shape) ||
        !count_columns(values) || !match_probabilities(&match, inputs[0]))
        return false;
    const int *score_inputs = get_node(&match, match.score_matmul)->inputs;
    const struct tensor_desc *scores = get_array(&match, match.score_matmul),
                             *queries = get_array(&match, score_inputs[0]);
    if (!is_supported_type(queries->dtype) ||
        get_array(&match, score_inputs[1])->dtype != queries->dtype ||
        !can_fuse_attention(count_rows(values), count_columns(queries), count_columns(values)))
        return false;

    shape.shape[shape.rank - 1] = count_columns(values);
    for (int i = 0; i < shape.rank - 2; i++)
        if (shape.shape[i] > 1)
            match.batch.shape[match.batch.rank++] = shape.shape[i];
    struct value operands[SLOT_COUNT] = {};
    operands[SLOT_QUERY] = match_operand(&match, score_inputs[0], *scores, true);
    operands[SLOT_KEY] = transpose_matrices(match_operand(&match, score_inputs[1], *scores, true));
    operands[SLOT_VALUE] = match_operand(&match, inputs[1], shape, false);
    for (int i = 0; i < match.mask_count; i++)
        refine_batch_axes(&match, &match.masks[i].array);
    operands[SLOT_OUT] = *result = add_attention_output(lowering, shape, queries);
    for (int slot = 0; slot < SLOT_COUNT; slot++)
        operands[slot] =
            slot == SLOT_MASK ? combine_masks(&match) : regroup_batch_axes(&match, operands[slot]);
    match.settings.scale = (float)match.scale;
    emit_attention(lowering, operands, match.settings);
    return true;
}
