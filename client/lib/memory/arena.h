/* Mappings that the allocator divides into blocks: sealed memfds, which a local daemon maps too, or
 * private memory for a remote client. All functions except arena_create require the state lock. */
#ifndef CLIENT_LIB_MEMORY_ARENA_H
#define CLIENT_LIB_MEMORY_ARENA_H

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

struct block {
    struct arena *arena;
    char *data;
    size_t bytes;
    bool free;
    bool is_explicit; /* from convd_alloc, as opposed to a result or a staging buffer */
    TAILQ_ENTRY(block) arena_link;
    LIST_ENTRY(block) bin; /* while it is free and its arena is not retired */
};

struct arena {
    LIST_ENTRY(arena) link;
    char *data;
    size_t bytes;
    size_t huge_bytes;                    /* leading bytes with huge pages requested */
    TAILQ_HEAD(block_list, block) blocks; /* in order of address */
    int64_t idle_since_ns;                /* 0 while any block is in use */

    size_t used_bytes;            /* of the blocks in use */
    size_t freed_bytes;           /* estimate of the free bytes that are still resident */
    int64_t reclaimable_since_ns; /* 0 unless `freed_bytes` is worth discarding */
    bool has_holes;               /* free pages have been discarded */

    int job_count;    /* operands of unfinished jobs in this arena, which keep it alive */
    int writer_count; /* operands among those that are a caller's `out` */

    struct convd_client *client; /* NULL once detached from its client */
    bool retired;                /* no more blocks are allocated from it */

    bool shared;
    int fd;                    /* kept open, to register the arena with a restarted daemon */
    uint64_t session, handle;  /* 0 while the daemon does not map it */
    char *_Atomic daemon_view; /* the memfd's mapping after arena_detach, or NULL */
    char *snapshot;            /* during a fork */
};

LIST_HEAD(arena_list, arena);
extern struct arena_list all_arenas;

/* Creates an arena of `bytes`, without blocks or a client. Takes the state lock. */
int arena_create(size_t bytes, bool shared, struct arena **created);
/* Frees `arena` and its blocks, and queues the release of its handle. */
void arena_destroy(struct arena *arena);

/* Replaces shared memory by a private copy at the same address, without losing other threads'
 * writes. The daemon's later writes appear only in `daemon_view`. Does nothing if it cannot map. */
void arena_detach(struct arena *arena);

/* Returns the whole pages of a free block, or of all free blocks, to the system. */
void block_discard_pages(const struct block *block);
void arena_discard_free_pages(struct arena *arena);

/* Takes a snapshot of the allocated blocks of all shared arenas, for the child of a fork. */
void arenas_before_fork(void);
/* Frees the snapshot in the parent, or maps it over the shared memory in the child. Returns whether
 * it made `arena` private. */
bool arena_after_fork(struct arena *arena, bool in_child);

#endif
