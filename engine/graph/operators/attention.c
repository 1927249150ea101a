/* Lowers Attention, RotaryEmbedding and CausalConvWithState. */
#include "engine/graph/operators/attention.h"

#include <math.h>

#include "engine/graph/lowering/axis_layers.h"

/* Exceeds any distance between a query and a key. */
static constexpr int64_t MAX_DISTANCE = INT64_C(1) << 48;
/* Bounds the stages of a CPU's plan, and the duration of a GPU's block. */
static constexpr int64_t MAX_FUSED_KEYS = INT64_C(1) << 22;

/* The values of qk_matmul_output_mode. */
enum score_stage { SCORES_SCALED, SCORES_CAPPED, SCORES_MASKED, SCORES_NORMALIZED };

bool can_fuse_attention(int64_t key_count, int64_t head_size, int64_t value_size)
{
    return key_count && key_count <= MAX_FUSED_KEYS && head_size &&
           max64(head_size, value_size) <= ATTENTION_MAX_HEAD_SIZE;
}

void emit_attention(struct lowering *lowering, const struct value *operands,
                    struct attention_settings settings)
{
    struct layer layer = make_aux_op_layer(AUX_OP_ATTENTION, AUX_OP_IDENTITY);
    layer.aux_op.attention = settings;
    extend_label(&layer, "attention");
    layer.operand[SLOT_OUT] = operands[SLOT_OUT];
    for (int slot = 0; slot < SLOT_OUT; slot++) {
        const struct tensor_desc *array = &operands[slot].array;
        if (!array->dtype)
            continue;
        struct tensor_desc shape = operands[SLOT_OUT].array;
        if (slot == SLOT_KEY || slot == SLOT_VALUE)
            shape.shape[shape.rank - 2] = array->shape[array->rank - 2];
        shape.shape[shape.rank - 1] = slot == SLOT_MASK
                                          ? layer.operand[SLOT_KEY].array.shape[shape.rank - 2]
                                          : array->shape[array->rank - 1];
        layer.operand[slot] = broadcast_to(lowering, operands[slot], &shape);
    }
    /* A plan's stages take about a byte per key, which counts against the limit on tables. */
    const struct tensor_desc *keys = &layer.operand[SLOT_KEY].array;
    lowering_allocate(lowering, keys->shape[keys->rank - 2], 1);
    add_layer(lowering, &layer);
}

/* Returns the floating-point input `index`, which error messages call `name`. */
static struct value get_floating_input(struct lowering *lowering, int index, const char *name)
{
    const struct value x = get_input(lowering, index);
    if (x.array.dtype == DTYPE_F64 || dtype_is_integer(x.array.dtype))
        FAIL_UNSUPPORTED(lowering, "%s is %s, but must be float32, float16 or bfloat16", name,
                         dtype_get_name(x.array.dtype));
    return x;
}

static void check_shape(struct lowering *lowering, const char *name, const struct value *value,
                        struct tensor_desc expected)
{
    if (!tensor_desc_shapes_equal(&value->array, &expected))
        FAIL_LOWERING(lowering, "%s has shape %s, but must have shape %s", name,
                      tensor_desc_format_shape(&value->array).text,
                      tensor_desc_format_shape(&expected).text);
}

/* Returns input `index` as [batch, heads, sequence, size]. If it has 3 axes, the attribute
 * `head_count_name` splits the last. */
static struct value read_heads(struct lowering *lowering, int index, const char *name,
                               const char *head_count_name)
{
    const struct value x = get_floating_input(lowering, index, name);
    const int64_t *shape = x.array.shape;
    if (x.array.rank == 4)
        return x;
    if (x.array.rank != 3)
        FAIL_LOWERING(lowering, "%s has %d axes, but needs 3 or 4", name, x.array.rank);
    const int64_t head_count = get_integer_attribute(lowering, head_count_name, 0);
    if (head_count < 1 || shape[2] % head_count)
        FAIL_LOWERING(lowering,
                      "%s is %" PRId64 ", but must be a positive divisor of %" PRId64
                      ", the size of the last axis of %s",
                      head_count_name, head_count, shape[2], name);
    return move_axis(
        emit_reshape(lowering, x, SHAPE(shape[0], shape[1], head_count, shape[2] / head_count)), 2,
        1);
}

/* Converts [batch, heads, sequence, size] to [batch, sequence, heads * size]. */
static struct value merge_heads(struct lowering *lowering, struct value x)
{
    const int64_t *shape = x.array.shape;
    return emit_reshape(lowering, move_axis(x, 1, 2),
                        SHAPE(shape[0], shape[2], shape[1] * shape[3]));
}

/* Returns `current` after the cache in input `index`, if there is one. */
static struct value append_to_cache(struct lowering *lowering, int index, const char *name,
                                    struct value current)
{
    if (!has_input(lowering, index))
        return current;
    const struct value past = get_floating_input(lowering, index, name);
    struct tensor_desc expected = current.array;
    expected.shape[2] = past.array.shape[2];
    check_shape(lowering, name, &past, expected);
    return emit_concat(
        lowering, (struct value[]){emit_cast(lowering, past, current.array.dtype), current}, 2, 2);
}

/* Returns `mask`, which may be absent, plus -infinity where `is_allowed` is false. */
static struct value restrict_mask(struct lowering *lowering, struct value mask,
                                  struct value is_allowed)
{
    const enum dtype dtype = mask.array.dtype ? mask.array.dtype : DTYPE_F32;
    const struct value allowed = emit_scalar(lowering, dtype, 0);
    const struct value addend =
        emit_where(lowering, is_allowed, allowed, emit_scalar(lowering, dtype, -INFINITY));
    return mask.array.dtype ? emit_binary(lowering, AUX_OP_ADD, mask, addend) : addend;
}

/* Returns attn_mask as an addend for the scores, which have `shape`. */
static struct value read_mask(struct lowering *lowering, const struct tensor_desc *shape)
{
    struct value mask = get_input(lowering, 3);
    if (!mask.array.dtype)
        return mask;
    if (mask.array.dtype == DTYPE_BOOL)
        mask = restrict_mask(lowering, (struct value){}, mask);
    else if (!dtype_is_half(mask.array.dtype))
        mask = emit_cast(lowering, mask, DTYPE_F32);
    const int last = mask.array.rank - 1;
    if (last >= 0 && mask.array.shape[last] < shape->shape[3] &&
        (mask.array.shape[last] != 1 || lowering->node->settings.opset >= 24)) {
        struct tensor_desc padding = mask.array;
        padding.shape[last] = shape->shape[3] - mask.array.shape[last];
        const struct value masked = emit_scalar(lowering, mask.array.dtype, -INFINITY);
        mask = emit_concat(
            lowering, (struct value[]){mask, broadcast_to(lowering, masked, &padding)}, 2, last);
    }
    broadcast_to(lowering, mask, shape);
    return mask;
}

static int64_t read_window_size(struct lowering *lowering, const char *name)
{
    const int64_t size = get_integer_attribute(lowering, name, -1);
    if (size < -1)
        FAIL_LOWERING(lowering, "%s is %" PRId64 ", but must be at least -1", name, size);
    return size < 0 ? MAX_DISTANCE : min64(size, MAX_DISTANCE);
}

/* Query i is at position `past_length + i`. */
static struct attention_settings read_settings(struct lowering *lowering, int64_t head_size,
                                               int64_t past_length)
{
    const int64_t left = read_window_size(lowering, "left_window_size");
    int64_t right = read_window_size(lowering, "right_window_size");
    if (get_integer_attribute(lowering, "is_causal", 0))
        right = 0;
    return (struct attention_settings){
        .scale = get_float_attribute(lowering, "scale", 1 / sqrtf((float)max64(head_size, 1))),
        .soft_cap = get_float_attribute(lowering, "softcap", 0),
        .has_band = min64(left, right) < MAX_DISTANCE,
        .min_distance = past_length - left,
        .max_distance = past_length + right,
        .guard = ATTENTION_GUARD_FULLY_MASKED};
}

/* Returns `mask` with the band of `settings` added, for queries at `positions`. */
static struct value add_band_to_mask(struct lowering *lowering, struct value mask,
                                     const struct attention_settings *settings,
                                     struct value positions, int64_t key_count)
{
    const struct value keys = emit_iota(lowering, key_count);
    const struct value first =
        emit_with_scalar(lowering, AUX_OP_ADD, positions, (double)settings->min_distance);
    const struct value last =
        emit_with_scalar(lowering, AUX_OP_ADD, positions, (double)settings->max_distance);
    const struct value is_after_first = emit_binary(lowering, AUX_OP_GREATER_EQUAL, keys, first);
    return restrict_mask(lowering, mask,
                         emit_binary(lowering, AUX_OP_AND, is_after_first,
                                     emit_binary(lowering, AUX_OP_LESS_EQUAL, keys, last)));
}

/* Returns `mask` with nonpad_kv_seqlen applied. The queries then end at each item's length, so the
 * band moves from `settings` into the mask. */
static struct value apply_key_lengths(struct lowering *lowering, struct value mask,
                                      const struct tensor_desc *shape,
                                      struct attention_settings *settings)
{
    if (has_input(lowering, 4))
        FAIL_LOWERING(lowering, "nonpad_kv_seqlen cannot be combined with past_key");
    struct value lengths = emit_cast(lowering, get_input(lowering, 6), DTYPE_I64);
    check_shape(lowering, "nonpad_kv_seqlen", &lengths, SHAPE(shape->shape[0]));
    lengths = emit_reshape(lowering, lengths, SHAPE(shape->shape[0], 1, 1, 1));
    mask = restrict_mask(
        lowering, mask,
        emit_binary(lowering, AUX_OP_LESS, emit_iota(lowering, shape->shape[3]), lengths));
    if (!settings->has_band)
        return mask;
    settings->has_band = false;
    const struct value first =
        emit_with_scalar(lowering, AUX_OP_SUBTRACT, lengths, (double)shape->shape[2]);
    const struct value indices = insert_axis(lowering, emit_iota(lowering, shape->shape[2]), 1);
    return add_band_to_mask(lowering, mask, settings,
                            emit_binary(lowering, AUX_OP_ADD, first, indices), shape->shape[3]);
}

/* Converts [batch, heads, rows, columns] to [batch, groups, heads / groups, rows, columns]. Leading
 * axes may be missing or have size 1. */
static struct value group_heads(struct lowering *lowering, struct value x, int64_t group_count)
{
    if (!x.array.dtype)
        return x;
    while (x.array.rank < 4)
        x = insert_axis(lowering, x, 0);
    const int64_t *shape = x.array.shape;
    group_count = shape[1] == 1 ? 1 : group_count;
    return emit_reshape(lowering, x,
                        SHAPE(shape[0], group_count, shape[1] / group_count, shape[2], shape[3]));
}

/* Computes the float32 scores of grouped `operands` up to `stage`, with unfused layers. */
static struct value emit_scores(struct lowering *lowering, const struct value *operands,
                                const struct attention_settings *settings, enum score_stage stage)
{
    const struct value query = emit_cast(lowering, operands[SLOT_QUERY], DTYPE_F32),
                       key = emit_cast(lowering, operands[SLOT_KEY], DTYPE_F32);
    struct value scores =
        emit_matmul(lowering, emit_with_scalar(lowering, AUX_OP_MULTIPLY, query, settings->scale),
                    move_axis(key, 4, 3));
    if (stage >= SCORES_CAPPED && settings->soft_cap > 0) {
        scores = emit_with_scalar(lowering, AUX_OP_DIVIDE, scores, settings->soft_cap);
        scores = emit_with_scalar(lowering, AUX_OP_MULTIPLY,
                                  emit_unary(lowering, AUX_OP_TANH, scores), settings->soft_cap);
    }
    if (stage < SCORES_MASKED || !tensor_desc_count_elements(&scores.array))
        return scores;
    struct value mask = operands[SLOT_MASK];
    mask = mask.array.dtype ? emit_cast(lowering, mask, DTYPE_F32)
                            : emit_reshape(lowering, emit_scalar(lowering, DTYPE_F32, 0), SHAPE(1));
    if (settings->has_band)
        mask = add_band_to_mask(lowering, mask, settings,
                                insert_axis(lowering, emit_iota(lowering, query.array.shape[3]), 1),
                                key.array.shape[3]);
    scores = emit_binary(lowering, AUX_OP_ADD, scores, mask);
    if (stage == SCORES_MASKED)
        return scores;
    const struct value is_fully_masked = emit_with_scalar(
        lowering, AUX_OP_EQUAL,
        emit_reduce(lowering, AUX_OP_MAXIMUM, mask, 1U << (mask.array.rank - 1), true), -INFINITY);
    const struct value probabilities = emit_softmax(lowering, scores, 4);
    return emit_where(lowering, is_fully_masked, emit_scalar(lowering, DTYPE_F32, 0),
                      probabilities);
}

struct value lower_attention(struct lowering *lowering)
{
    const struct value query = read_heads(lowering, 0, "Q", "q_num_heads");
    struct value key = read_heads(lowering, 1, "K", "kv_num_heads");
    struct value value = read_heads(lowering, 2, "V", "kv_num_heads");
    const enum dtype dtype = query.array.dtype;
    const int64_t batch_size = query.array.shape[0], head_count = query.array.shape[1],
                  query_count = query.array.shape[2], head_size = query.array.shape[3],
                  group_count = key.array.shape[1], new_key_count = key.array.shape[2],
                  value_size = value.array.shape[3];
    check_shape(lowering, "K", &key, SHAPE(batch_size, group_count, new_key_count, head_size));
    check_shape(lowering, "V", &value, SHAPE(batch_size, group_count, new_key_count, value_size));
    if (!group_count || head_count % group_count)
        FAIL_LOWERING(lowering,
                      "Q has %" PRId64 " heads, but needs a multiple of the %" PRId64 " of K",
                      head_count, group_count);
    if (has_input(lowering, 4) != has_input(lowering, 5))
        FAIL_LOWERING(lowering, "past_key and past_value must be given together");
    key = append_to_cache(lowering, 4, "past_key", key);
    value = append_to_cache(lowering, 5, "past_value", value);
    const int64_t key_count = key.array.shape[2];
    check_shape(lowering, "present_value", &value,
                SHAPE(batch_size, group_count, key_count, value_size));
    set_extra_output(lowering, 1, key);
    set_extra_output(lowering, 2, value);

    const struct tensor_desc score_shape = SHAPE(batch_size, head_count, query_count, key_count);
    struct attention_settings settings =
        read_settings(lowering, head_size, key_count - new_key_count);
    struct value mask = read_mask(lowering, &score_shape);
    if (has_input(lowering, 6))
        mask = apply_key_lengths(lowering, mask, &score_shape, &settings);
    struct value operands[SLOT_COUNT] = {query, key, value, mask};
    for (int slot = 0; slot < SLOT_OUT; slot++)
        operands[slot] = group_heads(lowering, operands[slot], group_count);

    const int64_t stage = get_integer_attribute(lowering, "qk_matmul_output_mode", SCORES_SCALED);
    if (stage < SCORES_SCALED || stage > SCORES_NORMALIZED)
        FAIL_LOWERING(lowering, "qk_matmul_output_mode is %" PRId64 ", but must be 0 to 3", stage);
    if (is_output_used(lowering, 3)) {
        const struct value scores =
            emit_scores(lowering, operands, &settings, (enum score_stage)stage);
        set_extra_output(lowering, 3,
                         emit_reshape(lowering, emit_cast(lowering, scores, dtype), score_shape));
    }

    struct tensor_desc shape = SHAPE(batch_size, head_count, query_count, value_size);
    shape.dtype = dtype;
    struct value output;
    if (can_fuse_attention(key_count, head_size, value_size)) {
        output = add_attention_output(lowering, shape, &query.array);
        operands[SLOT_OUT] = group_heads(lowering, output, group_count);
        emit_attention(lowering, operands, settings);
    } else {
        const struct value probabilities =
            emit_scores(lowering, operands, &settings, SCORES_NORMALIZED);
        output = emit_matmul(lowering, probabilities,
                             emit_cast(lowering, operands[SLOT_VALUE], DTYPE_F32));
        output = emit_reshape(lowering, emit_cast(lowering, output, dtype), shape);
    }
    return get_input(lowering, 0).array.rank == 3 ? merge_heads(lowering, output) : output;
}

struct value add_attention_output(struct lowering *lowering, struct tensor_desc shape,
                                  const struct tensor_desc *query)
{
    const bool follows_query =
        query->rank == shape.rank && find_innermost_axis(query) == shape.rank - 1;
    return add_temporary(lowering, follows_query ? make_dense_like(lowering, shape, query)
                                                 : make_dense(lowering, shape));
}

/* Returns the cosines or sines in input `index`, as float32 of [batch, 1, sequence, pairs]. */
static struct value read_rotation_table(struct lowering *lowering, int index, const char *name,
                                        const struct tensor_desc *x, int64_t pair_count)
{
    struct value table = get_floating_input(lowering, index, name);
    if (has_input(lowering, 3)) {
        check_shape(lowering, name, &table, SHAPE(table.array.shape[0], pair_count));
        table = emit_gather(lowering, table, get_index_input(lowering, 3), 0);
    }
    if (table.array.rank != 3 || table.array.shape[2] != pair_count)
        check_shape(lowering, name, &table, SHAPE(x->shape[0], x->shape[2], pair_count));
    table = broadcast_to(lowering, emit_cast(lowering, table, DTYPE_F32),
                         &SHAPE(x->shape[0], x->shape[2], pair_count));
    return insert_axis(lowering, table, 1);
}

/* Rotates each pair (a, b) to (a, b) * cos + (b, a) * (-sin, sin). */
struct value lower_rotary_embedding(struct lowering *lowering)
{
    const struct value x = read_heads(lowering, 0, "X", "num_heads");
    const int64_t *shape = x.array.shape;
    int64_t length = get_integer_attribute(lowering, "rotary_embedding_dim", 0);
    length = length ? length : shape[3];
    if (length < 0 || length > shape[3] || length % 2)
        FAIL_LOWERING(lowering,
                      "rotary_embedding_dim is %" PRId64
                      ", but must be even and at most the head size, %" PRId64,
                      length, shape[3]);
    const int pair_axis = get_integer_attribute(lowering, "interleaved", 0) ? 4 : 3;
    const struct value cosines = insert_axis(
        lowering, read_rotation_table(lowering, 1, "cos_cache", &x.array, length / 2), pair_axis);
    struct value sines = insert_axis(
        lowering, read_rotation_table(lowering, 2, "sin_cache", &x.array, length / 2), pair_axis);
    void *data;
    const struct value signs =
        emit_constant(lowering, DTYPE_F32, pair_axis == 4 ? SHAPE(2) : SHAPE(2, 1), &data);
    ((float *)data)[0] = -1;
    ((float *)data)[1] = 1;
    sines = emit_binary(lowering, AUX_OP_MULTIPLY, sines, signs);

    struct tensor_desc paired_shape = SHAPE(shape[0], shape[1], shape[2], length / 2, length / 2);
    paired_shape.shape[pair_axis] = 2;
    const struct value pairs = emit_reshape(
        lowering, emit_cast(lowering, slice_value(x, 3, 0, length), DTYPE_F32), paired_shape);
    struct value swapped = pairs;
    if (tensor_desc_count_elements(&pairs.array)) {
        swapped.offset += pairs.array.strides[pair_axis];
        swapped.array.strides[pair_axis] *= -1;
    }
    struct value result = emit_binary(lowering, AUX_OP_MULTIPLY, pairs, cosines);
    result = emit_binary(lowering, AUX_OP_ADD, result,
                         emit_binary(lowering, AUX_OP_MULTIPLY, swapped, sines));
    result = emit_reshape(lowering, emit_cast(lowering, result, x.array.dtype),
                          SHAPE(shape[0], shape[1], shape[2], length));
    if (length < shape[3])
        result = emit_concat(
            lowering, (struct value[]){result, slice_value(x, 3, length, shape[3] - length)}, 2, 3);
    return get_input(lowering, 0).array.rank == 3 ? merge_heads(lowering, result) : result;
}

struct value lower_causal_conv_with_state(struct lowering *lowering)
{
    const struct value x = get_floating_input(lowering, 0, "input"),
                       weight = get_floating_input(lowering, 1, "weight");
    if (x.array.rank != 3)
        FAIL_LOWERING(lowering, "input has %d axes, but needs 3", x.array.rank);
    const int64_t channel_count = x.array.shape[1], tap_count = max64(weight.array.shape[2], 1),
                  dilation = get_integer_attribute(lowering, "dilation", 1);
    check_shape(lowering, "weight", &weight, SHAPE(channel_count, 1, tap_count));
    if (dilation < 1 || dilation > MAX_DISTANCE / tap_count)
        FAIL_LOWERING(lowering, "dilation is %" PRId64 ", but must be 1 to %" PRId64, dilation,
                      MAX_DISTANCE / tap_count);
    const struct tensor_desc state_shape =
        SHAPE(x.array.shape[0], channel_count, (tap_count - 1) * dilation);
    const struct value past =
        has_input(lowering, 3)
            ? emit_cast(lowering, get_input(lowering, 3), x.array.dtype)
            : broadcast_to(lowering, emit_scalar(lowering, x.array.dtype, 0), &state_shape);
    check_shape(lowering, "past_state", &past, state_shape);
    const struct value samples = emit_concat(lowering, (struct value[]){past, x}, 2, 2);
    set_extra_output(lowering, 1, slice_value(samples, 2, x.array.shape[2], state_shape.shape[2]));
    if (!tensor_desc_count_elements(&x.array))
        return x;

    struct node_settings *settings = lowering_allocate(lowering, 1, sizeof *settings);
    settings->groups = channel_count;
    settings->dilation = (struct per_axis){.count = 1, .value = {dilation}};
    struct layer layer = {.operation = OPERATION_CONV,
                          .convolution = settings,
                          .operand = {samples, weight, get_floating_input(lowering, 2, "bias")}};
    if (attribute_equals(lowering, "activation", "silu") ||
        attribute_equals(lowering, "activation", "swish"))
        layer.activation.kind = ACTIVATION_SILU;
    return add_contraction(lowering, &layer, add_temporary);
}
