/* Declares the steps that validate a job_spec and build its problem; the graph compiler shares some
 * of them. Functions that return bool have set the builder's error when they return false. */
#ifndef ENGINE_SHAPE_PROBLEM_BUILDER_H
#define ENGINE_SHAPE_PROBLEM_BUILDER_H

#include <inttypes.h>

#include "engine/shape/job_spec.h"

struct problem_builder {
    const struct job_spec *spec;
    struct problem *problem;
    struct tensor_desc *result;
    struct error *error;
    enum layout layout, out_layout; /* never LAYOUT_DEFAULT */
    enum dtype out_dtype;
};

#define FAIL_VALIDATION(builder, ...)                                                              \
    (error_set((builder)->error, CONVD_INVALID_ARGUMENT, __VA_ARGS__), false)

/* job_spec.c */

/* Works like problem_from_spec, but leaves the operation's name out of the error message. */
[[nodiscard]] enum convd_error problem_from_layer_spec(const struct job_spec *spec,
                                                       struct problem *problem,
                                                       struct tensor_desc *result,
                                                       struct error *error);

/* Sets the result to the caller's output, which must have `shape`, or else to a dense one. */
bool build_result(struct problem_builder *builder, int rank, const int64_t *shape);

/* Checks that `array`, which messages call `name`, has `shape`. */
bool check_expected_shape(struct problem_builder *builder, const struct tensor_desc *array,
                          const char *name, int rank, const int64_t *shape);

/* Checks that the enumerator `value` of the parameter `name` is in [0, count). */
bool check_enum_range(const char *name, int value, int count, struct error *error);

/* Checks that a clamp's bounds are ordered and that a leaky ReLU's slope is finite. */
bool check_activation_parameters(const struct activation *activation, struct error *error);

/* layout.c */

/* Sets `spatial_rank` to the first operand's number of spatial axes, which must be from `min_rank`
 * to 3. */
bool layout_infer_spatial_rank(struct problem_builder *builder, int min_rank, int *spatial_rank);

/* Validates the activation `array` in `layout`, and sets `view` to its canonical axes. */
bool layout_build_activation_view(struct problem_builder *builder, const struct tensor_desc *array,
                                  const char *name, enum layout layout, int spatial_rank,
                                  struct view *view);

/* Validates the filter `array` in the job's filter layout, and sets `view` to its canonical
 * axes. */
bool layout_build_filter_view(struct problem_builder *builder, const struct tensor_desc *array,
                              const char *name, int spatial_rank, struct view *view);

/* Builds a result with the sizes of `sizes`, and the views of the output and the residual. */
bool layout_build_activation_result(struct problem_builder *builder, const struct view *sizes,
                                    int spatial_rank);

/* convolution.c */

/* Expands the geometry parameter `name` into SPATIAL_RANK `values`, and checks their range.
 * `min_value` is also the default, and the value of the leading axes beyond `spatial_rank`. */
bool expand_per_axis(const char *name, const struct per_axis *parameter, int spatial_rank,
                     int64_t min_value, int64_t *values, struct error *error);

bool build_convolution(struct problem_builder *builder);

/* matmul.c */

bool build_matmul(struct problem_builder *builder);

#endif
