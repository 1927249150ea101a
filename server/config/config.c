#include "server/config/config.h"

#include <inttypes.h>
#include <pwd.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "common/ini_reader.h"
#include "common/setting_values.h"
#include "common/utf8.h"
#include "server/config/listen_address.h"

static constexpr int MIN_TOKEN_LENGTH = 16;
static constexpr int MAX_TENANTS = 4096;
static constexpr int64_t MAX_SIZE = INT64_C(1) << 50;
static constexpr int64_t MEBIBYTE = INT64_C(1) << 20;
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define EXPOSED_TOKEN "the file contains a token, but every user can %s it; chmod o-rw it"

struct setting {
    const char *name;
    enum convd_error (*parse)(const struct setting *setting, const char *value, void *field,
                              struct error *error);
    size_t offset;
    int64_t min, max;
    bool is_repeatable;
};

struct config_reader {
    struct config *config;
    struct ini_file file;
    int section_line;
    uint32_t seen_mask; /* bit i is set if the current section has set setting i */
    int error_line;
    struct error error;
};

static enum convd_error parse_count(const struct setting *setting, const char *value, void *field,
                                    struct error *error)
{
    char *end;
    int64_t count = strtoll(value, &end, 10);
    if (*end || count < setting->min || count > setting->max)
        return SET_INVALID_ERROR(error, "%s must be an integer from %" PRId64 " to %" PRId64,
                                 setting->name, setting->min, setting->max);
    *(int64_t *)field = count;
    return CONVD_OK;
}

static enum convd_error parse_size(const struct setting *setting, const char *value, void *field,
                                   struct error *error)
{
    int64_t size;
    if (!parse_byte_size(value, &size) || size < setting->min || size > MAX_SIZE)
        return SET_INVALID_ERROR(error,
                                 "%s must be a size such as 512M or 4G, of at least %" PRId64 "M",
                                 setting->name, setting->min / MEBIBYTE);
    *(int64_t *)field = size;
    return CONVD_OK;
}

static enum convd_error parse_mode(const struct setting *setting, const char *value, void *field,
                                   struct error *error)
{
    char *end;
    int64_t mode = strtoll(value, &end, 8);
    if (*end || mode <= 0 || mode > 0777)
        return SET_INVALID_ERROR(error, "%s must be in octal, such as 0660", setting->name);
    *(int64_t *)field = mode;
    return CONVD_OK;
}

static enum convd_error parse_flag(const struct setting *setting, const char *value, void *field,
                                   struct error *error)
{
    bool enabled;
    if (!parse_boolean(value, &enabled))
        return SET_INVALID_ERROR(error, "%s must be " BOOLEAN_SPELLINGS, setting->name);
    *(int64_t *)field = enabled;
    return CONVD_OK;
}

static enum convd_error parse_text(const struct setting *setting, const char *value, void *field,
                                   struct error *error)
{
    if (snprintf(field, CONFIG_TEXT_SIZE, "%s", value) >= CONFIG_TEXT_SIZE)
        return SET_INVALID_ERROR(error, "%s is longer than %d bytes", setting->name,
                                 CONFIG_TEXT_SIZE - 1);
    return CONVD_OK;
}

static enum convd_error parse_list(const struct setting *setting, const char *value, void *field,
                                   struct error *error)
{
    struct string_list *list = field;
    /* "emulator" may repeat, and opens one more emulated device each time. */
    for (int i = 0; i < list->count; i++)
        if (strcmp(list->text[i], value) == 0 && strcmp(value, "emulator") != 0)
            return SET_INVALID_ERROR(error, "%s %s is given twice", setting->name, value);
    if (list->count == CONFIG_LIST_CAPACITY)
        return SET_INVALID_ERROR(error, "%s is given more than %d times", setting->name,
                                 list->count);
    return parse_text(setting, value, list->text[list->count++], error);
}

static enum convd_error parse_listen(const struct setting *setting, const char *value, void *field,
                                     struct error *error)
{
    struct listen_address address;
    enum convd_error code = listen_address_parse(&address, value, error);
    return code ? code : parse_list(setting, value, field, error);
}

static enum convd_error parse_metrics(const struct setting *setting, const char *value, void *field,
                                      struct error *error)
{
    struct listen_address address;
    if (strcmp(value, "off") != 0 && !listen_address_parse_network(&address, value))
        return SET_INVALID_ERROR(
            error, "%s must be off, or an IP address, localhost or * and a port, such as %s",
            setting->name, "127.0.0.1:9410");
    return parse_text(setting, value, field, error);
}

static enum convd_error parse_user(const struct setting *setting, const char *value, void *field,
                                   struct error *error)
{
    char *end;
    int64_t user = strtoll(value, &end, 10);
    const struct passwd *entry = *end ? getpwnam(value) : nullptr;
    if (entry)
        user = entry->pw_uid;
    else if (*end || user < 0 || user >= NO_USER)
        return SET_INVALID_ERROR(error, "this machine has no %s \"%s\"", setting->name, value);
    *(uid_t *)field = (uid_t)user;
    return CONVD_OK;
}

static enum convd_error parse_token(const struct setting *setting, const char *value, void *field,
                                    struct error *error)
{
    size_t length = strlen(value);
    if (length < MIN_TOKEN_LENGTH || length >= TOKEN_SIZE || !utf8_is_printable(value))
        return SET_INVALID_ERROR(
            error, "a %s must have %d to %d characters; `convctl token` generates one",
            setting->name, MIN_TOKEN_LENGTH, TOKEN_SIZE - 1);
    memcpy(field, value, length + 1);
    return CONVD_OK;
}

#define DAEMON(field) .offset = offsetof(struct config, field)
static const struct setting daemon_settings[] = {
    {"listen", parse_listen, DAEMON(listen), .is_repeatable = true},
    {"device", parse_list, DAEMON(devices), .is_repeatable = true},
    {"threads", parse_count, DAEMON(threads), 1, 1024},
    {"cache_dir", parse_text, DAEMON(cache_dir)},
    {"disable_solvers", parse_text, DAEMON(disable_solvers)},
    {"socket_mode", parse_mode, DAEMON(socket_mode)},
    {"trusted_network", parse_flag, DAEMON(trusted_network)},
    {"lease_seconds", parse_count, DAEMON(lease_seconds), 1, 86400},
    {"relay_memory", parse_size, DAEMON(relay_memory), 64 * MEBIBYTE},
    {"relay_connections", parse_count, DAEMON(relay_connections), 16, 1000000},
    {"stuck_seconds", parse_count, DAEMON(stuck_seconds), 1, 86400},
    {"gpu_idle_seconds", parse_count, DAEMON(gpu_idle_seconds), 1, 1000000000},
    {"metrics", parse_metrics, DAEMON(metrics)},
    {"metrics_token", parse_token, DAEMON(metrics_token)},
    {"http_tenant", parse_text, DAEMON(http_tenant)},
    {"http_max_body", parse_size, DAEMON(http_max_body), MEBIBYTE},
    {"http_connections", parse_count, DAEMON(http_connections), 1, 1000000},
    {"http_timeout_seconds", parse_count, DAEMON(http_timeout_seconds), 1, 86400},
    {.name = nullptr},
};

/* The [defaults] section accepts the settings from this index on. */
static constexpr int FIRST_LIMIT_INDEX = 2;
#define TENANT(field) .offset = offsetof(struct tenant_config, field)
static const struct setting tenant_settings[] = {
    {"user", parse_user, TENANT(user)},
    {"token", parse_token, TENANT(token)},
    {"memory", parse_size, TENANT(limits.memory), MEBIBYTE},
    {"jobs", parse_count, TENANT(limits.jobs), 1, 65536},
    {"connections", parse_count, TENANT(limits.connections), 1, 1000000},
    {"arenas", parse_count, TENANT(limits.arenas), 1, 1000000},
    {"weight", parse_count, TENANT(limits.weight), 1, 1000},
    {.name = nullptr},
};

static enum convd_error reject_unknown_setting(const struct setting *settings, const char *name,
                                               struct error *error)
{
    char valid_names[sizeof error->message] = "";
    for (size_t length = 0; settings->name; settings++)
        length += snprintf(valid_names + length, sizeof valid_names - length,
                           length ? ", %s" : "%s", settings->name);
    /* A misplaced token must not reach the log. */
    bool is_safe_to_log = strlen(name) < MIN_TOKEN_LENGTH || !name[strspn(name, LETTERS "_-")];
    return SET_INVALID_ERROR(error, "unknown setting \"%s\"; expected one of %s",
                             is_safe_to_log ? name : "...", valid_names);
}

static enum convd_error apply_setting(const struct setting *settings, void *base,
                                      uint32_t *seen_mask, const char *name, const char *value,
                                      struct error *error)
{
    for (int i = 0; settings[i].name; i++) {
        const struct setting *setting = &settings[i];
        if (strcmp(setting->name, name) != 0)
            continue;
        if (!*value)
            return SET_INVALID_ERROR(error, "%s has no value", name);
        if (*seen_mask >> i & 1 && !setting->is_repeatable)
            return SET_INVALID_ERROR(error, "%s is set twice", name);
        *seen_mask |= UINT32_C(1) << i;
        return setting->parse(setting, value, (char *)base + setting->offset, error);
    }
    return reject_unknown_setting(settings, name, error);
}

enum convd_error config_set(struct config *config, const char *name, const char *value,
                            struct error *error)
{
    uint32_t seen_mask = 0;
    return apply_setting(daemon_settings, config, &seen_mask, name, value, error);
}

static enum convd_error add_tenant(struct config_reader *reader, const char *name)
{
    struct config *config = reader->config;
    if (!*name || strlen(name) >= TENANT_NAME_SIZE || name[strspn(name, LETTERS "0123456789_.-")])
        return SET_INVALID_ERROR(
            &reader->error, "invalid tenant name: expected 1 to %d letters, digits, _, . and -",
            TENANT_NAME_SIZE - 1);
    for (int i = 0; i < config->tenant_count; i++)
        if (strcmp(config->tenants[i].name, name) == 0)
            return SET_INVALID_ERROR(&reader->error, "tenant %s is already defined on line %d",
                                     name, config->tenants[i].line_number);
    if (config->tenant_count == MAX_TENANTS)
        return SET_INVALID_ERROR(&reader->error, "there are more than %d tenants", MAX_TENANTS);

    struct tenant_config *tenants =
        reallocarray(config->tenants, config->tenant_count + 1, sizeof *tenants);
    if (!tenants)
        return SET_NO_MEMORY_ERROR(&reader->error);
    config->tenants = tenants;
    struct tenant_config *tenant = &tenants[config->tenant_count++];
    *tenant = (struct tenant_config){.user = NO_USER, .line_number = reader->section_line};
    memcpy(tenant->name, name, strlen(name) + 1);
    return CONVD_OK;
}

static enum convd_error apply_to_tenant(struct config_reader *reader, const char *name,
                                        const char *value)
{
    const struct config *config = reader->config;
    struct tenant_config *tenant = &config->tenants[config->tenant_count - 1];
    if (apply_setting(tenant_settings, tenant, &reader->seen_mask, name, value, &reader->error))
        return reader->error.code;
    for (const struct tenant_config *other = config->tenants; other < tenant; other++)
        if ((tenant->user != NO_USER && tenant->user == other->user) ||
            (tenant->token[0] && strcmp(tenant->token, other->token) == 0))
            return SET_INVALID_ERROR(&reader->error, "tenant %s already has the same %s",
                                     other->name, name);
    return CONVD_OK;
}

static enum convd_error apply_to_model(struct config_reader *reader, const char *section,
                                       const char *name, const char *value)
{
    struct config *config = reader->config;
    if (!reader->seen_mask) {
        if (config->model_count == MAX_CONFIGURED_MODELS)
            return SET_INVALID_ERROR(&reader->error, "there are more than %d models",
                                     MAX_CONFIGURED_MODELS);
        struct model_config *models =
            reallocarray(config->models, config->model_count + 1, sizeof *models);
        if (!models)
            return SET_NO_MEMORY_ERROR(&reader->error);
        config->models = models;
        models[config->model_count++] = (struct model_config){.line_number = reader->section_line};
        reader->seen_mask = 1;
    }
    return model_config_set(&config->models[config->model_count - 1], section, name, value,
                            &reader->error);
}

static enum convd_error apply_in_section(struct config_reader *reader, const char *section,
                                         const char *name, const char *value)
{
    struct config *config = reader->config;
    if (!*section)
        return SET_INVALID_ERROR(&reader->error,
                                 "a setting needs a section above it, such as [daemon]");
    if (strcmp(section, "daemon") == 0)
        return apply_setting(daemon_settings, config, &reader->seen_mask, name, value,
                             &reader->error);
    if (strcmp(section, "defaults") == 0) {
        struct tenant_config defaults = {.limits = config->defaults};
        apply_setting(tenant_settings + FIRST_LIMIT_INDEX, &defaults, &reader->seen_mask, name,
                      value, &reader->error);
        config->defaults = defaults.limits;
        return reader->error.code;
    }

    if (strncmp(section, MODEL_SECTION_PREFIX, strlen(MODEL_SECTION_PREFIX)) == 0)
        return apply_to_model(reader, section, name, value);

    static const char prefix[] = "tenant ";
    if (strncmp(section, prefix, strlen(prefix)) != 0)
        error_set(
            &reader->error, CONVD_INVALID_ARGUMENT,
            "unknown section [%s]; expected [daemon], [defaults], [tenant NAME] or [model NAME]",
            section);
    else if (reader->seen_mask || add_tenant(reader, section + strlen(prefix)) == CONVD_OK)
        return apply_to_tenant(reader, name, value);
    reader->error_line = reader->section_line;
    return reader->error.code;
}

static bool on_setting(void *context, const char *section, const char *name, const char *value)
{
    struct config_reader *reader = context;
    reader->error_line = reader->file.line_number;
    return apply_in_section(reader, section, name, value) == CONVD_OK;
}

static bool on_section(void *context)
{
    struct config_reader *reader = context;
    reader->section_line = reader->file.line_number;
    reader->seen_mask = 0;
    return true;
}

bool config_parse_user_tenant(const char *name, uid_t *user)
{
    char digits[10];
    int end = 0;
    if (sscanf(name, "uid:%9[0-9]%n", digits, &end) != 1 || name[end])
        return false;
    *user = (uid_t)strtoul(digits, nullptr, 10);
    return true;
}

static bool has_tenant(const struct config *config, const char *name)
{
    for (int i = 0; i < config->tenant_count; i++)
        if (strcmp(config->tenants[i].name, name) == 0)
            return true;
    return config_parse_user_tenant(name, &(uid_t){});
}

static enum convd_error check_model(const struct config *config, const struct model_config *model,
                                    const char *path, struct error *error)
{
    if (!*model->file)
        return SET_INVALID_ERROR(error, "%s:%d: model %s has no file", path, model->line_number,
                                 model->name);
    if (*model->tenant && !has_tenant(config, model->tenant))
        return SET_INVALID_ERROR(error,
                                 "%s:%d: model %s has the tenant \"%.40s\"; expected the name of a "
                                 "[tenant NAME] section, or uid:N",
                                 path, model->line_number, model->name, model->tenant);
    const struct model_config *other = model_config_find_duplicate(config->models, model);
    if (other)
        return SET_INVALID_ERROR(error, "%s:%d: model %s is already defined on line %d", path,
                                 model->line_number, model->name, other->line_number);
    return CONVD_OK;
}

static enum convd_error check_sections(const struct config *config, const char *path, mode_t mode,
                                       struct error *error)
{
    const char *public_access = mode & S_IROTH ? "read" : mode & S_IWOTH ? "write" : nullptr;
    if (config->http_tenant[0] && !has_tenant(config, config->http_tenant))
        return SET_INVALID_ERROR(
            error, "%s: http_tenant must be the NAME of a [tenant NAME] section, or uid:N", path);
    if (config->metrics_token[0] && public_access)
        return SET_INVALID_ERROR(error, "%s: " EXPOSED_TOKEN, path, public_access);
    for (int i = 0; i < config->tenant_count; i++) {
        const struct tenant_config *tenant = &config->tenants[i];
        if (tenant->user == NO_USER && !tenant->token[0])
            return SET_INVALID_ERROR(error, "%s:%d: tenant %s needs a user, a token or both", path,
                                     tenant->line_number, tenant->name);
        if (tenant->token[0] && public_access)
            return SET_INVALID_ERROR(error, "%s:%d: " EXPOSED_TOKEN, path, tenant->line_number,
                                     public_access);
    }
    for (int i = 0; i < config->model_count; i++)
        if (check_model(config, &config->models[i], path, error))
            return error->code;
    return CONVD_OK;
}

enum convd_error config_read(struct config *config, const char *path, struct error *error)
{
    struct config_reader reader = {
        .config = config,
        .file = {.on_section = on_section, .on_setting = on_setting, .context = &reader}};
    const struct ini_file *file = &reader.file;
    if (ini_file_read(&reader.file, path))
        return check_sections(config, path, file->mode, error);
    if (!*file->error)
        return SET_INVALID_ERROR(error, "%s:%d: %s", path, reader.error_line, reader.error.message);
    return file->line_number
               ? SET_INVALID_ERROR(error, "%s:%d: %s", path, file->line_number, file->error)
               : SET_INVALID_ERROR(error, "%s: %s", path, file->error);
}

void config_free(struct config *config)
{
    free(config->tenants);
    config->tenants = nullptr;
    free(config->models);
    config->models = nullptr;
    config->tenant_count = config->model_count = 0;
}
