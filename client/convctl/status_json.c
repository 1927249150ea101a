#include "client/convctl/status_json.h"

#include <stdlib.h>

#include "client/convctl/error.h"

constexpr double DEFAULT_TIMEOUT_SECONDS = 10;

bool connect_with_timeout(struct invocation *invocation)
{
    if (invocation->settings.timeout == 0)
        invocation->settings.timeout = DEFAULT_TIMEOUT_SECONDS;
    return invocation_connect(invocation);
}

cJSON *fetch_status(struct invocation *invocation)
{
    char *json;
    if (!connect_with_timeout(invocation) || !check_status(convd_status(invocation->client, &json)))
        return nullptr;
    cJSON *status = cJSON_Parse(json);
    free(json);
    if (json_get_member(status, "jobs") && json_get_member(status, "names"))
        return status;
    cJSON_Delete(status);
    set_error("invalid status from the daemon: \"jobs\" or \"names\" is missing");
    return nullptr;
}

cJSON *json_get_member(const cJSON *object, const char *key)
{
    return cJSON_GetObjectItemCaseSensitive(object, key);
}

double json_get_number(const cJSON *object, const char *key)
{
    const cJSON *member = json_get_member(object, key);
    return cJSON_IsNumber(member) ? member->valuedouble : 0;
}

const char *json_get_string(const cJSON *object, const char *key)
{
    const char *text = cJSON_GetStringValue(json_get_member(object, key));
    return text ? text : "";
}

void json_copy_member(cJSON *destination, const char *destination_key, const cJSON *source,
                      const char *key)
{
    cJSON *copy = cJSON_Duplicate(json_get_member(source, key), false);
    if (!cJSON_AddItemToObject(destination, destination_key, copy))
        cJSON_Delete(copy);
}
