/* Implements the administrative commands: status, tensors, list, jobs, delete and token. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "client/convctl/error.h"
#include "client/convctl/output/format.h"
#include "client/convctl/output/table.h"
#include "client/convctl/status_json.h"

constexpr int TOKEN_BYTES = 16;

static void print_status(const cJSON *status)
{
    for (const cJSON *member = status->child; member; member = member->next) {
        print_escaped(stdout, member->string);
        fputs(is_table(member) ? ":" : ": ", stdout);
        if (!is_table(member))
            print_cell(stdout, status, member->string, 0);
        putchar('\n');
        print_table(stdout, member, "  ");
    }
}

/* Retains only the models in `names`, or only the other entries. Tensors and models share one list.
 */
static void filter_names(cJSON *names, bool retain_models)
{
    for (cJSON *entry = names->child, *next; entry; entry = next) {
        const char *kind = json_get_string(entry, "kind");
        next = entry->next;
        if ((strcmp(kind, "graph") == 0) != retain_models)
            cJSON_Delete(cJSON_DetachItemViaPointer(names, entry));
    }
}

/* Appends the versions that no name has any longer, or never had, but that clients hold. */
static bool add_unnamed_versions(struct invocation *invocation, cJSON *models)
{
    static const char *const keys[] = {"name",    "tenant",  "nodes",  "bytes",
                                       "version", "holders", "memory", "gpu_memory"};
    for (cJSON *entry = models->child; entry; entry = entry->next)
        cJSON_AddTrueToObject(entry, "current");
    cJSON *status = fetch_status(invocation);
    const cJSON *model;
    cJSON_ArrayForEach(model, json_get_member(status, "models"))
    {
        if (cJSON_IsTrue(json_get_member(model, "current")))
            continue;
        cJSON *entry = cJSON_CreateObject();
        cJSON_AddItemToArray(models, entry);
        for (int i = 0; i < COUNT_OF(keys); i++)
            json_copy_member(entry, keys[i], model, keys[i]);
        cJSON_AddFalseToObject(entry, "shared");
        cJSON_AddStringToObject(entry, "kind", "graph");
        cJSON_AddFalseToObject(entry, "current");
    }
    cJSON_Delete(status);
    return status != nullptr;
}

static void print_models(const cJSON *models)
{
    static const char *const keys[] = {"name",   "tenant",  "version", "current",
                                       "shared", "holders", "memory",  "gpu_memory"};
    cJSON *rows = cJSON_CreateArray();
    for (const cJSON *model = models->child; model; model = model->next) {
        cJSON *row = cJSON_CreateObject();
        cJSON_AddItemToArray(rows, row);
        for (int i = 0; i < COUNT_OF(keys); i++)
            json_copy_member(row, keys[i], model, keys[i]);
        cJSON_AddStringToObject(row, "weights", format_size(json_get_number(model, "bytes")).text);
    }
    print_table(stdout, rows, "");
    cJSON_Delete(rows);
}

static bool print_list(struct invocation *invocation, int (*fetch_list)(convd_client *, char **))
{
    char *json;
    if (!connect_with_timeout(invocation) || !check_status(fetch_list(invocation->client, &json)))
        return false;
    cJSON *entries = cJSON_Parse(json);
    free(json);
    if (!entries)
        return set_error("invalid list from the daemon: failed to parse its JSON");
    bool lists_models = invocation->command->run == command_list;
    filter_names(entries, lists_models);
    bool ok = !lists_models || add_unnamed_versions(invocation, entries);
    if (ok && invocation->settings.json)
        ok = print_json(entries);
    else if (ok && lists_models)
        print_models(entries);
    else if (ok)
        print_table(stdout, entries, "");
    cJSON_Delete(entries);
    return ok;
}

bool command_status(struct invocation *invocation)
{
    cJSON *status = fetch_status(invocation);
    if (!status)
        return false;
    if (!invocation->settings.json)
        print_status(status);
    const char *problem = json_get_string(status, "problem");
    bool ok = (!invocation->settings.json || print_json(status)) &&
              (!*problem || set_error("%s", problem));
    cJSON_Delete(status);
    return ok;
}

bool command_tensors(struct invocation *invocation)
{
    return print_list(invocation, convd_list_names);
}

bool command_list(struct invocation *invocation)
{
    return print_list(invocation, convd_list_names);
}

bool command_jobs(struct invocation *invocation)
{
    return print_list(invocation, convd_list_jobs);
}

bool command_delete(struct invocation *invocation)
{
    if (!invocation_connect(invocation))
        return false;
    for (int i = 0; i < invocation->positional_count; i++) {
        char *name = invocation->positional_arguments[i];
        const char *tenant = strchr(name, '@') ? strsep(&name, "@") : nullptr;
        if (!check_status(convd_delete(invocation->client, tenant, name)))
            return false;
    }
    return true;
}

bool command_token(struct invocation *)
{
    unsigned char token[TOKEN_BYTES];
    if (getentropy(token, sizeof token) != 0)
        return set_error("failed to generate a token: %s", strerror(errno));
    for (int i = 0; i < TOKEN_BYTES; i++)
        printf("%02x", token[i]);
    putchar('\n');
    return true;
}
