/* Estimates the tensor-core kernel's time. tests/engine/gpu/bench_kernels.c compares it with a
 * GPU's. */
#include <math.h>

#include "engine/gpu/device_internal.h"
#include "engine/gpu/solvers/tensor_core/solver.h"

/* The cycles that a warpgroup spends on a stage besides its products: barriers and loads, and the
 * float32 split. */
constexpr int STAGE_LATENCY_CYCLES = 180;
constexpr int SPLIT_LATENCY_CYCLES = 170;
/* Filling the pipeline, and the epilogue. */
constexpr int ITEM_CYCLES = 1200;
constexpr int ITEM_CYCLES_PER_COLUMN = 8;
constexpr int REDUCTION_CYCLES = 2500;
constexpr int REDUCTION_CYCLES_PER_COLUMN = 8;
/* Bytes in a cycle from L2 to one multiprocessor: when it is alone, and when all are loading. */
constexpr double MAX_LOAD_RATE = 55.0;
constexpr double SHARED_LOAD_RATE = 30.0;
/* A stage has this many TF32 terms, and 16-bit terms take half as long each. */
constexpr int TF32_TERMS_PER_STAGE = K_TILE_BYTES / 4;

double tensor_core_estimate_ns(const struct plan *plan, const struct tensor_core_product *product,
                               const struct tensor_core_schedule *schedule)
{
    const struct gpu_properties *properties = &get_gpu(plan->device)->properties;
    const double rows = schedule->tile_rows, columns = schedule->tile_columns;
    const double plane_count = get_plane_count(product->precision);
    const double split_count = (double)schedule->split_count;
    /* In work items for each multiprocessor. */
    const double load =
        (double)schedule->tile_count * split_count / properties->multiprocessor_count;
    const double round_count = ceil(load / schedule->blocks_per_multiprocessor);

    double multiply_cycles =
        rows * columns * plane_count * TF32_TERMS_PER_STAGE / properties->tensor_core_rate;
    double load_cycles = (rows + plane_count * columns) * K_TILE_BYTES /
                         fmin(SHARED_LOAD_RATE * ceil(load) / load, MAX_LOAD_RATE);
    double latency_cycles = multiply_cycles * WARPGROUP_ROWS / rows + STAGE_LATENCY_CYCLES +
                            (plane_count - 1) * SPLIT_LATENCY_CYCLES;
    double cycles =
        (double)schedule->k_tiles_per_split *
            fmax(ceil(load) * fmax(multiply_cycles, load_cycles), round_count * latency_cycles) +
        round_count * (ITEM_CYCLES + ITEM_CYCLES_PER_COLUMN * columns);
    if (split_count > 1)
        cycles +=
            round_count * (REDUCTION_CYCLES + split_count * columns * REDUCTION_CYCLES_PER_COLUMN);
    return fmax(cycles * properties->cycle_ns,
                gpu_estimate_traffic_ns(plan->device, &plan->problem));
}
