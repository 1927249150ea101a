/* Measures the memory that a graph holds now: its constants, and what is cached for them. */
#ifndef ENGINE_GRAPH_MEMORY_USAGE_H
#define ENGINE_GRAPH_MEMORY_USAGE_H

#include "engine/graph/graph.h"

struct graph_memory_usage {
    int64_t charged_bytes; /* to its account */
    int64_t gpu_bytes;     /* the part of them that is on GPUs */
};

/* Takes time in proportion to the graph's nodes and plans. A constant that several graphs share
 * counts for each. Thread-safe. */
struct graph_memory_usage graph_get_memory_usage(const struct graph *graph);

#endif
