/* libconvd_onnx: reads an ONNX file into a graph for convd_model_create. It needs no daemon. */
#ifndef CONVD_ONNX_H
#define CONVD_ONNX_H

#include <convd_graph.h>

#ifdef __cplusplus
extern "C" {
#endif

struct convd_onnx {
    struct convd_graph graph;
    char message[4096]; /* the error message, after a failure */
    struct convd_importer *importer;
};

/* Reads the model at `path` into `file`. Returns CONVD_UNSUPPORTED, with a list of all unsupported
 * features, for a model that convd cannot run. Call convd_onnx_free afterwards, even on failure. */
CONVD_API int convd_onnx_read(const char *path, struct convd_onnx *file);

/* Does the same for the `size` bytes of a model, which are copied. External data is read from
 * `directory`; if that is NULL, a model with external data is rejected. */
CONVD_API int convd_onnx_read_memory(const void *bytes, size_t size, const char *directory,
                                     struct convd_onnx *file);

/* Lets the float32 convolutions and matmuls of a model that has been read use "tf32", "f16" or
 * "bf16" operands, on devices that are faster so. NULL changes nothing. */
CONVD_API int convd_onnx_set_precision(struct convd_onnx *file, const char *precision);

struct convd_onnx_property {
    const char *key, *value;
};

/* The strings are those of the file, which may not be valid UTF-8. A missing one is empty. */
struct convd_onnx_metadata {
    const char *producer_name, *producer_version, *domain, *description;
    const char *graph_name, *graph_description;
    int64_t version;
    size_t property_count;
    const struct convd_onnx_property *properties;
};

/* Returns the model's metadata, which is valid until convd_onnx_free, or NULL if reading failed. */
CONVD_API const struct convd_onnx_metadata *convd_onnx_get_metadata(const struct convd_onnx *file);

CONVD_API void convd_onnx_free(struct convd_onnx *file);

#ifdef __cplusplus
}
#endif

#endif
