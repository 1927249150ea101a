/* Runs the kernels of engine/axis_ops/kernels.h with one thread for each item. */
#include "engine/gpu/kernels/load_store.cuh"

#define AXIS_FUNCTION DEVICE

DEVICE float load_half(dtype type, uint16_t bits)
{
    return type == DTYPE_F16 ? widen(f16{bits}) : widen(bf16{bits});
}

DEVICE uint16_t round_to_half(dtype type, float value)
{
    return type == DTYPE_F16 ? round_to_f16(value).bits : round_to_bf16(value).bits;
}

/* Of the threads of one kernel, any may win. */
DEVICE void store_first_fault(volatile int64_t *address, int64_t fault)
{
    if (!*address)
        *address = fault;
}

#include "engine/axis_ops/kernels.h"

template <axis_kernel SELECTED> DEVICE void run_axis_op(const axis_op_arguments &args)
{
    const axis_loops &loops = args.loops;
    int64_t index = get_block_index(args.operands) * BLOCK_THREADS + threadIdx.x;
    if (index >= loops.line_count * args.pass.item_count)
        return;
    /* Adjacent threads take adjacent columns or items, whichever are closer in memory. */
    int64_t item = 0, offsets[SLOT_COUNT] = {};
    for (int i = 0; i <= loops.rank; i++) {
        if (i == loops.has_inner_columns)
            item = divmod_in_place(index, args.pass.item_count);
        if (i == loops.rank)
            break;
        const int64_t coordinate = divmod_in_place(index, loops.loop[i].size);
        UNROLL
        for (int slot = 0; slot < SLOT_COUNT; slot++)
            offsets[slot] += coordinate * loops.loop[i].stride[slot];
    }
    const line_task task =
        make_line_task(&loops, args.operands.data, offsets, args.pass.index, item, item + 1);
#define CALL_AXIS_KERNEL(kernel, function)                                                         \
    if constexpr (SELECTED == kernel)                                                              \
        function(task);
    AXIS_KERNEL_FUNCTIONS(CALL_AXIS_KERNEL)
#undef CALL_AXIS_KERNEL
}
