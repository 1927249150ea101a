/* Reads the lines of a shapes file. */
#ifndef TESTS_BENCH_SHAPES_H
#define TESTS_BENCH_SHAPES_H

#include "tests/support/c/layer_spec.h"

struct shape_line {
    char class_name[64];
    /* By default the layout is LAYOUT_ANY, which lets each backend use its fastest, and weights are
     * resident. A gradient and a batch of matrices are not weights. */
    struct layer_spec layer;
    int cold_mib; /* see compute_copy_count; 0 for warm caches */
};

/* Parses one line. Exits the program if `json` is not a valid job. */
struct shape_line shape_line_parse(const char *json);

/* Returns the layout called `name`, or LAYOUT_ANY for "best". */
enum layout parse_layout(const char *name);

#endif
