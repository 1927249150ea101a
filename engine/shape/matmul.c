/* Implements the shape rules of matmul, which are NumPy's. */
#include "engine/shape/problem_builder.h"

static const enum slot matrix_slots[] = {SLOT_A, SLOT_B, SLOT_RESIDUAL, SLOT_OUT};
static constexpr int MATRIX_SLOT_COUNT = sizeof matrix_slots / sizeof *matrix_slots;

/* Returns `array` as a batch of matrices with MAX_RANK right-aligned axes. Missing axes have
 * size 1. */
static struct view make_matrix_view(const struct tensor_desc *array, bool has_rows,
                                    bool has_columns)
{
    struct view view = {.dtype = array->dtype, .rank = MAX_RANK};
    int next = array->rank;
    for (int i = MAX_RANK - 1; i >= 0; i--) {
        bool present = i == MAX_RANK - 1 ? has_columns : i == MAX_RANK - 2 ? has_rows : next > 0;
        next -= present;
        view.axis[i] =
            present ? make_axis(array->shape[next], array->strides[next]) : make_axis(1, 0);
    }
    return view;
}

/* Merges axes `i` and `i + 1` if every operand's strides allow it. A batch axis merges into M only
 * if B is broadcast along it. */
static void try_merge_axes(struct problem *p, int i)
{
    bool into_rows = i == p->view[SLOT_OUT].rank - 3;
    struct axis merged[MATRIX_SLOT_COUNT];
    for (int m = 0; m < MATRIX_SLOT_COUNT; m++) {
        const struct view *view = &p->view[matrix_slots[m]];
        if (into_rows && matrix_slots[m] == SLOT_B) {
            merged[m] = view->axis[i + 1];
            if (view->axis[i].stride || !view->axis[i].size)
                return;
        } else if (view->rank && !view_merge_axes(view, i, i + 1, &merged[m])) {
            return;
        }
    }
    for (int m = 0; m < MATRIX_SLOT_COUNT; m++) {
        struct view *view = &p->view[matrix_slots[m]];
        if (!view->rank)
            continue;
        view->axis[i + 1] = merged[m];
        if (view->rank == 3)
            view->axis[i] = make_axis(1, 0);
        else
            view_drop_axis(view, i);
    }
}

static bool check_broadcast_size(struct problem_builder *builder, enum slot slot)
{
    struct tensor_desc broadcast = {.dtype = DTYPE_F32, .rank = MAX_RANK};
    for (int i = 0; i < MAX_RANK; i++)
        broadcast.shape[i] = builder->problem->view[slot].axis[i].size;
    return !tensor_desc_make_dense(
        &broadcast, slot == SLOT_A ? "a, after broadcasting," : "b, after broadcasting,",
        builder->error);
}

bool build_matmul(struct problem_builder *builder)
{
    const struct tensor_desc *operand = builder->spec->operand;
    struct problem *p = builder->problem;
    int a_rank = operand[SLOT_A].rank, b_rank = operand[SLOT_B].rank;
    if (!a_rank || !b_rank)
        return FAIL_VALIDATION(builder, "%s is a scalar, but needs at least 1 axis",
                               a_rank ? "b" : "a");

    p->op = OP_MATMUL;
    p->view[SLOT_A] = make_matrix_view(&operand[SLOT_A], a_rank > 1, true);
    p->view[SLOT_B] = make_matrix_view(&operand[SLOT_B], true, b_rank > 1);
    struct axis *a = p->view[SLOT_A].axis, *b = p->view[SLOT_B].axis;
    if (a[MAX_RANK - 1].size != b[MAX_RANK - 2].size)
        return FAIL_VALIDATION(builder,
                               "a has %" PRId64 " columns, but b has %" PRId64
                               " rows; the counts must be equal",
                               a[MAX_RANK - 1].size, b[MAX_RANK - 2].size);

    int64_t shape[MAX_RANK];
    int rank = 0;
    for (int i = MAX_RANK - (a_rank > b_rank ? a_rank : b_rank); i < MAX_RANK - 2; i++) {
        if (a[i].size != b[i].size && a[i].size != 1 && b[i].size != 1)
            return FAIL_VALIDATION(builder,
                                   "batch axis %d has size %" PRId64 " in a and %" PRId64
                                   " in b, but the sizes must be equal or one must be 1",
                                   rank, a[i].size, b[i].size);
        a[i].size = b[i].size = shape[rank++] = a[i].size == 1 ? b[i].size : a[i].size;
    }
    if (a_rank > 1)
        shape[rank++] = a[MAX_RANK - 2].size;
    if (b_rank > 1)
        shape[rank++] = b[MAX_RANK - 1].size;
    if (!build_result(builder, rank, shape))
        return false;
    p->view[SLOT_OUT] = make_matrix_view(builder->result, a_rank > 1, b_rank > 1);
    if (operand[SLOT_RESIDUAL].dtype != DTYPE_NONE) {
        if (!check_expected_shape(builder, &operand[SLOT_RESIDUAL], "residual", rank, shape))
            return false;
        p->view[SLOT_RESIDUAL] = make_matrix_view(&operand[SLOT_RESIDUAL], a_rank > 1, b_rank > 1);
    }
    if (!check_broadcast_size(builder, SLOT_A) || !check_broadcast_size(builder, SLOT_B))
        return false;
    for (int i = MAX_RANK - 4; i >= 0; i--)
        try_merge_axes(p, i);
    try_merge_axes(p, p->view[SLOT_OUT].rank - 3);
    return true;
}
