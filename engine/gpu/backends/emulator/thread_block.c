/* Schedules the fibers of an emulated thread block. Built without sanitizers, which cannot follow
 * stack switches. */
#include "engine/gpu/backends/emulator/thread_block.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

/* Not a multiple of a page, so that the stacks' tops spread over the cache's sets. */
constexpr size_t STACK_BYTES = 64 * 1024 + 192;

/* A fiber that waits at a barrier has that barrier's line as its state. */
enum { FINISHED = 0, SHUFFLING = -1, WAITING = -2 };

/* swapcontext makes a system call each time; the compiler's own jumps make none. */
typedef void *jump_buffer[5];

/* Disables interprocedural optimization, which is invalid where other fibers run during a call. */
#if __has_attribute(noipa)
#define NO_IPA __attribute__((noipa))
#else
#define NO_IPA __attribute__((noinline))
#endif

struct fiber {
    jump_buffer resume;
    int state, barrier_count, shuffle_count;
};

struct fibers {
    const struct grid *grid;
    jump_buffer scheduler;
    struct fiber fiber[MAX_BLOCK_THREADS];
    /* Double-buffered: a lane may publish its next value before the others have read its last. */
    struct shuffle_value shuffle_values[2][MAX_WAVE_SIZE];
    char *stacks;
    void *shared;
    bool is_reversed, is_notified;
};

__thread struct emulated_thread emulated;

static NO_IPA void jump_to(jump_buffer target)
{
    __builtin_longjmp(target, 1);
}

static NO_IPA void switch_stacks(jump_buffer saved, jump_buffer target)
{
    if (!__builtin_setjmp(saved))
        jump_to(target);
}

static NO_IPA void suspend_fiber(int state)
{
    struct fibers *fibers = emulated.fibers;
    struct fiber *fiber = &fibers->fiber[emulated.thread.x];
    fiber->state = state;
    switch_stacks(fiber->resume, fibers->scheduler);
}

static NO_IPA void run_kernel(void)
{
    emulated.fibers->grid->kernel(emulated.fibers->grid->arguments);
}

/* A fiber may resume on another thread, so this must keep no address of a thread-local variable. */
static void run_fiber(void)
{
    for (;;) {
        suspend_fiber(FINISHED);
        run_kernel();
    }
}

static NO_IPA void start_fiber(struct fibers *fibers, unsigned thread)
{
    ucontext_t context;
    getcontext(&context);
    context.uc_stack =
        (stack_t){.ss_sp = fibers->stacks + thread * STACK_BYTES, .ss_size = STACK_BYTES};
    context.uc_link = nullptr;
    makecontext(&context, run_fiber, 0);
    emulated.thread.x = thread;
    if (!__builtin_setjmp(fibers->scheduler))
        setcontext(&context);
}

struct fibers *fibers_create(void)
{
    struct fibers *fibers = calloc(1, sizeof *fibers);
    if (!fibers)
        return nullptr;
    fibers->stacks = mmap(nullptr, MAX_BLOCK_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (fibers->stacks == MAP_FAILED) {
        free(fibers);
        return nullptr;
    }
    madvise(fibers->stacks, MAX_BLOCK_THREADS * STACK_BYTES, MADV_NOHUGEPAGE);
    emulated.fibers = fibers;
    for (unsigned thread = 0; thread < MAX_BLOCK_THREADS; thread++)
        start_fiber(fibers, thread);
    return fibers;
}

void fibers_destroy(struct fibers *fibers)
{
    if (fibers)
        munmap(fibers->stacks, MAX_BLOCK_THREADS * STACK_BYTES);
    free(fibers);
}

/* Runs the wave at `first_thread` to its next barrier, wait or end. Returns false if its lanes
 * diverge. */
static bool run_wave(struct fibers *fibers, int first_thread)
{
    int lane_count = fibers->grid->wave_size;
    do {
        for (int lane = 0; lane < lane_count; lane++) {
            emulated.thread.x =
                (unsigned)(first_thread + (fibers->is_reversed ? lane_count - 1 - lane : lane));
            switch_stacks(fibers->scheduler, fibers->fiber[emulated.thread.x].resume);
        }
        for (int lane = 1; lane < lane_count; lane++)
            if (fibers->fiber[first_thread + lane].state != fibers->fiber[first_thread].state)
                return false;
    } while (fibers->fiber[first_thread].state == SHUFFLING);
    return true;
}

/* Runs every wave to a barrier or its end. Returns false on divergence or deadlock. */
static bool run_to_barrier(struct fibers *fibers)
{
    int thread_count = fibers->grid->thread_count, lane_count = fibers->grid->wave_size;
    for (bool is_first_pass = true;; is_first_pass = false) {
        bool has_waiting_wave = fibers->is_notified = false;
        for (int i = 0; i < thread_count; i += lane_count) {
            int first_thread = fibers->is_reversed ? thread_count - lane_count - i : i;
            if ((is_first_pass || fibers->fiber[first_thread].state == WAITING) &&
                !run_wave(fibers, first_thread))
                return false;
            has_waiting_wave |= fibers->fiber[first_thread].state == WAITING;
        }
        if (!has_waiting_wave || !fibers->is_notified)
            return !has_waiting_wave;
    }
}

static bool run_block(struct fibers *fibers)
{
    int thread_count = fibers->grid->thread_count, lane_count = fibers->grid->wave_size;
    for (int thread = 0; thread < thread_count; thread++)
        fibers->fiber[thread].barrier_count = fibers->fiber[thread].shuffle_count = 0;
    fibers->is_reversed = !fibers->is_reversed;
    bool is_converged;
    do {
        is_converged = run_to_barrier(fibers);
        for (int first_thread = 0; first_thread < thread_count; first_thread += lane_count)
            is_converged &= fibers->fiber[first_thread].state == fibers->fiber[0].state;
    } while (is_converged && fibers->fiber[0].state != FINISHED);
    free(fibers->shared);
    fibers->shared = nullptr;
    return is_converged;
}

bool fibers_run(struct fibers *fibers, const struct grid *grid)
{
    fibers->grid = grid;
    emulated.fibers = fibers;
    emulated.wave_size = grid->wave_size;
    emulated.grid = grid;
    emulated.grid_size.x = (unsigned)grid->block_count;
    for (int64_t block = 0; block < grid->block_count - grid->is_faulty; block++) {
        emulated.block.x = (unsigned)(grid->block_count - 1 - block);
        if (!run_block(fibers))
            return false;
    }
    return true;
}

void emulator_wait_barrier(int line)
{
    struct fibers *fibers = emulated.fibers;
    if (++fibers->fiber[emulated.thread.x].barrier_count != fibers->grid->skipped_barrier)
        suspend_fiber(line);
}

void emulator_yield(void)
{
    suspend_fiber(WAITING);
}

void emulator_notify(void)
{
    emulated.fibers->is_notified = true;
}

void *emulator_get_shared_memory(size_t bytes)
{
    struct fibers *fibers = emulated.fibers;
    if (!fibers->shared) {
        /* The exact size lets AddressSanitizer detect an overrun. */
        fibers->shared = malloc(bytes);
        if (!fibers->shared)
            abort();
        memset(fibers->shared, POISON_BYTE, bytes);
    }
    return fibers->shared;
}

const struct shuffle_value *emulator_shuffle(struct shuffle_value value)
{
    struct fibers *fibers = emulated.fibers;
    struct shuffle_value *shuffle_values =
        fibers->shuffle_values[fibers->fiber[emulated.thread.x].shuffle_count++ % 2];
    shuffle_values[emulated.thread.x % (unsigned)emulated.wave_size] = value;
    suspend_fiber(SHUFFLING);
    return shuffle_values;
}
