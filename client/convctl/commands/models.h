/* Declares the functions that the model commands share. */
#ifndef CLIENT_CONVCTL_COMMANDS_MODELS_H
#define CLIENT_CONVCTL_COMMANDS_MODELS_H

#include "client/convctl/operands.h"
#include "client/include/convd_graph.h"

/* Returns true if `argument` is FILE.onnx, @NAME or TENANT@NAME, or a NAME that is neither a file
 * nor the start of a job. */
bool is_model_argument(const char *argument);
/* Returns true if `argument` is FILE.onnx. */
bool is_model_file(const char *argument);
/* Loads FILE.onnx, or opens the model NAME, @NAME or TENANT@NAME. */
bool model_from_argument(struct invocation *invocation, const char *argument, convd_model **model);
/* Imports the ONNX file at `path`, creates it in the daemon, warms it up and then names it. */
bool model_load(struct invocation *invocation, const char *path, const char *name);
/* Loads every model in the --list file. Returns false if any fails. */
bool load_model_list(struct invocation *invocation);

/* model_inputs.c */

/* One run of a model. Call model_run_close whether or not opening it succeeds. */
struct model_run {
    struct operands operands;
    struct convd_operands lists;
};

/* Opens the model that the first positional argument names, unless `model` is given, and reads its
 * inputs from the other ones. Without those, generates inputs of the shapes in --x. */
bool model_run_open(struct invocation *invocation, convd_model *model, struct model_run *run);
/* Runs the model and drops its outputs. Returns libconvd's code. Thread-safe. */
int model_run_discard_outputs(const struct model_run *run);
void model_run_close(struct model_run *run);

#endif
