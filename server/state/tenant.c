#include "server/state/tenant.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "engine/host_memory_pool.h"
#include "server/state/client.h"
#include "server/state/name_registry.h"

static constexpr int DEFAULT_JOB_LIMIT = 4096;
static constexpr int DEFAULT_CONNECTION_LIMIT = 4096;
static constexpr int DEFAULT_ARENA_LIMIT = 8192;
static constexpr int RESERVED_BUDGET_DIVISOR = 8;
static constexpr int SECTION_SIZE = TENANT_NAME_SIZE + 16;

/* A connection can hold two descriptors, and one tenant may use at most half of RLIMIT_NOFILE. */
static int64_t get_default_connection_limit(void)
{
    struct rlimit descriptors = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    return min64((int64_t)(descriptors.rlim_cur / 4), DEFAULT_CONNECTION_LIMIT);
}

static struct tenant_limits merge_limits(struct tenant_limits limits, struct tenant_limits fallback)
{
    return (struct tenant_limits){
        .memory = limits.memory ? limits.memory : fallback.memory,
        .jobs = limits.jobs ? limits.jobs : fallback.jobs,
        .connections = limits.connections ? limits.connections : fallback.connections,
        .arenas = limits.arenas ? limits.arenas : fallback.arenas,
        .weight = limits.weight ? limits.weight : fallback.weight,
    };
}

static struct tenant_limits get_default_limits(const struct server *server)
{
    struct tenant_limits built_in = {.memory = server->host_memory_bytes / 2,
                                     .jobs = DEFAULT_JOB_LIMIT,
                                     .connections = get_default_connection_limit(),
                                     .arenas = DEFAULT_ARENA_LIMIT,
                                     .weight = 1};
    return merge_limits(server->config->defaults, built_in);
}

static void set_limits(struct tenant *tenant, struct tenant_limits configured,
                       struct tenant_limits defaults)
{
    struct tenant_limits limits = tenant->limits = merge_limits(configured, defaults);
    tenant->has_default_quota = !configured.memory && !tenant->server->config->defaults.memory;
    tenant->account.limit_bytes = limits.memory;
    for (int i = 0; i < MAX_DEVICES; i++)
        tenant->queues[i].entity.weight = (double)limits.weight;
}

static void tenant_queue_init(struct tenant_queue *queue)
{
    *queue = (struct tenant_queue){.entity.virtual_time_ns = -INFINITY};
    list_init(&queue->entity.link);
    list_init(&queue->flows.active);
    list_init(&queue->waiting_for_memory);
}

static struct tenant *tenant_create(struct server *server, const char *name)
{
    struct tenant *tenant = calloc(1, sizeof *tenant);
    if (!tenant)
        return nullptr;
    tenant->server = server;
    tenant->user = NO_USER;
    snprintf(tenant->name, sizeof tenant->name, "%s", name);
    list_init(&tenant->throttled_connections);
    list_init(&tenant->clients);
    list_init(&tenant->unfinished_jobs);
    list_init(&tenant->batch_queues);
    list_init(&tenant->models);
    list_init(&tenant->tuning_requests);
    list_init(&tenant->version_requests);
    tenant->clients_by_key.compare = client_compare_keys;
    tenant->names.compare = names_compare;
    tenant->transient_names.compare = tree_map_compare_ids;
    for (int i = 0; i < MAX_DEVICES; i++)
        tenant_queue_init(&tenant->queues[i]);
    list_append(&server->tenants, &tenant->link);
    return tenant;
}

struct tenant *tenant_find_by_name(struct server *server, const char *name)
{
    LIST_EACH (link, &server->tenants) {
        struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        if (strcmp(tenant->name, name) == 0)
            return tenant;
    }
    return nullptr;
}

bool tenants_reserve(struct server *server, const struct config *config)
{
    for (int i = 0; i < config->tenant_count; i++) {
        const char *name = config->tenants[i].name;
        if (!tenant_find_by_name(server, name) && !tenant_create(server, name))
            return false;
    }
    return true;
}

void tenants_configure(struct server *server)
{
    static const struct tenant_config unconfigured = {.user = NO_USER};
    const struct config *config = server->config;
    struct tenant_limits defaults = get_default_limits(server);
    LIST_EACH (link, &server->tenants) {
        struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        const struct tenant_config *section = &unconfigured;
        for (int i = 0; i < config->tenant_count; i++)
            if (strcmp(config->tenants[i].name, tenant->name) == 0)
                section = &config->tenants[i];

        tenant->is_configured = section != &unconfigured;
        tenant->user = section->user;
        tenant->token_generation += strcmp(tenant->token, section->token) != 0;
        memcpy(tenant->token, section->token, TOKEN_SIZE);
        set_limits(tenant, section->limits, defaults);
    }
}

void tenants_free(struct server *server)
{
    for (struct link *link; (link = list_pop_front(&server->tenants));) {
        struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        names_free(tenant);
        free(tenant);
    }
}

struct tenant *tenant_find_or_create_for_user(struct server *server, uid_t user)
{
    LIST_EACH (link, &server->tenants) {
        struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        if (tenant->user == user)
            return tenant;
    }
    /* Uses the numeric ID, because a name lookup could block the loop. No configured name has a
     * colon. */
    char name[TENANT_NAME_SIZE];
    snprintf(name, sizeof name, "uid:%u", user);
    struct tenant *tenant = tenant_find_by_name(server, name);
    if (!tenant && (tenant = tenant_create(server, name)))
        set_limits(tenant, (struct tenant_limits){}, get_default_limits(server));
    return tenant;
}

struct tenant *tenant_resolve_name(struct server *server, const char *name)
{
    uid_t user;
    if (config_parse_user_tenant(name, &user))
        return tenant_find_or_create_for_user(server, user);
    struct tenant *tenant = tenant_find_by_name(server, name);
    return tenant && tenant->is_configured ? tenant : nullptr;
}

bool token_matches(const char secret[TOKEN_SIZE], const char *token)
{
    char padded[TOKEN_SIZE] = {};
    size_t length = strnlen(token, TOKEN_SIZE);
    if (length == 0 || length == TOKEN_SIZE)
        return false;
    memcpy(padded, token, length);

    /* Volatile keeps the compiler from leaving the loop at the first difference. */
    const volatile char *volatile_secret = secret;
    int difference = 0;
    for (int i = 0; i < TOKEN_SIZE; i++)
        difference |= volatile_secret[i] ^ padded[i];
    return difference == 0;
}

struct tenant *tenant_find_by_token(struct server *server, const char *token)
{
    struct tenant *match = nullptr;
    LIST_EACH (link, &server->tenants) {
        struct tenant *tenant = CONTAINER_OF(link, struct tenant, link);
        match = token_matches(tenant->token, token) ? tenant : match;
    }
    return match;
}

static const char *get_section_name(const struct tenant *tenant, char *section)
{
    snprintf(section, SECTION_SIZE, "tenant %s", tenant->name);
    return tenant->is_configured ? section : "defaults";
}

enum convd_error tenant_set_limit_error(const struct tenant *tenant, enum convd_error code,
                                        const char *setting, int64_t limit, struct error *error)
{
    char section[SECTION_SIZE];
    return SET_ERROR(error, code,
                     "tenant %s has reached its limit of %" PRId64
                     " %s; `%s` under [%s] in the daemon's configuration raises it",
                     tenant->name, limit, setting, setting, get_section_name(tenant, section));
}

enum convd_error tenant_set_memory_error(const struct tenant *tenant, const char *purpose,
                                         uint64_t bytes, struct error *error)
{
    struct host_budget host = host_budget_get();
    bool fits_quota =
        bytes <= (uint64_t)max64(tenant->limits.memory - tenant->account.used_bytes, 0);
    if (fits_quota && host.used_bytes + (int64_t)bytes > host.limit_bytes)
        return SET_ERROR(error, CONVD_OUT_OF_MEMORY,
                         "%s needs %" PRIu64 " bytes, but the tenants together hold %" PRId64
                         " of the daemon's budget of %" PRId64 " bytes of host memory",
                         purpose, bytes, host.used_bytes, host.limit_bytes);
    char section[SECTION_SIZE];
    return SET_ERROR(error, CONVD_QUOTA_EXCEEDED,
                     "%s needs %" PRIu64 " bytes, but tenant %s holds %" PRId64
                     " of its limit of %" PRId64
                     "; `memory` under [%s] in the daemon's configuration raises it",
                     purpose, bytes, tenant->name, (int64_t)tenant->account.used_bytes,
                     tenant->limits.memory, get_section_name(tenant, section));
}

/* Returns the unused part of the budget of `gpu`, or of the host if that is NULL. */
static int64_t get_free_bytes(struct device *gpu)
{
    if (gpu)
        return gpu->memory_bytes - gpu->ops->get_usage(gpu).used_bytes;
    struct host_budget host = host_budget_get();
    return host.limit_bytes - host.used_bytes;
}

enum convd_error tenant_check_reserve(struct tenant *tenant, struct device *device,
                                      const char *purpose, int64_t bytes, struct error *error)
{
    if (!tenant->has_default_quota)
        return CONVD_OK;
    if (!quota_ensure_capacity(&tenant->account, bytes))
        return tenant_set_memory_error(tenant, purpose, bytes, error);
    struct device *gpu = device && !device->host_memory ? device : nullptr;
    int64_t budget_bytes = gpu ? gpu->memory_bytes : host_budget_get().limit_bytes;
    int64_t reserved_bytes =
        min64(tenant->account.used_bytes + bytes, budget_bytes / RESERVED_BUDGET_DIVISOR);
    int64_t missing_bytes;
    while ((missing_bytes = bytes + reserved_bytes - get_free_bytes(gpu)) > 0 &&
           (gpu ? cache_evict_for_device(gpu, missing_bytes) : cache_evict_for_host(missing_bytes)))
        continue;
    if (missing_bytes <= 0)
        return CONVD_OK;
    char section[SECTION_SIZE];
    return SET_ERROR(error, CONVD_QUOTA_EXCEEDED,
                     "%s needs %" PRId64 " bytes, but %s has %" PRId64
                     " free, and tenant %s must leave "
                     "%" PRId64 " for others; `memory` under [%s] in the daemon's configuration "
                     "replaces this rule with a fixed quota",
                     purpose, bytes, gpu ? gpu->name : "the host", get_free_bytes(gpu),
                     tenant->name, reserved_bytes, get_section_name(tenant, section));
}

void *tenant_allocate(struct tenant *tenant, const char *purpose, size_t size,
                      int64_t charged_bytes, struct error *error)
{
    if (!quota_charge(&tenant->account, charged_bytes)) {
        tenant_set_memory_error(tenant, purpose, charged_bytes, error);
        return nullptr;
    }
    void *memory = malloc(size);
    if (!memory) {
        quota_refund(&tenant->account, charged_bytes);
        (void)SET_NO_MEMORY_ERROR(error);
    }
    return memory;
}

void tenant_deallocate(struct tenant *tenant, void *memory, int64_t charged_bytes)
{
    free(memory);
    quota_refund(&tenant->account, charged_bytes);
}

enum convd_error tenant_create_tensor(struct tenant *tenant, struct device *device,
                                      const struct tensor_desc *array, struct tensor **tensor,
                                      struct error *error)
{
    int64_t bytes = tensor_desc_get_span(array).end;
    if (tenant_check_reserve(tenant, device, "the tensor", bytes, error))
        return error->code;
    if (!tensor_create(device, array, &tenant->account, tensor, error))
        return CONVD_OK;
    return error->code == CONVD_QUOTA_EXCEEDED
               ? tenant_set_memory_error(tenant, "the tensor", bytes, error)
               : error->code;
}
