/* Lists the ONNX operators that a graph takes by name, as NODE_OPERATOR. The importer and the
 * engine both validate against this table. A row is
 *
 *     X(Name, lowering, min_inputs, max_inputs, static_inputs, output_types, attributes)
 *
 * lowering       The engine calls lower_<lowering>. Several operators may share one.
 * static_inputs  A bit for each input whose values are needed while planning, such as axes.
 * output_types   A character for each output. A digit is the type of that input, or float32 if the
 *                input is omitted; b is bool, u uint8, i int32, l int64 and f float32; ? depends on
 *                an attribute.
 * attributes     Their names, separated by spaces. "mode=a|b" also lists a text's valid values. */
#ifndef COMMON_OPERATORS_H
#define COMMON_OPERATORS_H

#include <stdint.h>

#include "common/operators/attention.h"
#include "common/operators/control_flow.h"
#include "common/operators/elementwise.h"
#include "common/operators/indexing.h"
#include "common/operators/quantization.h"
#include "common/operators/reduction.h"
#include "common/operators/spatial.h"
#include "common/operators/tensor_manipulation.h"

// clang-format off
#define OPERATORS(X)                                                                               \
    ATTENTION_OPERATORS(X) CONTROL_FLOW_OPERATORS(X) ELEMENTWISE_OPERATORS(X)                      \
    INDEXING_OPERATORS(X) QUANTIZATION_OPERATORS(X) REDUCTION_OPERATORS(X) SPATIAL_OPERATORS(X)    \
    TENSOR_MANIPULATION_OPERATORS(X)
// clang-format on

#define OPERATOR_ID(name, ...) OPERATOR_##name,
enum operator_id { OPERATOR_NONE, OPERATORS(OPERATOR_ID) OPERATOR_COUNT };
#undef OPERATOR_ID

struct operator_schema {
    const char *name;
    int min_input_count, max_input_count;
    uint32_t static_inputs;
    const char *output_types, *attributes;
};

extern const struct operator_schema operator_schemas[OPERATOR_COUNT];

/* Returns the operator called `name`, or OPERATOR_NONE. */
enum operator_id operator_find(const char *name);

/* Returns whether the operator has the attribute `name` and, if the table lists that attribute's
 * valid values, whether `text` is one. */
bool operator_accepts_attribute(enum operator_id id, const char *name, const char *text);

/* Returns the index of `text` among the valid values of the attribute `name`, 0 if the table lists
 * none, or -1 if the operator does not accept it. */
int operator_find_choice(enum operator_id id, const char *name, const char *text);

/* Returns the enum dtype, or enum convd_dtype, of ONNX's element type `onnx_type`, or 0. */
int dtype_from_onnx(int64_t onnx_type);

#endif
