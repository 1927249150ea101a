/* Checks that any job is either rejected with a message or gives a problem within the memory that
 * its operands declare. Under UBSan, this also shows that no size computation overflows. */
#include <math.h>
#include <string.h>

#include "engine/planner.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/problem_generator.h"
#include "tests/support/c/test_case.h"

constexpr int MUTATIONS_PER_LAYER = 60;

static int64_t generate_boundary_value(struct random *random, int64_t value)
{
    int64_t power = INT64_C(1) << RANDOM_CHOICE(random, 15, 16, 20, 30, 31, 32, 39, 40, 41, 61, 62);
    return RANDOM_CHOICE(random, 0, 1, -1, value / 2, value ^ 1, value ^ 4, power, power - 1,
                         power + 1, -power, INT64_MAX, INT64_MIN);
}

static void mutate_size(struct random *random, int64_t *value)
{
    *value = generate_boundary_value(random, *value);
}

static int generate_int_value(struct random *random)
{
    return (int)(random_one_in(random, 4) ? RANDOM_CHOICE(random, -1, 255, INT32_MAX, INT32_MIN)
                                          : random_between(random, 0, 9));
}

static void mutate_spec(struct job_spec *spec, struct random *random)
{
    struct tensor_desc *array = &spec->operand[RANDOM_CHOICE(random, 0, 0, 0, 1, 1, 1, 2, 3, 4)];
    struct per_axis *lists[] = {&spec->stride, &spec->dilation, &spec->pad_before, &spec->pad_after,
                                &spec->output_padding};
    struct per_axis *list = lists[random_between(random, 0, COUNT_OF(lists) - 1)];
    int axis = (int)random_between(random, 0, 4);
    int64_t *sizes[] = {&array->shape[axis],       &array->shape[axis],
                        &array->strides[axis],     &array->strides[axis],
                        &list->value[axis % 2],    &list->value[axis % SPATIAL_RANK],
                        &spec->target_shape[axis], &spec->groups};
    void *small[] = {&array->rank,          &array->dtype,        &list->count,
                     &spec->operation,      &spec->target_rank,   &spec->layout,
                     &spec->out_dtype,      &spec->filter_layout, &spec->out_layout,
                     &spec->activation.kind};
    if (!random_one_in(random, 4)) {
        mutate_size(random, sizes[random_between(random, 0, COUNT_OF(sizes) - 1)]);
    } else if (!random_one_in(random, 6)) {
        int value = generate_int_value(random);
        memcpy(small[random_between(random, 0, COUNT_OF(small) - 1)], &value, sizeof value);
    } else {
        spec->pad_same ^= random_one_in(random, 2);
        array->any_layout ^= random_one_in(random, 2);
        spec->activation.alpha = random_one_in(random, 2) ? NAN : -INFINITY;
    }
}

static void assert_view_within_array(const struct view *view, const struct tensor_desc *array)
{
    /* A copy moves the types that only graphs compute in as integers. */
    REQUIRE(array->dtype > DTYPE_I32 ? dtype_is_integer(view->dtype) : view->dtype == array->dtype);
    if (view->dtype == DTYPE_NONE || !view_count_elements(view))
        return;
    struct span touched = view_get_span(view), declared = tensor_desc_get_span(array);
    REQUIRE(touched.begin >= declared.begin && touched.end <= declared.end);
}

/* Returns whether `spec` was accepted. */
static bool check_spec(const struct job_spec *spec, struct device *device)
{
    struct problem problem;
    struct tensor_desc result;
    struct error error = {};
    enum convd_error status = problem_from_spec(spec, &problem, &result, &error);
    if (status) {
        REQUIRE(status == CONVD_INVALID_ARGUMENT && error.code == status &&
                strlen(error.message) > 8);
        return false;
    }
    REQUIRE_OK(tensor_desc_check(&result, "the result", &error), error);
    assert_view_within_array(&problem.view[SLOT_OUT], &result);
    for (enum slot slot = 0; slot < SLOT_OUT; slot++) {
        bool swapped = problem.swaps_operands && slot <= SLOT_B;
        assert_view_within_array(&problem.view[slot],
                                 &spec->operand[swapped ? SLOT_B - slot : slot]);
    }

    struct plan *plan;
    REQUIRE_OK(planner_get_plan(device, &problem, &(struct plan_options){}, &plan, &error), error);
    REQUIRE(plan->workspace_bytes >= 0 && plan->packed_bytes >= 0);
    REQUIRE(plan_get_cost_ns(plan) >= 0 && plan_get_cost_ns(plan) < 0x1p63);
    plan_release(plan);
    return true;
}

static struct job_spec make_valid_spec(void)
{
    struct layer_spec layer = layer_make_square(2, 8, 10, 3);
    layer.layout = LAYOUT_NCHW;
    layer.bias = true;
    struct test_case test_case;
    test_case_define(&test_case, &layer, nullptr);
    return test_case.spec;
}

static void assert_spec_rejected(const struct job_spec *spec, const char *change,
                                 const char *expected_text)
{
    struct problem problem;
    struct tensor_desc result;
    struct error error = {};
    if (problem_from_spec(spec, &problem, &result, &error) != CONVD_INVALID_ARGUMENT ||
        !strstr(error.message, expected_text))
        fail("with %s, expected an error that contains \"%s\", but got \"%s\"", change,
             expected_text, error.message);
}

#define ASSERT_REJECTED(change, expected_text)                                                     \
    do {                                                                                           \
        struct job_spec spec = make_valid_spec();                                                  \
        struct tensor_desc *x = &spec.operand[SLOT_A], *w = &spec.operand[SLOT_B];                 \
        (void)x, (void)w, (void)(change);                                                          \
        assert_spec_rejected(&spec, #change, expected_text);                                       \
    } while (0)

static void test_errors_name_their_cause(void)
{
    ASSERT_REJECTED(x->shape[1] = 7, "7 channels");
    ASSERT_REJECTED(x->shape[0] = -2, "x ");
    ASSERT_REJECTED(x->rank = MAX_RANK + 1, "x ");
    ASSERT_REJECTED(x->shape[2] = x->shape[3] = INT64_C(1) << 32, "x ");
    ASSERT_REJECTED(x->strides[0] = INT64_MIN, "x ");
    ASSERT_REJECTED(w->strides[0] = INT64_MAX / 7 + 1, "w ");
    ASSERT_REJECTED(w->shape[2] = 13, "13");
    ASSERT_REJECTED(w->dtype = DTYPE_F16, "float16");
    ASSERT_REJECTED(w->dtype = DTYPE_NONE, "needs w");
    ASSERT_REJECTED(spec.operand[SLOT_BIAS].shape[0] = 9, "bias");
    ASSERT_REJECTED(spec.groups = 0, "groups");
    ASSERT_REJECTED(spec.groups = 3, "groups");
    ASSERT_REJECTED(spec.stride.value[0] = 0, "stride");
    ASSERT_REJECTED(spec.stride.count = 3, "stride");
    ASSERT_REJECTED(spec.dilation.value[1] = INT64_MAX / 2 + 1, "dilation");
    ASSERT_REJECTED(spec.pad_before.value[0] = -1, "padding");
    ASSERT_REJECTED(spec.pad_before.value[0] = spec.pad_after.value[0] = INT64_MAX, "padding");
    ASSERT_REJECTED(spec.out_dtype = DTYPE_I32, "int32");
    ASSERT_REJECTED((spec.operand[SLOT_OUT] = *x, spec.operand[SLOT_OUT].strides[1] = 0),
                    "overlap");
    ASSERT_REJECTED((spec.operand[SLOT_OUT] = *x, spec.operand[SLOT_OUT].shape[3] = 9), "out ");
    ASSERT_REJECTED((spec.activation = (struct activation){ACTIVATION_CLAMP, NAN, 1}), "clamp");
}

int main(void)
{
    test_errors_name_their_cause();
    struct device *device = open_cpu(2);
    int accepted_count = 0, total_count = 0;
    for (int index = 0; index < 1000; index++) {
        struct layer_spec layer = generate_indexed_layer(2, index, 1e5);
        struct random random = random_stream(3, index);
        struct test_case test_case;
        test_case_define(&test_case, &layer, &random);
        for (int i = 0; i < MUTATIONS_PER_LAYER; i++, total_count++) {
            struct job_spec spec = test_case.spec;
            for (int64_t mutation_count = RANDOM_CHOICE(&random, 1, 1, 2, 3); mutation_count > 0;
                 mutation_count--)
                mutate_spec(&spec, &random);
            accepted_count += check_spec(&spec, device);
        }
    }
    REQUIRE(accepted_count > total_count / 10 && accepted_count < total_count - total_count / 10);
    device_close(device);
    return 0;
}
