/* Lowers Einsum to views, reductions and one batched matmul for each further operand. */
#include <string.h>

#include "engine/graph/lowering/emit.h"

/* The axes of an ellipsis get the labels below MAX_RANK, counted from its end. Letters follow, in
 * ASCII order. */
typedef uint64_t label_set;
enum { LABEL_COUNT = MAX_RANK + 52, MAX_TERMS = 16 };

struct term {
    struct value value;
    int labels[MAX_RANK];
};

static label_set make_label_set(int label)
{
    return (label_set)1 << label;
}

static label_set get_labels(const struct term *term)
{
    label_set labels = 0;
    for (int i = 0; i < term->value.array.rank; i++)
        labels |= make_label_set(term->labels[i]);
    return labels;
}

/* Parses the subscripts at `*text` up to a comma, an arrow or the end, and returns their number. An
 * ellipsis stands for `ellipsis_rank` axes. */
static int parse_subscripts(struct lowering *lowering, const char **text, int ellipsis_rank,
                            int *labels)
{
    int count = 0;
    for (; **text && **text != ',' && **text != '-'; ++*text) {
        const char letter = **text;
        const bool is_ellipsis = strncmp(*text, "...", 3) == 0;
        const bool is_letter = (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z');
        if ((!is_ellipsis && !is_letter && letter != ' ') ||
            count + (is_ellipsis ? ellipsis_rank : is_letter) > MAX_RANK)
            FAIL_LOWERING(lowering,
                          "the equation has an invalid character, or a term of more than %d axes",
                          MAX_RANK);
        for (int i = ellipsis_rank - 1; is_ellipsis && i >= 0; i--)
            labels[count++] = i;
        if (is_letter)
            labels[count++] = MAX_RANK + (letter < 'a' ? letter - 'A' : 26 + letter - 'a');
        *text += is_ellipsis ? 2 : 0;
    }
    return count;
}

/* Replaces the axes that repeat a label with their diagonal. */
static void take_diagonals(struct lowering *lowering, struct term *term)
{
    struct tensor_desc *array = &term->value.array;
    int rank = 0;
    for (int i = 0; i < array->rank; i++) {
        int axis = 0;
        while (axis < rank && term->labels[axis] != term->labels[i])
            axis++;
        if (axis < rank && array->shape[axis] != array->shape[i])
            FAIL_LOWERING(lowering, "a repeated subscript has the sizes %" PRId64 " and %" PRId64,
                          array->shape[axis], array->shape[i]);
        array->strides[axis] = array->strides[i] + (axis < rank ? array->strides[axis] : 0);
        array->shape[axis] = array->shape[i];
        term->labels[axis] = term->labels[i];
        rank += axis == rank;
    }
    array->rank = rank;
    term->value.producer_node = NO_NODE;
}

/* Sums over the axes of `term` whose labels are not `needed`. */
static void sum_other_axes(struct lowering *lowering, struct term *term, label_set needed)
{
    unsigned axis_mask = 0;
    for (int i = 0, rank = 0; i < term->value.array.rank; i++) {
        if (needed & make_label_set(term->labels[i]))
            term->labels[rank++] = term->labels[i];
        else
            axis_mask |= 1U << i;
    }
    if (axis_mask)
        term->value = emit_reduce(lowering, AUX_OP_ADD, term->value, axis_mask, false);
}

struct label_list {
    int count, labels[2 * MAX_RANK];
    int64_t element_count;
};

/* Lists the labels of `term` that are in `selected`. `sizes` has the size of each label. */
static struct label_list select_labels(const struct term *term, label_set selected,
                                       const int64_t *sizes)
{
    struct label_list list = {.element_count = 1};
    for (int i = 0; i < term->value.array.rank; i++) {
        if (selected & make_label_set(term->labels[i])) {
            list.labels[list.count++] = term->labels[i];
            list.element_count *= sizes[term->labels[i]];
        }
    }
    return list;
}

static int find_axis(const struct term *term, int label)
{
    int axis = 0;
    while (term->labels[axis] != label)
        axis++;
    return axis;
}

/* Returns `term` with one axis for each of the `groups`: the batch, the rows and the columns. */
static struct value reshape_to_matrices(struct lowering *lowering, const struct term *term,
                                        const struct label_list *groups[3])
{
    int order[MAX_RANK] = {}, rank = 0;
    for (int group = 0; group < 3; group++)
        for (int i = 0; i < groups[group]->count; i++)
            order[rank++] = find_axis(term, groups[group]->labels[i]);
    return emit_reshape(
        lowering, permute_value(term->value, order),
        SHAPE(groups[0]->element_count, groups[1]->element_count, groups[2]->element_count));
}

/* Returns the product of `a` and `b`, summed over the labels that are not `needed`. */
static struct term contract(struct lowering *lowering, struct term a, struct term b,
                            label_set needed, const int64_t *sizes)
{
    sum_other_axes(lowering, &a, needed | get_labels(&b));
    sum_other_axes(lowering, &b, needed | get_labels(&a));
    const label_set shared = get_labels(&a) & get_labels(&b);
    const struct label_list batch = select_labels(&a, shared & needed, sizes),
                            summed = select_labels(&a, shared & ~needed, sizes);
    const struct label_list rows = select_labels(&a, ~shared, sizes),
                            columns = select_labels(&b, ~shared, sizes);
    if (batch.count + rows.count + columns.count > MAX_RANK)
        FAIL_LOWERING(lowering, "a product has %d axes; the limit is %d",
                      batch.count + rows.count + columns.count, MAX_RANK);
    struct value left =
        reshape_to_matrices(lowering, &a, (const struct label_list *[]){&batch, &rows, &summed});
    struct value right =
        reshape_to_matrices(lowering, &b, (const struct label_list *[]){&batch, &summed, &columns});
    struct term product = {};
    struct tensor_desc shape = {};
    const struct label_list *groups[] = {&batch, &rows, &columns};
    for (int group = 0; group < 3; group++) {
        for (int i = 0; i < groups[group]->count; i++) {
            product.labels[shape.rank] = groups[group]->labels[i];
            shape.shape[shape.rank++] = sizes[groups[group]->labels[i]];
        }
    }
    /* A matmul of int8 gives int32. */
    product.value = summed.count
                        ? emit_cast(lowering, emit_matmul(lowering, left, right), left.array.dtype)
                        : emit_binary(lowering, AUX_OP_MULTIPLY, left, right);
    product.value = emit_reshape(lowering, product.value, shape);
    return product;
}

/* Parses the operands' subscripts into `terms`. Returns the labels that occur only once. */
static label_set parse_terms(struct lowering *lowering, const char **text, struct term *terms)
{
    const enum dtype dtype = get_common_type(lowering, 0, lowering->node->input_count);
    label_set seen = 0, repeated = 0;
    for (int i = 0; i < lowering->node->input_count; i++) {
        struct term *term = &terms[i];
        term->value = get_input_as(lowering, i, dtype);
        const bool has_comma = !i || **text == ',';
        *text += i && has_comma;
        int letter_count = parse_subscripts(lowering, &(const char *){*text}, 0, term->labels);
        int rank = term->value.array.rank;
        if (!has_comma || !term->value.array.dtype || letter_count > rank ||
            parse_subscripts(lowering, text, rank - letter_count, term->labels) != rank)
            FAIL_LOWERING(lowering, "the equation has no term that fits input %d, of shape %s", i,
                          tensor_desc_format_shape(&term->value.array).text);
        for (int axis = 0; axis < rank; axis++) {
            repeated |= seen & make_label_set(term->labels[axis]);
            seen |= make_label_set(term->labels[axis]);
        }
        take_diagonals(lowering, term);
    }
    return seen & ~repeated;
}

/* Sets the size of each label, and broadcasts the terms to them. */
static void broadcast_terms(struct lowering *lowering, struct term *terms, int count,
                            int64_t *sizes)
{
    for (int label = 0; label < LABEL_COUNT; label++)
        sizes[label] = 1;
    for (int i = 0; i < count; i++)
        for (int axis = 0; axis < terms[i].value.array.rank; axis++)
            if (terms[i].value.array.shape[axis] != 1)
                sizes[terms[i].labels[axis]] = terms[i].value.array.shape[axis];
    for (int i = 0; i < count; i++) {
        struct tensor_desc shape = terms[i].value.array;
        for (int axis = 0; axis < shape.rank; axis++)
            shape.shape[axis] = sizes[terms[i].labels[axis]];
        terms[i].value = broadcast_to(lowering, terms[i].value, &shape);
    }
}

/* Returns the result's labels, in a term without elements. `unique` are the default letters. */
static struct term parse_result(struct lowering *lowering, const char *text, label_set all,
                                label_set unique)
{
    struct term result = {};
    int *rank = &result.value.array.rank,
        ellipsis_rank = __builtin_popcountll(all & (make_label_set(MAX_RANK) - 1));
    if (strncmp(text, "->", 2) == 0) {
        text += 2;
        *rank = parse_subscripts(lowering, &text, ellipsis_rank, result.labels);
    } else {
        *rank = parse_subscripts(lowering, &(const char *){"..."}, ellipsis_rank, result.labels);
        for (int label = MAX_RANK; label < LABEL_COUNT; label++) {
            if (unique & make_label_set(label) && *rank == MAX_RANK)
                FAIL_LOWERING(lowering, "the result has more than %d axes", MAX_RANK);
            if (unique & make_label_set(label))
                result.labels[(*rank)++] = label;
        }
    }
    if (*text || get_labels(&result) & ~all || __builtin_popcountll(get_labels(&result)) != *rank)
        FAIL_LOWERING(lowering, "the equation needs a term for each input, and a result of "
                                "distinct subscripts that occur in them");
    return result;
}

struct value lower_einsum(struct lowering *lowering)
{
    const struct attribute *equation = node_find_attribute(lowering->node, "equation");
    const char *text = equation ? equation->text : "";
    const int count = lowering->node->input_count;
    struct term terms[MAX_TERMS] = {};
    int64_t sizes[LABEL_COUNT];
    const label_set unique = parse_terms(lowering, &text, terms);
    broadcast_terms(lowering, terms, count, sizes);
    label_set later_labels[MAX_TERMS + 1] = {};
    for (int i = count - 1; i >= 0; i--)
        later_labels[i] = later_labels[i + 1] | get_labels(&terms[i]);
    const struct term result = parse_result(lowering, text, later_labels[0], unique);

    struct term product = terms[0];
    for (int i = 1; i < count; i++)
        product =
            contract(lowering, product, terms[i], get_labels(&result) | later_labels[i + 1], sizes);
    sum_other_axes(lowering, &product, get_labels(&result));
    int order[MAX_RANK] = {};
    for (int i = 0; i < result.value.array.rank; i++)
        order[i] = find_axis(&product, result.labels[i]);
    return permute_value(product.value, order);
}
