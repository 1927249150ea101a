#include "server/inference/http_route.h"

#include <string.h>

#define MODEL_PREFIX "/v2/models/"
#define VERSION_PREFIX "/versions/"

/* The whole path, or for a model its suffix. */
static const char *const paths[ROUTE_KIND_COUNT] = {
    [ROUTE_LIVE] = "/v2/health/live", [ROUTE_READY] = "/v2/health/ready",
    [ROUTE_SERVER_METADATA] = "/v2",  [ROUTE_REPOSITORY_INDEX] = "/v2/repository/index",
    [ROUTE_MODEL_READY] = "/ready",   [ROUTE_MODEL_CONFIG] = "/config",
    [ROUTE_INFER] = "/infer",         [ROUTE_MODEL_METADATA] = "",
};

/* Copies `length` bytes to the zeroed `out`. Returns false if there are none, or too many. */
static bool copy_segment(char *out, size_t capacity, const char *text, size_t length)
{
    if (length == 0 || length >= capacity)
        return false;
    memcpy(out, text, length);
    return true;
}

/* Parses from the end, because a model's name may contain slashes. */
static bool parse_model_path(struct http_route *route, const char *path)
{
    const char *last_slash = strrchr(path, '/');
    route->kind = ROUTE_MODEL_READY;
    while (route->kind < ROUTE_MODEL_METADATA &&
           !(last_slash && strcmp(last_slash, paths[route->kind]) == 0))
        route->kind++;
    size_t length = strlen(path) - strlen(paths[route->kind]);
    const char *name_end = memmem(path, length, VERSION_PREFIX, strlen(VERSION_PREFIX));
    if (name_end) {
        const char *version = name_end + strlen(VERSION_PREFIX);
        if (!copy_segment(route->version, sizeof route->version, version,
                          (size_t)(path + length - version)))
            return false;
        length = (size_t)(name_end - path);
    }
    return copy_segment(route->model_name, sizeof route->model_name, path, length);
}

enum convd_error http_route_parse(struct http_route *route, const char *path, struct error *error)
{
    *route = (struct http_route){};
    while (route->kind < ROUTE_MODEL_READY && strcmp(path, paths[route->kind]) != 0)
        route->kind++;
    if (route->kind == ROUTE_MODEL_READY &&
        (strncmp(path, MODEL_PREFIX, strlen(MODEL_PREFIX)) != 0 ||
         !parse_model_path(route, path + strlen(MODEL_PREFIX))))
        return SET_ERROR(error, CONVD_NOT_FOUND,
                         "unknown path %.100s: expected /v2, /v2/health/live, /v2/health/ready, "
                         "/v2/repository/index, or /v2/models/NAME[/versions/VERSION] and "
                         "optionally /ready, /config or /infer",
                         path);
    route->is_post = route->kind == ROUTE_INFER || route->kind == ROUTE_REPOSITORY_INDEX;
    return CONVD_OK;
}
