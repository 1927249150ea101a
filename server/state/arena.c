#include "server/state/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "common/shared_mapping.h"
#include "engine/host_memory_pool.h"

static int64_t get_charged_bytes(int64_t bytes)
{
    return round_up(bytes, getpagesize());
}

enum convd_error arena_check_memfd(int descriptor, int64_t bytes, struct error *error)
{
    if (descriptor < 0)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "no descriptor arrived for the shared arena: it needs a local connection, "
                         "and a daemon below its descriptor limit");
    int seals = fcntl(descriptor, F_GET_SEALS);
    struct statfs file_system;
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(descriptor, &file_system) != 0 ||
        file_system.f_type != TMPFS_MAGIC || fstat(descriptor, &file) != 0)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "a shared arena must be a memfd, without MFD_HUGETLB, that is sealed with "
                         "F_SEAL_SHRINK");
    if (file.st_size < bytes)
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT,
                         "the arena has %" PRId64 " bytes, but its memfd has only %" PRId64, bytes,
                         (int64_t)file.st_size);
    return CONVD_OK;
}

static void register_with_devices(const struct arena *arena)
{
    const struct server *server = arena->tenant->server;
    for (int i = 0; i < server->device_count; i++)
        if (server->devices[i]->ops->register_host)
            server->devices[i]->ops->register_host(server->devices[i], arena->data, arena->bytes);
}

static void unmap_arena(struct reclaim_request *request)
{
    struct arena *arena = CONTAINER_OF(request, struct arena, unmap_request);
    const struct server *server = arena->tenant->server;
    for (int i = 0; i < server->device_count; i++)
        if (server->devices[i]->ops->unregister_host)
            server->devices[i]->ops->unregister_host(server->devices[i], arena->data);
    reclaim_discard_pages(arena->data, arena->bytes);
    munmap(arena->data, arena->bytes);
    free(arena);
}

struct arena *arena_retain(struct arena *arena)
{
    arena->reference_count++;
    return arena;
}

void arena_release(struct arena *arena)
{
    if (!arena || --arena->reference_count > 0)
        return;
    arena->tenant->arena_count--;
    quota_refund(&arena->tenant->account, get_charged_bytes(arena->bytes));
    arena->unmap_request =
        (struct reclaim_request){.release = unmap_arena, .bytes = get_charged_bytes(arena->bytes)};
    reclaim_submit(&arena->unmap_request);
}

enum convd_error arena_create(struct tenant *tenant, int64_t bytes, int descriptor,
                              struct arena **created, struct error *error)
{
    if (tenant_check_reserve(tenant, nullptr, "the arena", get_charged_bytes(bytes), error))
        return error->code;
    struct arena *arena =
        tenant_allocate(tenant, "the arena", sizeof *arena, get_charged_bytes(bytes), error);
    if (!arena)
        return error->code;
    void *data;
    int map_errno;
    do {
        data = mapping_create(descriptor, bytes);
        map_errno = errno;
    } while (!data && map_errno == ENOMEM && host_memory_relieve_pressure(bytes));
    if (!data) {
        tenant_deallocate(tenant, arena, get_charged_bytes(bytes));
        if (map_errno == ENOMEM)
            return SET_NO_MEMORY_ERROR(error);
        return SET_ERROR(error, CONVD_INVALID_ARGUMENT, "cannot map the arena for writing: %s",
                         strerror(map_errno));
    }
    *arena = (struct arena){.data = data, .bytes = bytes, .tenant = tenant, .reference_count = 1};
    tenant->arena_count++;
    register_with_devices(arena);
    *created = arena;
    return CONVD_OK;
}
