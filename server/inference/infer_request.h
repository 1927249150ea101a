/* Parses and validates the body of an `infer` request. It runs on any thread. */
#ifndef SERVER_INFERENCE_INFER_REQUEST_H
#define SERVER_INFERENCE_INFER_REQUEST_H

#include "engine/graph/graph.h"
#include "server/transport/message_buffer.h"

static constexpr int MAX_REQUEST_ID_BYTES = 1024;

struct infer_input {
    struct tensor_desc array; /* dense */
    const void *data;         /* aligned; in the body or in `buffer` */
    struct message_buffer *buffer;
};

struct requested_output {
    int index; /* among the graph's outputs */
    bool is_binary;
};

struct infer_request {
    /* Set by the caller, who zeroes the rest. */
    struct graph *graph;
    struct quota_account *account; /* charged for the inputs that are not used in place */

    struct infer_input *inputs; /* one for each of the graph's, in its order */
    struct requested_output outputs[GRAPH_MAX_OUTPUTS];
    int output_count;
    char id[MAX_REQUEST_ID_BYTES + 1];
    int64_t timeout_us;     /* 0 for none */
    int64_t rejected_bytes; /* the charge that failed, after CONVD_QUOTA_EXCEEDED */
};

/* Parses the `size` bytes of `body`, whose first `json_size` are JSON and whose others are binary
 * tensor data. With no JSON, they are the graph's only input. `body` must outlive `request`. */
enum convd_error infer_request_parse(struct infer_request *request, const uint8_t *body,
                                     size_t size, size_t json_size, struct error *error);

/* Frees the inputs of `request`, whether or not it was parsed successfully. */
void infer_request_free_inputs(struct infer_request *request);

/* Frees `buffer` like message_buffer_free, but unmaps a large one on a background thread. */
void free_buffer_async(struct message_buffer *buffer);

static inline int64_t get_tensor_bytes(const struct tensor_desc *array)
{
    return tensor_desc_count_elements(array) * dtype_get_size(array->dtype);
}

#endif
