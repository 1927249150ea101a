/* Tests the float64 reference and its detection of wrong results, on which the other engine tests
 * depend. */
#include <math.h>
#include <string.h>

#include "tests/support/c/assertions.h"
#include "tests/support/c/dtype_convert.h"
#include "tests/support/c/problem_generator.h"
#include "tests/support/c/reference.h"
#include "tests/support/c/test_case.h"

static void test_half_types_round_to_even(void)
{
    REQUIRE(dtype_round_double(DTYPE_F16, 2049) == 2048 &&
            dtype_round_double(DTYPE_F16, 2051) == 2052);
    REQUIRE(dtype_round_double(DTYPE_F16, 65519) == 65504 &&
            dtype_round_double(DTYPE_F16, 65520) == INFINITY);
    REQUIRE(dtype_round_double(DTYPE_F16, 0x1p-25) == 0 &&
            dtype_round_double(DTYPE_F16, 0x3p-25) == 0x1p-23);
    REQUIRE(dtype_round_double(DTYPE_BF16, -257) == -256 &&
            dtype_round_double(DTYPE_BF16, 259) == 260);
    for (uint32_t bits = 0; bits <= UINT16_MAX; bits++) {
        uint16_t half = (uint16_t)bits;
        uint32_t widened = bits << 16;
        float expected;
        memcpy(&expected, &widened, sizeof expected);
        double bf16_value = dtype_load_double(DTYPE_BF16, &half),
               f16_value = dtype_load_double(DTYPE_F16, &half);
        REQUIRE(isnan(expected) ? isnan(bf16_value) : bf16_value == expected);
        REQUIRE(isnan(f16_value) || dtype_round_double(DTYPE_F16, f16_value) == f16_value);
    }
    REQUIRE(dtype_round_double(DTYPE_I16, 9 * 127 * 127) == 14089);
}

static struct reference prepare_reference(struct test_case *test_case,
                                          const struct layer_spec *layer)
{
    test_case_define(test_case, layer, nullptr);
    test_case_fill(test_case, nullptr);
    return reference_create(layer, test_case->operand, INFINITY);
}

static void write_result(const struct test_case *test_case, const struct reference *reference,
                         double scale)
{
    for (int64_t i = 0; i < reference->count; i++)
        operand_set(&test_case->operand[SLOT_OUT], i, reference->expected[i].value * scale);
}

static void test_wrong_results_are_detected(enum dtype dtype, enum dtype out_dtype)
{
    struct layer_spec layer = layer_make_square(1, 16, 12, 3);
    layer.dtype = dtype;
    layer.out_dtype = out_dtype;
    struct test_case test_case;
    struct reference reference = prepare_reference(&test_case, &layer);
    const struct operand *out = &test_case.operand[SLOT_OUT];
    REQUIRE(reference.count == out->elements && !reference.terms_cancel);
    REQUIRE(reference_find_mismatch(&reference, out, 1)); /* nothing was written */

    write_result(&test_case, &reference, 1);
    REQUIRE(!reference_find_mismatch(&reference, out, 1));
    operand_set(out, 77, operand_get(out, 77) + (out_dtype == DTYPE_F32 ? 0.002 : 1));
    REQUIRE(reference_find_mismatch(&reference, out, 1));

    /* For the half types, this error is as small as that of a second rounding. */
    write_result(&test_case, &reference, out_dtype == DTYPE_F32 ? 1 + 2e-5 : 1 + 3e-4);
    REQUIRE(reference_find_mismatch(&reference, out, 1));
    reference_destroy(&reference);
    test_case_destroy(&test_case);
}

/* Writes the expected results, adds `error` to output 0, and returns whether that is reported. */
static bool is_error_reported(const struct test_case *test_case, double error)
{
    const struct operand *out = &test_case->operand[SLOT_OUT];
    struct reference reference = reference_create(&test_case->layer, test_case->operand, INFINITY);
    write_result(test_case, &reference, 1);
    operand_set(out, 0, operand_get(out, 0) + error);
    bool is_reported = reference_find_mismatch(&reference, out, 1) != nullptr;
    reference_destroy(&reference);
    return is_reported;
}

/* Output 0 is the product of x[0] and a weight of 1, beside outputs that are far larger. */
static void test_each_output_has_its_own_bound(void)
{
    static const struct {
        double input, error;
        bool is_wrong;
    } cases[] = {{1e-6, 0.9e-11, false},
                 {1e-6, 1.1e-11, true},
                 {0, 1e-30, true},
                 {1.5, 1e-6, false},
                 {2, 1e-6, true}};
    struct layer_spec layer = layer_make_square(1, 1, 4, 1);
    struct test_case test_case;
    test_case_define(&test_case, &layer, nullptr);
    test_case_fill(&test_case, nullptr);
    for (enum slot slot = SLOT_A; slot <= SLOT_B; slot++) {
        guarded_buffer_set_writable(&test_case.operand[slot].memory, true);
        for (int64_t i = 0; i < test_case.operand[slot].elements; i++)
            operand_set(&test_case.operand[slot], i, slot == SLOT_A ? 255 : 1);
    }
    for (int i = 0; i < COUNT_OF(cases); i++) {
        operand_set(&test_case.operand[SLOT_A], 0, cases[i].input);
        REQUIRE(is_error_reported(&test_case, cases[i].error) == cases[i].is_wrong);
    }
    test_case_destroy(&test_case);
}

static void test_writes_between_elements_are_detected(void)
{
    struct operand operand = operand_make(&(struct shape){2, {3, 5}}, DTYPE_F32, LAYOUT_NCHW);
    operand.array.strides[0] = 6;
    operand_allocate(&operand, 0, false);
    operand_set(&operand, 4, 1);
    REQUIRE(operand_poison(&operand));
    operand.first[5 * sizeof(float)] = 0;
    REQUIRE(!operand_poison(&operand));
    operand_destroy(&operand);
}

static void copy_values(const struct operand *to, const struct operand *from)
{
    guarded_buffer_set_writable(&to->memory, true);
    for (int64_t i = 0; i < to->elements; i++)
        operand_set(to, i, operand_get(from, i));
}

static double compute_inner_product(const struct test_case *test_case, const struct operand *other)
{
    struct reference reference = reference_create(&test_case->layer, test_case->operand, INFINITY);
    double sum = 0;
    for (int64_t i = 0; i < reference.count; i++)
        sum += reference.expected[i].value * operand_get(other, i);
    reference_destroy(&reference);
    return sum;
}

/* <conv(x, w), dy> = <x, dx> = <w, dw> */
static void test_directions_agree(struct layer_spec layer)
{
    enum { FORWARD, DATA, FILTER, DIRECTION_COUNT };
    enum operation first = layer_is_deconvolution(&layer) ? OPERATION_DECONV : OPERATION_CONV;
    layer.dtype = layer.out_dtype = DTYPE_F32;
    layer.bias = layer.residual = false;
    layer.activation.kind = ACTIVATION_NONE;
    layer.out_layout = LAYOUT_DEFAULT;
    struct test_case test_cases[DIRECTION_COUNT];
    for (int direction = 0; direction < DIRECTION_COUNT; direction++) {
        layer.operation = first + direction;
        test_case_define(&test_cases[direction], &layer, nullptr);
        test_case_fill(&test_cases[direction], nullptr);
    }
    const struct operand *x = &test_cases[FORWARD].operand[SLOT_A];
    const struct operand *w = &test_cases[FORWARD].operand[SLOT_B];
    const struct operand *dy = &test_cases[DATA].operand[SLOT_A];
    copy_values(&test_cases[DATA].operand[SLOT_B], w);
    copy_values(&test_cases[FILTER].operand[SLOT_A], x);
    copy_values(&test_cases[FILTER].operand[SLOT_B], dy);
    double forward = compute_inner_product(&test_cases[FORWARD], dy),
           bound = 1e-10 * (1 + fabs(forward));
    REQUIRE(fabs(compute_inner_product(&test_cases[DATA], x) - forward) < bound);
    REQUIRE(fabs(compute_inner_product(&test_cases[FILTER], w) - forward) < bound);
    for (int direction = 0; direction < DIRECTION_COUNT; direction++)
        test_case_destroy(&test_cases[direction]);
}

int main(void)
{
    test_half_types_round_to_even();
    test_wrong_results_are_detected(DTYPE_F32, DTYPE_F32);
    test_wrong_results_are_detected(DTYPE_F16, DTYPE_F16);
    test_wrong_results_are_detected(DTYPE_BF16, DTYPE_BF16);
    test_wrong_results_are_detected(DTYPE_I8, DTYPE_I32);
    test_each_output_has_its_own_bound();
    test_writes_between_elements_are_detected();
    for (int index = 0; index < 100; index++) {
        struct layer_spec layer = generate_indexed_layer(1, index, 3e4);
        if (layer_is_convolution(&layer))
            test_directions_agree(layer);
    }
    return 0;
}
