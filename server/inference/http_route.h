/* Maps the paths of the Open Inference Protocol to its calls. */
#ifndef SERVER_INFERENCE_HTTP_ROUTE_H
#define SERVER_INFERENCE_HTTP_ROUTE_H

#include "common/error.h"
#include "proto/convd.pb-c.h"

enum route_kind {
    ROUTE_LIVE,
    ROUTE_READY,
    /* These need a tenant. */
    ROUTE_SERVER_METADATA,
    ROUTE_REPOSITORY_INDEX,
    /* These name a model too. */
    ROUTE_MODEL_READY,
    ROUTE_MODEL_CONFIG,
    ROUTE_INFER,
    ROUTE_MODEL_METADATA,
    ROUTE_KIND_COUNT
};

struct http_route {
    enum route_kind kind;
    bool is_post; /* otherwise its methods are GET and HEAD */
    char model_name[CONVD__CONSTANT__MAX_NAME_BYTES + 1];
    char version[64]; /* empty if the path has none */
};

/* Parses `path`, whose escapes are decoded. Fails with CONVD_NOT_FOUND. */
enum convd_error http_route_parse(struct http_route *route, const char *path, struct error *error);

#endif
