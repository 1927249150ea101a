/* Implements <convd_onnx.h>. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/onnx/importer.h"

/* The initial allocation budget, which covers the maximum node count for files of any size. */
constexpr int64_t BASE_BUDGET_BYTES = 256 << 20;

/* Initializes `file`. Returns its importer, or NULL after storing the error message. */
static struct convd_importer *create_importer(struct convd_onnx *file)
{
    memset(file, 0, sizeof *file);
    struct convd_importer *importer = file->importer = calloc(1, sizeof *importer);
    if (!importer) {
        snprintf(file->message, sizeof file->message, "out of memory");
        return nullptr;
    }
    importer->file = file;
    importer->remaining_bytes = BASE_BUDGET_BYTES;
    importer->node_name = "";
    return importer;
}

static void read_metadata(struct convd_importer *importer, const Onnx__Model *model)
{
    struct convd_onnx_property *properties =
        importer_allocate(importer, (int64_t)model->n_metadata_props, sizeof *properties);
    for (size_t i = 0; properties && i < model->n_metadata_props; i++)
        properties[i] = (struct convd_onnx_property){model->metadata_props[i]->key,
                                                     model->metadata_props[i]->value};
    importer->metadata = (struct convd_onnx_metadata){.producer_name = model->producer_name,
                                                      .producer_version = model->producer_version,
                                                      .domain = model->domain,
                                                      .description = model->doc_string,
                                                      .graph_name = model->graph->name,
                                                      .graph_description = model->graph->doc_string,
                                                      .version = model->model_version,
                                                      .property_count = model->n_metadata_props,
                                                      .properties = properties};
}

/* Imports `model`, which is NULL after an error, and returns the importer's error code. */
static int import_model(struct convd_importer *importer, const Onnx__Model *model)
{
    if (model) {
        emit_node(importer, (struct convd_node){}); /* UNKNOWN_NODE */
        read_metadata(importer, model);
    }
    if (!importer->code)
        import_graph(importer, model);
    return importer->code;
}

int convd_onnx_read(const char *path, struct convd_onnx *file)
{
    struct convd_importer *importer = create_importer(file);
    return importer ? import_model(importer, read_model(importer, path)) : CONVD_OUT_OF_MEMORY;
}

int convd_onnx_read_memory(const void *bytes, size_t size, const char *directory,
                           struct convd_onnx *file)
{
    struct convd_importer *importer = create_importer(file);
    if (!importer)
        return CONVD_OUT_OF_MEMORY;
    importer->directory = directory;
    return import_model(importer, decode_model(importer, bytes, size));
}

const struct convd_onnx_metadata *convd_onnx_get_metadata(const struct convd_onnx *file)
{
    return file->importer && !file->importer->code ? &file->importer->metadata : nullptr;
}

void convd_onnx_free(struct convd_onnx *file)
{
    struct convd_importer *importer = file->importer;
    if (!importer)
        return;
    destroy_tree(importer->functions);
    destroy_tree(importer->small_constants);
    destroy_tree(importer->data_files);
    free_decoded_messages(importer);
    importer_free_allocations(importer);
    free(importer);
    file->importer = nullptr;
    file->graph = (struct convd_graph){};
}
