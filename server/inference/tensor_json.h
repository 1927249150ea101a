/* Converts tensor elements to and from JSON arrays. cJSON cannot: it holds every number as a double
 * in a node of 64 bytes, and has no NaN or infinity. */
#ifndef SERVER_INFERENCE_TENSOR_JSON_H
#define SERVER_INFERENCE_TENSOR_JSON_H

#include <stddef.h>

#include "engine/shape/tensor_desc.h"

/* Returns the protocol's name for `dtype`, such as "FP32". */
const char *datatype_get_name(enum dtype dtype);

/* Parses the flat or nested JSON array in the `size` bytes of `text` into `data`. It must have
 * exactly the elements of `array`, and end with a bracket. */
enum convd_error tensor_json_parse(const char *text, size_t size, const struct tensor_desc *array,
                                   void *data, struct error *error);

/* Returns an upper bound on the bytes that tensor_json_write writes for `array`. */
int64_t tensor_json_get_max_bytes(const struct tensor_desc *array);
/* Writes the dense `data` to `out` as a flat array, and returns the end of the text. */
char *tensor_json_write(char *out, const struct tensor_desc *array, const void *data);

#endif
