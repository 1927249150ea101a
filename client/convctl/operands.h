/* Opens and reads the operands on a command line: .npy files and named tensors. */
#ifndef CLIENT_CONVCTL_OPERANDS_H
#define CLIENT_CONVCTL_OPERANDS_H

#include "client/convctl/commands.h"
#include "client/convctl/npy/npy.h"
#include "client/include/convd_graph.h"

struct operands {
    struct convd_job job;
    int count;
    struct convd_input *inputs; /* an operator's job has copies of these arrays */
    struct npy_reader *readers;
};

/* Returns the NAME in "@NAME" or "TENANT@NAME", or NULL if `argument` is a path. */
const char *find_tensor_name(const char *argument);

/* Initializes `operands->job` with `op`, the options in the settings, and the types and shapes of
 * the `count` operands in `arguments`. Call operands_close whether or not this succeeds. */
bool operands_open(struct invocation *invocation, enum convd_op op, char **arguments, int count,
                   struct operands *operands);
/* Allocates `count` absent operands. */
bool operands_allocate(struct operands *operands, int count);
/* Opens a model's inputs; each of the `count` `arguments` is SOURCE or NAME=SOURCE. */
bool operands_open_model_inputs(struct invocation *invocation, char **arguments, int count,
                                struct operands *operands);
/* Reads the files' data into memory that the daemon can use without a copy. */
bool operands_read(convd_client *client, struct operands *operands);
void operands_close(struct operands *operands);

#endif
