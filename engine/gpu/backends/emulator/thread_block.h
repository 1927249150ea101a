/* Runs a kernel's blocks on the calling thread, one after another, with a fiber for each of a
 * block's threads. Each wave runs as far ahead of the others as barriers allow, and the order
 * changes from block to block, so a missing barrier gives a wrong result. */
#ifndef ENGINE_GPU_BACKENDS_EMULATOR_THREAD_BLOCK_H
#define ENGINE_GPU_BACKENDS_EMULATOR_THREAD_BLOCK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Memory filled with this byte reads as NaN in every floating-point type. */
#define POISON_BYTE 0xff
#define MAX_WAVE_SIZE 64
#define MAX_BLOCK_THREADS 384

typedef void emulated_kernel(const void *arguments);
extern emulated_kernel *const emulated_kernels[];

struct grid {
    emulated_kernel *kernel;
    const void *arguments;
    int64_t block_count;
    int thread_count, wave_size, shared_bytes;
    bool has_wgmma;
    bool is_faulty;      /* its first block does not run */
    int skipped_barrier; /* each thread skips its barrier with this 1-based index */
};

struct fibers;

/* Returns MAX_BLOCK_THREADS fibers with their stacks, or NULL if out of memory. */
struct fibers *fibers_create(void);
void fibers_destroy(struct fibers *fibers); /* accepts NULL */

/* Runs all blocks of `grid`. Returns false if the threads of a block or wave did not all reach the
 * same barrier or shuffle, or if they deadlocked. */
bool fibers_run(struct fibers *fibers, const struct grid *grid);

/* The interface for kernel code. */

struct emulated_thread {
    struct {
        unsigned x;
    } thread, block, grid_size;
    int wave_size;
    const struct grid *grid;
    struct fibers *fibers;
};

extern __thread struct emulated_thread emulated __attribute__((tls_model("initial-exec")));

/* Implements __syncthreads. `line` identifies the barrier. */
void emulator_wait_barrier(int line);
/* Lets the block's other waves run. The caller polls for a change that one of them reports with
 * emulator_notify. */
void emulator_yield(void);
void emulator_notify(void);
/* Returns the block's shared memory, initially filled with POISON_BYTE. */
void *emulator_get_shared_memory(size_t bytes);

struct shuffle_value {
    uint64_t a, b, c;
};

/* Publishes `value`, and returns the values of all lanes in the calling thread's wave. */
const struct shuffle_value *emulator_shuffle(struct shuffle_value value);

#ifdef __cplusplus
}
#endif

#endif
