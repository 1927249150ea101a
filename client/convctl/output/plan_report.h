/* Prints the results of explain, bench and tune. */
#ifndef CLIENT_CONVCTL_OUTPUT_PLAN_REPORT_H
#define CLIENT_CONVCTL_OUTPUT_PLAN_REPORT_H

#include <stdio.h>

#include "client/convctl/parse/layer_spec.h"

/* Prints `layer` as convctl options, in a form that explain, bench and tune can parse. */
void print_layer(FILE *stream, const struct layer_spec *layer);

/* Prints a table of `plans` to standard output, with the reasons why other solvers do not apply. */
void print_plans(const struct convd_plans *plans);

/* Prints one line of JSON with `plans`, or with the stored error message if `plans` is NULL. */
bool print_plans_json(const char *job, const char *label, bool resident_filter,
                      const struct convd_plans *plans);

#endif
