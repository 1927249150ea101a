#include "tests/bench/measure.h"

#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "engine/job.h"
#include "tests/support/c/assertions.h"

constexpr int MAX_CALLS = 4096;
constexpr int MAX_COPIES = 2048;
/* Enough independent sums to hide a multiply-add's latency, and few enough for 16 registers. */
constexpr int ACCUMULATOR_COUNT = 12;
constexpr int ROUNDS_PER_BURST = 100000;
constexpr int PEAK_NS = 50000000;

static int compare_times(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

double measure_median_ns(void (*run)(void *), void *context, double seconds)
{
    static int64_t times[MAX_CALLS];
    int64_t duration_ns = (int64_t)(seconds * 1e9),
            warmup_end_ns = clock_get_ns() + duration_ns / 4, now;
    do
        run(context);
    while ((now = clock_get_ns()) < warmup_end_ns);

    int call_count = 0;
    for (int64_t end = now + duration_ns; call_count < MAX_CALLS && (now < end || !call_count);) {
        int64_t start = now;
        run(context);
        now = clock_get_ns();
        times[call_count++] = now - start;
    }
    qsort(times, call_count, sizeof *times, compare_times);
    return (double)times[(call_count - 1) / 2];
}

int compute_copy_count(const struct layer_spec *layer, int mib)
{
    int64_t bytes = 1;
    for (enum slot slot = 0; slot < SLOT_COUNT; slot++) {
        if (layer_get_role(layer, slot) == ROLE_NONE)
            continue;
        struct shape shape = layer_get_shape(layer, layer_get_role(layer, slot));
        bytes += shape_count_elements(&shape) *
                 dtype_get_size(slot <= SLOT_B ? layer->dtype : layer->out_dtype);
    }
    return (int)min64(max64(ceil_div((int64_t)mib << 20, bytes), 1), MAX_COPIES);
}

/* Defines a function that saturates a core's multiply-add units, and returns its multiply-add
 * count. The variable arguments are its attributes. */
#define DEFINE_BURST(name, lanes, ...)                                                             \
    [[__VA_ARGS__]] static double name(void)                                                       \
    {                                                                                              \
        typedef float vector __attribute__((vector_size((lanes) * 4)));                            \
        static volatile float opaque_value = 0.5F;                                                 \
        vector sums[ACCUMULATOR_COUNT], factor = opaque_value - (vector){};                        \
        _Pragma("GCC unroll 12") for (int i = 0; i < ACCUMULATOR_COUNT; i++) sums[i] =             \
            factor * opaque_value;                                                                 \
        for (int round = 0; round < ROUNDS_PER_BURST; round++) {                                   \
            _Pragma("GCC unroll 12") for (int i = 0; i < ACCUMULATOR_COUNT; i++) sums[i] =         \
                sums[i] * factor + factor;                                                         \
        }                                                                                          \
        _Pragma("GCC unroll 12") for (int i = 0; i < ACCUMULATOR_COUNT; i++) factor += sums[i];    \
        volatile vector sink = factor;                                                             \
        (void)sink;                                                                                \
        return (double)ROUNDS_PER_BURST * ACCUMULATOR_COUNT * (lanes);                             \
    }

DEFINE_BURST(run_burst_x4, 4)
#ifdef __x86_64__
DEFINE_BURST(run_burst_x8, 8, gnu::target("avx2,fma"))
DEFINE_BURST(run_burst_x16, 16, gnu::target("avx512f"))
#endif

struct core {
    pthread_t thread;
    double (*burst)(void);
    double best_rate;
};

static void *measure_core_peak(void *context)
{
    struct core *core = context;
    for (int64_t end = clock_get_ns() + PEAK_NS, start; (start = clock_get_ns()) < end;) {
        double multiply_adds = core->burst();
        core->best_rate = fmax(core->best_rate, multiply_adds / (double)(clock_get_ns() - start));
    }
    return nullptr;
}

double measure_peak_multiply_adds_per_ns([[maybe_unused]] const char *model, int thread_count)
{
    double (*burst)(void) = run_burst_x4;
#ifdef __x86_64__
    burst = strstr(model, "avx512") ? run_burst_x16 : strstr(model, "avx2") ? run_burst_x8 : burst;
#endif
    struct core *cores = allocate_zeroed(thread_count, sizeof *cores);
    for (int i = 0; i < thread_count; i++) {
        cores[i].burst = burst;
        REQUIRE(pthread_create(&cores[i].thread, nullptr, measure_core_peak, &cores[i]) == 0);
    }
    double rate = 0;
    for (int i = 0; i < thread_count; i++) {
        pthread_join(cores[i].thread, nullptr);
        rate += cores[i].best_rate;
    }
    free(cores);
    return rate;
}
