/* Implements `convctl load --list`: loads the models of an INI file, each for its tenant. */
#include <errno.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "client/convctl/commands/models.h"
#include "client/convctl/error.h"
#include "client/convctl/output/format.h"

struct model_list {
    struct model_config models[MAX_CONFIGURED_MODELS];
    int model_count;
};

static bool add_model(void *context)
{
    struct model_list *list = context;
    return list->model_count++ < MAX_CONFIGURED_MODELS ||
           set_error("the list exceeds the limit of %d models", MAX_CONFIGURED_MODELS);
}

static bool apply_setting(void *context, const char *section, const char *key, const char *value)
{
    struct model_list *list = context;
    struct model_config *model = &list->models[list->model_count ? list->model_count - 1 : 0];
    struct error error;
    return !model_config_set(model, section, key, value, &error) || set_error("%s", error.message);
}

static bool read_model_list(const char *path, struct model_list *list)
{
    struct ini_file file = {.on_section = add_model, .on_setting = apply_setting, .context = list};
    if (!ini_file_read(&file, path)) {
        if (*file.error)
            set_error("%s", file.error);
        return file.line_number ? prefix_error("%s:%d", path, file.line_number)
                                : prefix_error("%s", path);
    }
    for (int i = 0; i < list->model_count; i++) {
        if (!*list->models[i].file)
            return set_error("%s: model %d has no file", path, i + 1);
        if (model_config_find_duplicate(list->models, &list->models[i]))
            return set_error("%s: model %s is defined twice", path, list->models[i].name);
    }
    return true;
}

static bool load_entry(const struct invocation *invocation, const char *directory,
                       const struct model_config *entry)
{
    struct invocation owner = {.command = invocation->command, .settings = invocation->settings};
    struct settings *settings = &owner.settings;
    settings->shared = entry->shared;
    settings->tenant = *entry->tenant ? entry->tenant : settings->tenant;
    settings->precision = *entry->precision ? entry->precision : nullptr;
    for (int i = 0; i < entry->warm_up_count; i++)
        settings->warm_up.text[settings->warm_up.count++] = entry->warm_up[i];
    char *path;
    if (asprintf(&path, "%s/%s", directory, entry->file) < 0)
        return set_error("%s", strerror(errno));
    bool loaded = model_load(&owner, entry->file[0] == '/' ? entry->file : path, entry->name);
    convd_close(owner.client);
    free(path);
    return loaded || prefix_error("model %s", entry->name);
}

bool load_model_list(struct invocation *invocation)
{
    const char *path = invocation->settings.list_path, *directory = dirname(strdupa(path));
    struct model_list *list = calloc(1, sizeof *list);
    if (!list)
        return set_error("%s", strerror(errno));
    bool ok = read_model_list(path, list);
    int failure_count = 0;
    /* Continues after a failure, so that one tenant's invalid file does not affect the others. */
    for (int i = 0; ok && i < list->model_count; i++) {
        if (!load_entry(invocation, directory, &list->models[i])) {
            print_error();
            failure_count++;
        }
    }
    ok = ok && (!failure_count ||
                set_error("%d of %d models were not loaded", failure_count, list->model_count));
    free(list);
    return ok;
}
