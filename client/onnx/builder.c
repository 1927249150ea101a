/* Builds the graph: emits nodes, owns their memory, records errors and eliminates dead nodes. */
#include <search.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/onnx/importer.h"
#include "common/utf8.h"

constexpr size_t MAX_NODE_NAME_LENGTH = 120;
/* The share of a message, which holds the whole graph, that is reserved for names. */
constexpr size_t MAX_TOTAL_NAME_BYTES = 1 << 20;

struct allocation {
    struct allocation *next;
    alignas(max_align_t) char bytes[];
};

int32_t importer_set_error(struct convd_importer *importer, int code, const char *format, ...)
{
    if (importer->code)
        return UNKNOWN_NODE;
    importer->code = code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(importer->file->message, sizeof importer->file->message, format, arguments);
    va_end(arguments);
    utf8_sanitize(importer->file->message);
    return UNKNOWN_NODE;
}

int32_t report_unsupported(struct convd_importer *importer, const char *format, ...)
{
    struct unsupported_feature feature = {.node_name = importer->node_name};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(feature.description, sizeof feature.description, format, arguments);
    va_end(arguments);
    int index = 0;
    while (index < importer->unsupported_count &&
           strcmp(importer->unsupported_features[index].description, feature.description) != 0)
        index++;
    if (index == importer->unsupported_count && index < MAX_UNSUPPORTED_FEATURES)
        importer->unsupported_features[importer->unsupported_count++] = feature;
    if (index < MAX_UNSUPPORTED_FEATURES)
        importer->unsupported_features[index].occurrence_count++;
    return UNKNOWN_NODE;
}

void *importer_allocate(struct convd_importer *importer, int64_t count, size_t size)
{
    if (count > importer->remaining_bytes / (int64_t)size) {
        SET_MALFORMED_ERROR(
            importer,
            "importing the model would take far more memory than the size of its files allows");
        return nullptr;
    }
    struct allocation *allocation = calloc(1, sizeof *allocation + (size_t)count * size);
    if (!allocation) {
        importer_set_error(importer, CONVD_OUT_OF_MEMORY, "out of memory");
        return nullptr;
    }
    importer->remaining_bytes -= count * (int64_t)size + (int64_t)sizeof *allocation;
    allocation->next = importer->allocations;
    importer->allocations = allocation;
    return allocation->bytes;
}

void importer_free_allocations(struct convd_importer *importer)
{
    while (importer->allocations) {
        struct allocation *allocation = importer->allocations;
        importer->allocations = allocation->next;
        free(allocation);
    }
}

void *insert_entry(struct convd_importer *importer, void **tree, void *entry,
                   int (*compare)(const void *, const void *))
{
    void **found = tsearch(entry, tree, compare);
    if (!found)
        importer_set_error(importer, CONVD_OUT_OF_MEMORY, "out of memory");
    return found ? *found : nullptr;
}

/* Does nothing: a tree's entries are freed with the importer's allocations. */
static void skip_entry(void *)
{
}

void destroy_tree(void *tree)
{
    tdestroy(tree, skip_entry);
}

const char *make_node_name(struct convd_importer *importer, const char *name)
{
    size_t length = strlen(name),
           copy_length = length < MAX_NODE_NAME_LENGTH ? length : MAX_NODE_NAME_LENGTH;
    char *copy = importer_allocate(importer, (int64_t)copy_length + 1, 1);
    for (size_t i = 0; copy && i < copy_length; i++) {
        unsigned char byte = (unsigned char)name[length - copy_length + i];
        copy[i] = byte >= ' ' && byte <= '~' ? (char)byte : '?';
    }
    return copy ? copy : "";
}

enum convd_dtype get_node_type(const struct convd_importer *importer, int32_t index)
{
    return index == NO_NODE ? 0 : importer->nodes[index]->dtype;
}

static enum convd_dtype infer_type(const struct convd_importer *importer,
                                   const struct convd_node *node)
{
    int data_input = node->kind == CONVD_NODE_WHERE;
    if (node->kind == CONVD_NODE_SHAPE)
        return CONVD_I64;
    if (node->kind == CONVD_NODE_EQUAL)
        return CONVD_BOOL;
    return node->constant.dtype || data_input >= node->inputs.count
               ? node->constant.dtype
               : get_node_type(importer, node->inputs.place[data_input]);
}

int32_t emit_node(struct convd_importer *importer, struct convd_node node)
{
    if (importer->node_count == MAX_PENDING_NODES)
        return importer_set_error(importer, CONVD_UNSUPPORTED, "the model needs more than %d nodes",
                                  CONVD_MAX_NODES);
    while (node.inputs.count && node.inputs.place[node.inputs.count - 1] == NO_NODE)
        node.inputs.count--;
    struct pending_node *pending = importer_allocate(importer, 1, sizeof *pending);
    int32_t *inputs = importer_allocate(importer, node.inputs.count, sizeof *inputs);
    if (!pending || !inputs)
        return UNKNOWN_NODE;
    for (int i = 0; i < node.inputs.count; i++)
        inputs[i] = node.inputs.place[i];
    node.inputs.place = inputs;
    node.name = node.name ? node.name : importer->node_name;
    *pending = (struct pending_node){.node = node, .dtype = infer_type(importer, &node)};
    importer->nodes[importer->node_count] = pending;
    return importer->node_count++;
}

int32_t emit_cast(struct convd_importer *importer, int32_t x, enum convd_dtype dtype)
{
    struct convd_node cast = {
        .kind = CONVD_NODE_CAST, .inputs = CONVD_PLACES(x), .constant.dtype = dtype};
    return get_node_type(importer, x) == dtype ? x : emit_node(importer, cast);
}

int32_t emit_unsupported(struct convd_importer *importer, const char *format, ...)
{
    char *text = importer_allocate(importer, MAX_FEATURE_TEXT_SIZE, 1);
    int32_t index = emit_node(importer, (struct convd_node){});
    if (importer->code)
        return UNKNOWN_NODE;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, MAX_FEATURE_TEXT_SIZE, format, arguments);
    va_end(arguments);
    importer->nodes[index]->unsupported_reason = text;
    return index;
}

static void set_unsupported_error(struct convd_importer *importer)
{
    char list[sizeof importer->file->message - 64] = "";
    size_t length = 0;
    int listed_count = 0;
    for (; listed_count < importer->unsupported_count &&
           length + MAX_FEATURE_TEXT_SIZE + MAX_NODE_NAME_LENGTH + 48 < sizeof list;
         listed_count++) {
        const struct unsupported_feature *feature = &importer->unsupported_features[listed_count];
        length += (size_t)sprintf(list + length, "%s%s at \"%s\"", listed_count ? "; " : "",
                                  feature->description, feature->node_name);
        if (feature->occurrence_count > 1)
            length += (size_t)sprintf(list + length, " and %d more", feature->occurrence_count - 1);
    }
    importer_set_error(importer, CONVD_UNSUPPORTED, "convd does not support: %s%s", list,
                       listed_count < importer->unsupported_count ||
                               listed_count == MAX_UNSUPPORTED_FEATURES
                           ? "; and more"
                           : "");
}

/* Sets `final_index` to a nonzero value in every live node, and returns their number. */
static int mark_live_nodes(struct convd_importer *importer, const int32_t *outputs, int count)
{
    int live_count = 0;
    for (int i = 0; i < count; i++)
        importer->nodes[outputs[i]]->final_index = 1;
    for (int32_t index = importer->node_count - 1; index > UNKNOWN_NODE; index--) {
        struct pending_node *pending = importer->nodes[index];
        pending->final_index |= pending->node.kind == CONVD_NODE_INPUT;
        if (!pending->final_index)
            continue;
        live_count++;
        /* An operator keeps all of its outputs. */
        for (int i = 1; pending->node.kind == CONVD_NODE_OPERATOR && i < pending->node.parts; i++) {
            live_count += !importer->nodes[index + i]->final_index;
            importer->nodes[index + i]->final_index = 1;
        }
        importer->node_name = pending->node.name;
        if (pending->unsupported_reason)
            report_unsupported(importer, "%s", pending->unsupported_reason);
        for (int i = 0; i < pending->node.inputs.count; i++)
            if (pending->node.inputs.place[i] != NO_NODE)
                importer->nodes[pending->node.inputs.place[i]]->final_index = 1;
    }
    return live_count;
}

static void remap_indices(const struct convd_importer *importer, int32_t *indices, int count)
{
    for (int i = 0; i < count; i++)
        if (indices[i] != NO_NODE)
            indices[i] = importer->nodes[indices[i]]->final_index;
}

/* Keeps the end of the name of `node`, one of `node_count`, unless it is an input or an output. */
static void shorten_name(struct convd_node *node, int node_count)
{
    size_t length = strlen(node->name), max_length = MAX_TOTAL_NAME_BYTES / (size_t)node_count;
    if (length > max_length && node->kind != CONVD_NODE_INPUT && node->kind != CONVD_NODE_OUTPUT)
        node->name += length - max_length;
}

void finish_graph(struct convd_importer *importer, int32_t *outputs, int count)
{
    int live_count = mark_live_nodes(importer, outputs, count);
    if (importer->unsupported_count)
        set_unsupported_error(importer);
    if (live_count > CONVD_MAX_NODES)
        importer_set_error(importer, CONVD_UNSUPPORTED, "the model needs more than %d nodes: %d",
                           CONVD_MAX_NODES, live_count);
    struct convd_node *nodes = importer_allocate(importer, live_count, sizeof *nodes);
    if (importer->code)
        return;
    for (int32_t index = UNKNOWN_NODE + 1, next = 0; index < importer->node_count; index++) {
        struct pending_node *pending = importer->nodes[index];
        if (!pending->final_index)
            continue;
        remap_indices(importer, (int32_t *)pending->node.inputs.place, pending->node.inputs.count);
        shorten_name(&pending->node, live_count);
        nodes[pending->final_index = next++] = pending->node;
    }
    remap_indices(importer, outputs, count);
    importer->file->graph = (struct convd_graph){nodes, live_count, {count, outputs}, nullptr};
}
