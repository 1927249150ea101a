/* Imports arbitrary bytes as an ONNX file, and checks that the graph is topologically ordered. */
#include "client/include/convd_onnx.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct convd_onnx file;
    CHECK((convd_onnx_read_memory(bytes, size, nullptr, &file) == CONVD_OK) == !*file.message);
    CHECK(!convd_onnx_get_metadata(&file) == !!*file.message);
    const struct convd_graph *graph = &file.graph;
    for (int i = 0; i < graph->node_count; i++) {
        CHECK(graph->nodes[i].kind != CONVD_NODE_NONE);
        for (int j = 1; graph->nodes[i].kind == CONVD_NODE_OPERATOR && j < graph->nodes[i].parts;
             j++)
            CHECK(i + j < graph->node_count && graph->nodes[i + j].kind == CONVD_NODE_EXTRA_OUTPUT);
        for (int j = 0; j < graph->nodes[i].inputs.count; j++)
            CHECK(graph->nodes[i].inputs.place[j] >= -1 && graph->nodes[i].inputs.place[j] < i);
    }
    for (int i = 0; i < graph->outputs.count; i++)
        CHECK(graph->outputs.place[i] >= 0 && graph->outputs.place[i] < graph->node_count &&
              graph->nodes[graph->outputs.place[i]].kind == CONVD_NODE_OUTPUT);
    convd_onnx_free(&file);
    return 0;
}
