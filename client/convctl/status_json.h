/* Fetches the daemon's status as JSON, which docs/protocol.md describes, and reads its members. */
#ifndef CLIENT_CONVCTL_STATUS_JSON_H
#define CLIENT_CONVCTL_STATUS_JSON_H

#include <cjson/cJSON.h>

#include "client/convctl/commands.h"

/* Calls invocation_connect, with a default timeout if --timeout is not set. */
bool connect_with_timeout(struct invocation *invocation);
/* Returns the status, which the caller frees with cJSON_Delete, or NULL after set_error(). */
cJSON *fetch_status(struct invocation *invocation);

/* Member getters. They return NULL, 0 or "" if `object` is NULL or has no member `key`. */
cJSON *json_get_member(const cJSON *object, const char *key);
double json_get_number(const cJSON *object, const char *key);
const char *json_get_string(const cJSON *object, const char *key);

/* Copies the scalar member `key` of `source`, if it has one, to `destination`. */
void json_copy_member(cJSON *destination, const char *destination_key, const cJSON *source,
                      const char *key);

#endif
