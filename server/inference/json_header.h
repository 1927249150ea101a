/* Parses the JSON of an inference request, apart from its tensors' `data` arrays. Those stay in the
 * text for tensor_json.h, so that the document's size does not depend on theirs. */
#ifndef SERVER_INFERENCE_JSON_HEADER_H
#define SERVER_INFERENCE_JSON_HEADER_H

#include <cJSON.h>

#include "common/error.h"

/* The maximum size of a request's JSON without its `data` arrays. */
static constexpr size_t MAX_JSON_HEADER_BYTES = 256 << 10;

/* Parses the `size` bytes of `text` into a new object, which the caller deletes. */
enum convd_error json_header_parse(const char *text, size_t size, cJSON **document,
                                   struct error *error);

/* Locates the `data` array of `tensor` in the text that was parsed. Returns false if it has
 * none. */
bool json_header_find_data(const cJSON *tensor, size_t *offset, size_t *size);

#endif
