#include "client/lib/memory/allocator.h"

#include <fcntl.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/transport/rpc.h"
#include "common/shared_mapping.h"
#include "engine/shape/view.h"

constexpr int BLOCK_ALIGNMENT = 64;
constexpr int ARENA_GRANULE = 64 << 10;
constexpr int64_t MIN_ARENA_BYTES = 256 << 10;
constexpr int64_t MAX_GROWTH_BYTES = 64 << 20;
constexpr size_t MAX_BLOCK_BYTES = 4 * MAX_ELEMENTS;
/* Blocks of at least this size get huge pages. */
constexpr size_t HUGE_BLOCK_BYTES = HUGE_PAGE_BYTES / 2;
constexpr int MAX_TRIES_PER_BIN = 16;
constexpr size_t MIN_RECLAIMED_BYTES = 1 << 20;

/* The allocated blocks of all clients, as a tsearch tree ordered by address. */
static void *used_blocks;

static int compare_blocks(const void *left, const void *right)
{
    const struct block *a = left, *b = right;
    uintptr_t a_begin = (uintptr_t)a->data, b_begin = (uintptr_t)b->data;
    return a_begin + a->bytes <= b_begin ? -1 : b_begin + b->bytes <= a_begin;
}

static struct block *find_used_block(const void *address)
{
    struct block key = {.data = (char *)address, .bytes = 1};
    struct block **found = tfind(&key, &used_blocks, compare_blocks);
    return found ? *found : nullptr;
}

static int get_bin_index(size_t bytes)
{
    return 63 - __builtin_clzll(bytes);
}

static void add_to_bin(struct block *block)
{
    struct arena *arena = block->arena;
    block->free = true;
    if (!arena->retired)
        LIST_INSERT_HEAD(&arena->client->allocator.bins[get_bin_index(block->bytes)], block, bin);
}

static void remove_from_bin(struct block *block)
{
    if (!block->arena->retired)
        LIST_REMOVE(block, bin);
}

static void destroy_if_unused(struct arena *arena)
{
    if (arena->retired && arena->idle_since_ns && !arena->job_count)
        arena_destroy(arena);
}

/* Stops allocation from the arena. */
static void retire_arena(struct arena *arena)
{
    if (arena->client && !arena->retired) {
        struct block *block;
        TAILQ_FOREACH (block, &arena->blocks, arena_link)
            if (block->free)
                remove_from_bin(block);
        arena->client->allocator.bytes -= arena->bytes;
    }
    arena->retired = true;
}

static void update_reclaimable(struct arena *arena)
{
    if (arena->bytes < LARGE_ARENA_BYTES || arena->freed_bytes < MIN_RECLAIMED_BYTES ||
        arena->freed_bytes < arena->used_bytes / 4)
        arena->reclaimable_since_ns = 0;
    else if (!arena->reclaimable_since_ns)
        arena->reclaimable_since_ns = clock_get_ns();
}

static struct block *find_free_block(const struct allocator *allocator, size_t bytes)
{
    for (int bin = get_bin_index(bytes); bin < ALLOCATOR_BIN_COUNT; bin++) {
        int attempt_count = 0;
        struct block *block;
        LIST_FOREACH (block, &allocator->bins[bin], bin) {
            /* A small block would prevent the release of a huge idle arena. */
            bool is_wasteful = block->arena->idle_since_ns && block->bytes / 16 > bytes + (1 << 20);
            if (block->bytes >= bytes && !is_wasteful)
                return block;
            if (++attempt_count == MAX_TRIES_PER_BIN)
                break;
        }
    }
    return nullptr;
}

/* Allocates the first `bytes` of the free `block`. */
static int allocate_from_block(struct block *block, size_t bytes, char **memory)
{
    if (!tsearch(block, &used_blocks, compare_blocks))
        return set_no_memory_error();
    remove_from_bin(block);
    struct arena *arena = block->arena;
    block->free = block->is_explicit = false;
    arena->idle_since_ns = 0;
    struct block *remainder = block->bytes > bytes ? malloc(sizeof *remainder) : nullptr;
    if (remainder) {
        *remainder = (struct block){
            .arena = arena, .data = block->data + bytes, .bytes = block->bytes - bytes};
        block->bytes = bytes;
        TAILQ_INSERT_AFTER(&arena->blocks, block, remainder, arena_link);
        add_to_bin(remainder);
    }
    arena->used_bytes += block->bytes;
    arena->freed_bytes -= arena->freed_bytes < block->bytes ? arena->freed_bytes : block->bytes;
    update_reclaimable(arena);
    *memory = block->data;
    return CONVD_OK;
}

static void merge_with_next(struct block *block)
{
    struct block *next = TAILQ_NEXT(block, arena_link);
    block->bytes += next->bytes;
    TAILQ_REMOVE(&block->arena->blocks, next, arena_link);
    free(next);
}

static void free_block(struct block *block)
{
    struct arena *arena = block->arena;
    tdelete(block, &used_blocks, compare_blocks);
    arena->used_bytes -= block->bytes;
    arena->freed_bytes += block->bytes;
    update_reclaimable(arena);
    struct block *next = TAILQ_NEXT(block, arena_link);
    struct block *previous = TAILQ_PREV(block, block_list, arena_link);
    if (next && next->free) {
        remove_from_bin(next);
        merge_with_next(block);
    }
    if (previous && previous->free) {
        remove_from_bin(previous);
        merge_with_next(block = previous);
    }
    add_to_bin(block);
    if (!arena->used_bytes)
        arena->idle_since_ns = clock_get_ns();
    bool is_trimmable =
        arena->idle_since_ns ? arena->bytes >= LARGE_ARENA_BYTES : arena->reclaimable_since_ns != 0;
    if (!arena->client)
        block_discard_pages(block);
    else if (is_trimmable && !arena->client->background_thread_running)
        client_wake_background_thread(arena->client);
    destroy_if_unused(arena);
}

void convd_free(void *memory)
{
    if (!memory)
        return;
    state_lock();
    struct block *block = find_used_block(memory);
    if (block && block->data == memory)
        free_block(block);
    state_unlock();
}

static int register_arena(struct rpc_call *call, int fd, size_t bytes, uint64_t *handle)
{
    Convd__CreateArena create = CONVD__CREATE_ARENA__INIT;
    create.bytes = bytes;
    create.shared = true;
    Convd__Request request = CONVD__REQUEST__INIT;
    request.call_case = CONVD__REQUEST__CALL_CREATE_ARENA;
    request.create_arena = &create;
    int code = rpc_exchange(call, &request, fd);
    if (!code && !(*handle = call->reply->arena))
        return rpc_set_reply_error(call, "arena");
    return code;
}

static int add_arena(struct rpc_call *call, size_t arena_bytes, size_t bytes, char **memory)
{
    struct convd_client *client = call->client;
    struct arena *arena = nullptr;
    int code = arena_create(arena_bytes, !client->endpoint.remote, &arena);
    if (code)
        return code;
    uint64_t handle = 0;
    struct block *block = malloc(sizeof *block);
    if (!block)
        code = set_no_memory_error();
    else if (arena->shared)
        code = register_arena(call, arena->fd, arena_bytes, &handle);

    state_lock();
    if (code) {
        free(block);
        arena_destroy(arena);
    } else {
        arena->client = client;
        arena->session = call->timeout.session;
        arena->handle = handle;
        arena->idle_since_ns = clock_get_ns();
        client->allocator.bytes += arena_bytes;
        *block = (struct block){.arena = arena, .data = arena->data, .bytes = arena_bytes};
        TAILQ_INSERT_HEAD(&arena->blocks, block, arena_link);
        add_to_bin(block);
        code = allocate_from_block(block, bytes, memory);
    }
    state_unlock();
    return code;
}

static bool destroy_idle_arenas(struct convd_client *client, int64_t idle_before_ns,
                                size_t min_bytes, size_t max_bytes)
{
    bool retired = false;
    for (struct arena *arena = LIST_FIRST(&all_arenas), *next; arena; arena = next) {
        next = LIST_NEXT(arena, link);
        if (arena->client == client && arena->idle_since_ns &&
            arena->idle_since_ns < idle_before_ns && !arena->job_count &&
            arena->bytes >= min_bytes && arena->bytes <= max_bytes) {
            retire_arena(arena);
            arena_destroy(arena);
            retired = true;
        }
    }
    return retired;
}

static bool has_large_idle_arena(const struct convd_client *client)
{
    const struct arena *arena;
    LIST_FOREACH (arena, &all_arenas, link)
        if (arena->client == client && arena->idle_since_ns && arena->bytes >= LARGE_ARENA_BYTES)
            return true;
    return false;
}

static int allocate_or_grow(struct rpc_call *call, size_t bytes, char **memory)
{
    struct allocator *allocator = &call->client->allocator;
    state_lock();
    struct block *block = find_free_block(allocator, bytes);
    int code = block ? allocate_from_block(block, bytes, memory) : CONVD_OK;
    /* Keep much smaller arenas, or their allocations would fragment the large ones. */
    if (!block)
        destroy_idle_arenas(call->client, NO_TIMEOUT, bytes / 16, bytes);
    /* If find_free_block skipped a large idle arena, do not create another large one. */
    int64_t total_bytes =
        block || has_large_idle_arena(call->client) ? 0 : (int64_t)allocator->bytes;
    state_unlock();
    if (block)
        return code;

    /* Geometric growth limits the number of arenas, and so of descriptors. */
    int64_t growth_bytes =
        max64(min64(total_bytes, max64(MAX_GROWTH_BYTES, total_bytes / 8)), MIN_ARENA_BYTES);
    size_t min_bytes = (size_t)round_up((int64_t)bytes, ARENA_GRANULE);
    size_t preferred_bytes =
        (size_t)round_up(max64((int64_t)bytes, growth_bytes),
                         bytes < HUGE_BLOCK_BYTES ? ARENA_GRANULE : HUGE_PAGE_BYTES);
    code = add_arena(call, preferred_bytes, bytes, memory);
    if (code == CONVD_QUOTA_EXCEEDED && min_bytes < preferred_bytes)
        code = add_arena(call, min_bytes, bytes, memory);
    return code;
}

/* Requests huge pages for the block at `memory`. Blocks are allocated from the start of an arena,
 * so one high-water mark records which pages have been requested. */
static void request_huge_pages(char *memory, size_t bytes)
{
    state_lock();
    struct arena *arena = find_used_block(memory)->arena;
    char *data = arena->data;
    size_t begin = arena->huge_bytes, offset = (size_t)(memory - data);
    /* The holes before the block must stay empty. */
    bool has_holes = arena->has_holes;
    if (has_holes && begin < offset)
        begin = offset - offset % HUGE_PAGE_BYTES;
    size_t limit =
        (size_t)min64((int64_t)arena->bytes, memory + bytes - data + (int64_t)HUGE_PAGE_BYTES - 1);
    size_t end = limit - limit % HUGE_PAGE_BYTES;
    if (end > begin)
        arena->huge_bytes = end;
    bool is_shared = arena->shared;
    state_unlock();
    if (has_holes && end > begin)
        madvise(data + begin, end - begin, MADV_HUGEPAGE);
    if (is_shared)
        mapping_make_huge(data + begin, data + end);
}

int allocator_allocate(struct rpc_call *call, size_t bytes, char **memory)
{
    if (bytes > MAX_BLOCK_BYTES)
        return set_last_error(CONVD_INVALID_ARGUMENT,
                              "cannot allocate %zu bytes: the limit is 2^42", bytes);
    bytes = (size_t)round_up(max64((int64_t)bytes, 1), BLOCK_ALIGNMENT);
    int code = allocate_or_grow(call, bytes, memory);
    if (!code && bytes >= HUGE_BLOCK_BYTES)
        request_huge_pages(*memory, bytes);
    return code;
}

/* Has the daemon map `arena` in the call's session. Requires the state lock, and releases it during
 * the request. */
static int reregister_arena(struct rpc_call *call, struct arena *arena)
{
    uint64_t session = call->timeout.session, handle = 0;
    /* Duplicate the descriptor, because closing the client closes the arena's. */
    int fd = fcntl(arena->fd, F_DUPFD_CLOEXEC, 0);
    if (fd < 0)
        return set_last_error(CONVD_OUT_OF_MEMORY, "cannot duplicate an arena's descriptor: %m");
    state_unlock();
    int code = register_arena(call, fd, arena->bytes, &handle);
    close(fd);
    state_lock();
    if (code)
        return code;
    if (arena->session >= session) {
        client_queue_release(call->client, session, handle);
    } else {
        arena->session = session;
        arena->handle = handle;
    }
    return CONVD_OK;
}

/* Returns whether a job may use `block` in place. A result whose arena the daemon no longer maps is
 * copied, to avoid charging the whole arena to the tenant again. */
static bool allows_in_place(const struct block *block, enum access_mode access, uint64_t session)
{
    return block->is_explicit || access == ACCESS_INTERNAL ||
           (access != ACCESS_DEFERRED_READ && block->arena->session >= session);
}

int allocator_locate(struct rpc_call *call, const char *first, const char *begin, const char *end,
                     struct arena_use *use, struct remote_address *address)
{
    *address = (struct remote_address){};
    int code = CONVD_OK;
    state_lock();
    struct block *block = find_used_block(begin);
    struct arena *arena = block ? block->arena : nullptr;
    if (arena && arena->shared && !arena->daemon_view && arena->client == call->client &&
        end <= block->data + block->bytes &&
        allows_in_place(block, use->access, call->timeout.session)) {
        use->arena = arena;
        arena->job_count++;
        arena->writer_count += use->access == ACCESS_WRITE;
        if (arena->session < call->timeout.session)
            code = reregister_arena(call, arena);
        if (!code)
            *address =
                (struct remote_address){arena->handle, .offset = (uint64_t)(first - arena->data)};
        /* A copy in a smaller arena may still fit the quota. */
        if (code == CONVD_QUOTA_EXCEEDED) {
            retire_arena(arena);
            allocator_end_use(use);
            code = CONVD_OK;
        }
    }
    state_unlock();
    return code;
}

void allocator_end_use(struct arena_use *use)
{
    struct arena *arena = use->arena;
    if (!arena)
        return;
    use->arena = nullptr;
    arena->job_count--;
    arena->writer_count -= use->access == ACCESS_WRITE;
    destroy_if_unused(arena);
}

void allocator_quarantine(const struct arena_use *use)
{
    if (!use->arena || !use->arena->client)
        return;
    retire_arena(use->arena);
    if (use->access == ACCESS_WRITE)
        arena_detach(use->arena);
}

/* Discards the free pages of `arena`, and has the daemon unmap it until a job needs it again: the
 * daemon charges for whole arenas, and a GPU pins their pages. */
static void reclaim_free_memory(struct arena *arena)
{
    client_queue_release(arena->client, arena->session, arena->handle);
    arena->session = arena->handle = 0;
    arena_discard_free_pages(arena);
}

static bool trim_arenas(struct convd_client *client, int64_t idle_before_ns, size_t min_arena_bytes)
{
    bool trimmed = destroy_idle_arenas(client, idle_before_ns, min_arena_bytes, SIZE_MAX);
    struct arena *arena;
    LIST_FOREACH (arena, &all_arenas, link) {
        if (arena->client != client || arena->job_count)
            continue;
        bool is_due = arena->reclaimable_since_ns && arena->reclaimable_since_ns < idle_before_ns;
        bool is_sparse = arena->has_holes && arena->handle && arena->used_bytes < arena->bytes / 2;
        if (!is_due && !(is_sparse && idle_before_ns == NO_TIMEOUT))
            continue;
        reclaim_free_memory(arena);
        /* Otherwise the next small allocation would charge all of it again. */
        if (idle_before_ns == NO_TIMEOUT)
            retire_arena(arena);
        trimmed = true;
    }
    return trimmed;
}

bool allocator_trim(struct convd_client *client, int64_t idle_before_ns, size_t min_arena_bytes)
{
    bool cache_expired =
        client->cached_arena.handle && client->cached_arena_idle_since_ns < idle_before_ns;
    if (cache_expired) {
        client_queue_release(client, client->session, client->cached_arena.handle);
        client->cached_arena = (struct remote_arena){};
    }
    return trim_arenas(client, idle_before_ns, min_arena_bytes) || cache_expired;
}

bool allocator_is_trimmable(const struct convd_client *client)
{
    const struct arena *arena;
    LIST_FOREACH (arena, &all_arenas, link)
        if (arena->client == client && arena->reclaimable_since_ns)
            return true;
    return has_large_idle_arena(client);
}

static void detach_from_client(struct arena *arena)
{
    retire_arena(arena);
    /* The daemon stops the jobs of a closed client, but does not confirm it. */
    if (arena->writer_count)
        arena_detach(arena);
    if (arena->freed_bytes && !arena->idle_since_ns)
        arena_discard_free_pages(arena);
    arena->client = nullptr;
    if (arena->fd >= 0)
        close(arena->fd);
    arena->fd = -1;
    destroy_if_unused(arena);
}

void allocator_detach_all(struct convd_client *client)
{
    for (struct arena *arena = LIST_FIRST(&all_arenas), *next; arena; arena = next) {
        next = LIST_NEXT(arena, link);
        if (arena->client == client)
            detach_from_client(arena);
    }
}

void allocator_after_fork(bool in_child)
{
    for (struct arena *arena = LIST_FIRST(&all_arenas), *next; arena; arena = next) {
        next = LIST_NEXT(arena, link);
        if (arena_after_fork(arena, in_child))
            detach_from_client(arena);
    }
}

struct allocation {
    size_t bytes;
    char *memory;
};

static int attempt_allocation(struct rpc_call *call, void *context)
{
    struct allocation *allocation = context;
    return allocator_allocate(call, allocation->bytes, &allocation->memory);
}

int convd_alloc(convd_client *client, size_t bytes, void **memory)
{
    struct allocation allocation = {.bytes = bytes};
    int code = rpc_perform(client, attempt_allocation, &allocation);
    if (!code) {
        state_lock();
        find_used_block(allocation.memory)->is_explicit = true;
        state_unlock();
    }
    *memory = allocation.memory;
    return code;
}
