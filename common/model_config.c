#include "common/model_config.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "common/setting_values.h"

/* inih silently truncates longer section names. */
constexpr size_t MAX_SECTION_LENGTH = 48;

bool is_valid_precision(const char *precision)
{
    return !strcmp(precision, "tf32") || !strcmp(precision, "f16") || !strcmp(precision, "bf16");
}

static enum convd_error add_warm_up_run(struct model_config *model, const char *value,
                                        struct error *error)
{
    if (value[strspn(value, "0123456789,x ")])
        return SET_INVALID_ERROR(error,
                                 "warm_up must be a shape for each input, such as 1,3,224,224 or "
                                 "1,128 1,128, not \"%.60s\"",
                                 value);
    if (model->warm_up_count == MAX_WARM_UP_RUNS)
        return SET_INVALID_ERROR(error, "warm_up is given more than %d times", MAX_WARM_UP_RUNS);
    snprintf(model->warm_up[model->warm_up_count++], INI_TEXT_SIZE, "%s", value);
    return CONVD_OK;
}

enum convd_error model_config_set(struct model_config *model, const char *section, const char *key,
                                  const char *value, struct error *error)
{
    size_t prefix_length = strlen(MODEL_SECTION_PREFIX);
    if (strncmp(section, MODEL_SECTION_PREFIX, prefix_length) != 0)
        return SET_INVALID_ERROR(error, "key %s must be in a [model NAME] section", key);
    /* Spaces around the name are not part of it. */
    const char *name = section + prefix_length + strspn(section + prefix_length, " \t");
    int name_length = (int)strlen(name);
    while (name_length > 0 && isblank((unsigned char)name[name_length - 1]))
        name_length--;
    if (strlen(section) > MAX_SECTION_LENGTH || name_length == 0)
        return SET_INVALID_ERROR(error, "a model's name must have at least 1 and at most %zu bytes",
                                 MAX_SECTION_LENGTH - prefix_length);
    snprintf(model->name, sizeof model->name, "%.*s", name_length, name);

    char *text = !strcmp(key, "file")        ? model->file
                 : !strcmp(key, "tenant")    ? model->tenant
                 : !strcmp(key, "precision") ? model->precision
                                             : nullptr;
    bool is_shared_key = !strcmp(key, "shared");
    /* A long key may be a misplaced token, which must not reach the log. */
    if (!text && !is_shared_key && strcmp(key, "warm_up") != 0)
        return SET_INVALID_ERROR(
            error, "unknown key %s: expected file, tenant, shared, precision or warm_up",
            strlen(key) < 16 ? key : "...");
    if (!*value)
        return SET_INVALID_ERROR(error, "%s has no value", key);
    /* A missing section header would otherwise serve the next model under this one's name. */
    if (text ? *text : is_shared_key && model->is_shared_set)
        return SET_INVALID_ERROR(error, "%s is set twice", key);
    model->is_shared_set |= is_shared_key;
    if (is_shared_key)
        return parse_boolean(value, &model->shared)
                   ? CONVD_OK
                   : SET_INVALID_ERROR(error, "shared must be " BOOLEAN_SPELLINGS ", not \"%.60s\"",
                                       value);
    if (!text)
        return add_warm_up_run(model, value, error);
    if (text == model->precision && !is_valid_precision(value))
        return SET_INVALID_ERROR(error, "precision must be " PRECISION_NAMES ", not \"%.60s\"",
                                 value);
    snprintf(text, INI_TEXT_SIZE, "%s", value);
    return CONVD_OK;
}

const struct model_config *model_config_find_duplicate(const struct model_config *models,
                                                       const struct model_config *model)
{
    for (const struct model_config *other = models; other < model; other++)
        if (!strcmp(other->name, model->name) && !strcmp(other->tenant, model->tenant))
            return other;
    return nullptr;
}
