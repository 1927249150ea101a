/* Converts elements of any dtype to and from double. Follows the format definitions and shares no
 * code with the engine. */
#ifndef TESTS_SUPPORT_C_DTYPE_CONVERT_H
#define TESTS_SUPPORT_C_DTYPE_CONVERT_H

#include "engine/shape/tensor_desc.h"

double dtype_load_double(enum dtype dtype, const void *element);

/* Stores `value` in `element`. Floating-point types round to nearest even; integers wrap. */
void dtype_store_double(enum dtype dtype, void *element, double value);
/* Returns `value` after a round trip through `dtype`. */
double dtype_round_double(enum dtype dtype, double value);

/* For f16 and bf16, returns the distance from `exact` to the nearest real number that rounds to
 * `rounded`. For other types, returns the distance from `exact` to `rounded`. */
double dtype_compute_error(enum dtype dtype, double rounded, double exact);

#endif
