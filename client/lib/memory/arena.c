#include "client/lib/memory/arena.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/lib/base/state.h"
#include "common/shared_mapping.h"

struct arena_list all_arenas;

static char *map_shared(struct arena *arena)
{
    arena->fd = memfd_create("convd", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (arena->fd < 0 || ftruncate(arena->fd, (off_t)arena->bytes) ||
        fcntl(arena->fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL))
        return nullptr;
    return mapping_create(arena->fd, arena->bytes);
}

int arena_create(size_t bytes, bool shared, struct arena **created)
{
    struct arena *arena = malloc(sizeof *arena);
    if (!arena)
        return set_no_memory_error();
    *arena = (struct arena){.bytes = bytes, .shared = shared, .fd = -1};
    TAILQ_INIT(&arena->blocks);

    int code = CONVD_OK;
    state_lock();
    LIST_INSERT_HEAD(&all_arenas, arena, link);
    arena->data = shared ? map_shared(arena) : mapping_create(-1, bytes);
    if (!arena->data) {
        code = set_last_error(CONVD_OUT_OF_MEMORY, "cannot map an arena of %zu bytes: %m", bytes);
        arena_destroy(arena);
    } else {
        *created = arena;
    }
    state_unlock();
    return code;
}

void arena_destroy(struct arena *arena)
{
    LIST_REMOVE(arena, link);
    for (struct block *block = TAILQ_FIRST(&arena->blocks), *next; block; block = next) {
        next = TAILQ_NEXT(block, arena_link);
        free(block);
    }
    if (arena->client)
        client_queue_release(arena->client, arena->session, arena->handle);
    if (arena->data)
        munmap(arena->data, arena->bytes);
    if (arena->daemon_view)
        munmap(arena->daemon_view, arena->bytes);
    if (arena->fd >= 0)
        close(arena->fd);
    free(arena);
}

/* Forces copy-on-write of the block's pages, without changing a byte. */
static void copy_pages(const struct block *block)
{
    uintptr_t page_bytes = (uintptr_t)getpagesize();
    for (char *byte = block->data; byte < block->data + block->bytes;
         byte += page_bytes - (uintptr_t)byte % page_bytes)
        __atomic_fetch_add((volatile char *)byte, 0, __ATOMIC_RELAXED);
}

void arena_detach(struct arena *arena)
{
    char *view = arena->daemon_view ? nullptr : mapping_create(arena->fd, arena->bytes);
    if (!view)
        return;
    char *copy = mmap(nullptr, arena->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                      arena->fd, 0);
    arena->daemon_view = view;
    if (copy == MAP_FAILED)
        return;
    if (mremap(copy, arena->bytes, arena->bytes, MREMAP_MAYMOVE | MREMAP_FIXED, arena->data) ==
        MAP_FAILED) {
        munmap(copy, arena->bytes);
        return;
    }
    arena->shared = false;
    const struct block *block;
    TAILQ_FOREACH (block, &arena->blocks, arena_link)
        if (!block->free)
            copy_pages(block);
}

void block_discard_pages(const struct block *block)
{
    uintptr_t page_bytes = (uintptr_t)getpagesize();
    char *begin = block->data + -(uintptr_t)block->data % page_bytes;
    const char *end = block->data + block->bytes;
    end -= (uintptr_t)end % page_bytes;
    if (begin < end)
        madvise(begin, (size_t)(end - begin), block->arena->shared ? MADV_REMOVE : MADV_DONTNEED);
}

void arena_discard_free_pages(struct arena *arena)
{
    /* Otherwise khugepaged fills the holes again. */
    madvise(arena->data, arena->bytes, MADV_NOHUGEPAGE);
    const struct block *block;
    TAILQ_FOREACH (block, &arena->blocks, arena_link)
        if (block->free)
            block_discard_pages(block);
    arena->has_holes = true;
    arena->huge_bytes = arena->freed_bytes = 0;
    arena->reclaimable_since_ns = 0;
}

static char *map_snapshot(size_t bytes)
{
    char *data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return data == MAP_FAILED ? nullptr : data;
}

/* A private mapping of the memfd would show the parent's later writes. The child cannot make the
 * copy either, because the parent does not wait for it. */
void arenas_before_fork(void)
{
    struct arena *arena;
    LIST_FOREACH (arena, &all_arenas, link) {
        if (!arena->shared || !(arena->snapshot = map_snapshot(arena->bytes)))
            continue;
        const struct block *block;
        TAILQ_FOREACH (block, &arena->blocks, arena_link)
            if (!block->free)
                memcpy(arena->snapshot + (block->data - arena->data), block->data, block->bytes);
    }
}

static void make_private(struct arena *arena)
{
    /* Without a snapshot, a segmentation fault is better than data that the parent changes. */
    if (!arena->snapshot || mremap(arena->snapshot, arena->bytes, arena->bytes,
                                   MREMAP_MAYMOVE | MREMAP_FIXED, arena->data) == MAP_FAILED)
        mprotect(arena->data, arena->bytes, PROT_NONE);
    arena->shared = false;
    arena->snapshot = nullptr;
    arena->freed_bytes = 0;
}

bool arena_after_fork(struct arena *arena, bool in_child)
{
    /* The parent's jobs never end in the child. */
    if (in_child)
        arena->job_count = arena->writer_count = 0;
    if (in_child && arena->shared) {
        make_private(arena);
        return true;
    }
    if (arena->snapshot)
        munmap(arena->snapshot, arena->bytes);
    arena->snapshot = nullptr;
    return false;
}
