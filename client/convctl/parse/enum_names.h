/* Provides the name tables of the protocol's enums, which are derived from convd.proto:
 * ACTIVATION_LEAKY_RELU is "leaky-relu". Each is built on first use, which is not thread-safe. */
#ifndef CLIENT_CONVCTL_PARSE_ENUM_NAMES_H
#define CLIENT_CONVCTL_PARSE_ENUM_NAMES_H

#include "client/convctl/parse/values.h"

const struct named_value *get_operation_names(void);
/* Returns the long names, such as "float32", followed by the short ones, such as "f32". */
const struct named_value *get_dtype_names(void);
const struct named_value *get_layout_names(void);
const struct named_value *get_filter_layout_names(void);
const struct named_value *get_activation_names(void);

#endif
