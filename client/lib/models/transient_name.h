/* Names that last only while a client holds their model. Python's sessions find each other's models
 * by them. Nothing loads such a name after a restart of the daemon, so these models do not wait for
 * it: like unnamed ones, they fail with CONVD_CLIENT_LOST. */
#ifndef CLIENT_LIB_MODELS_TRANSIENT_NAME_H
#define CLIENT_LIB_MODELS_TRANSIENT_NAME_H

#include "client/include/convd_graph.h"

/* Opens this tenant's model `name`. Free `*model` with convd_model_free. */
int model_open_transient(convd_client *client, const char *name, convd_model **model);

/* Publishes the unnamed `model` as `name`. If that has the same version already, `model` then
 * refers to the existing copy. */
int model_publish_transient(convd_model *model, const char *name);

#endif
