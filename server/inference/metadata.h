/* The JSON documents that describe the server and its models. Each function returns a new
 * document, or NULL if memory runs out. */
#ifndef SERVER_INFERENCE_METADATA_H
#define SERVER_INFERENCE_METADATA_H

#include <cJSON.h>

#include "server/state/name_registry.h"

cJSON *metadata_describe_server(void);
cJSON *metadata_describe_model(const char *name, const struct graph *graph);
/* The model's configuration, in Triton's schema. */
cJSON *metadata_describe_config(const char *name, const struct graph *graph);
/* The repository index: the named models of `tenant`. */
cJSON *metadata_list_models(const struct tenant *tenant);

#endif
