/* Converts a convolution problem into an operation graph of cuDNN backend descriptors. */
#ifndef ENGINE_GPU_BACKENDS_CUDA_CUDNN_GRAPH_H
#define ENGINE_GPU_BACKENDS_CUDA_CUDNN_GRAPH_H

#include <cudnn.h>

#include "engine/gpu/backends/backend.h"

constexpr int MAX_DESCRIPTORS = 24;

/* Owns descriptors. Once `status` is an error, every function but builder_truncate does nothing. */
struct descriptor_builder {
    cudnnBackendDescriptor_t descriptors[MAX_DESCRIPTORS];
    int count;
    cudnnStatus_t status;
};

/* Returns a new descriptor that `b` owns, or NULL. */
cudnnBackendDescriptor_t builder_create_descriptor(struct descriptor_builder *b,
                                                   cudnnBackendDescriptorType_t type);
void builder_set(struct descriptor_builder *b, cudnnBackendDescriptor_t descriptor,
                 cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type, int64_t count,
                 const void *values);
/* Sets attribute `name` of `descriptor` to the descriptor `target`. */
void builder_link(struct descriptor_builder *b, cudnnBackendDescriptor_t descriptor,
                  cudnnBackendAttributeName_t name, cudnnBackendDescriptor_t target);
/* Reads up to `capacity` values of attribute `name`. Returns their count, or 0 on failure. */
int64_t builder_get(struct descriptor_builder *b, cudnnBackendDescriptor_t descriptor,
                    cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                    int64_t capacity, void *values);
cudnnBackendDescriptor_t builder_finalize(struct descriptor_builder *b,
                                          cudnnBackendDescriptor_t descriptor);
/* Destroys all but the first `retained_count` descriptors, and clears `b->status`. */
void builder_truncate(struct descriptor_builder *b, int retained_count);

/* Returns NULL if `p` can be stated as a cuDNN convolution, else the reason. */
const char *cudnn_graph_check_support(const struct problem *p);

/* Returns the unique ID of the tensor for the operand in `slot`. */
static inline int64_t cudnn_graph_get_tensor_id(enum slot slot)
{
    return 1 + slot;
}

/* Returns the operation graph of `p`, not yet finalized. Sets `b->status` if cuDNN cannot express
 * the epilogue. */
cudnnBackendDescriptor_t cudnn_graph_create(struct descriptor_builder *b, const struct problem *p);

#endif
