/* Copy kernels: layout and type conversion, separate epilogues, and the reduction of split-K
 * partial sums. */
#include "engine/gpu/kernels/load_store.cuh"

template <class Value> DEVICE void copy_element(const copy_arguments &args, const loop_position &p)
{
    compensated_sum<Value> sum = {load_element<Value>(args.operands, SLOT_A, p.offset[SLOT_A]), 0};
    for (int64_t split = 1; split < args.split_k.split_count; split++) {
        sum.partial += load_element<Value>(args.operands, SLOT_A,
                                           p.offset[SLOT_A] + split * args.split_k.stride);
        flush_partial_sum(sum);
    }
    /* Adding zero would turn a copied -0 into 0. */
    store_with_epilogue(args.operands, p, args.split_k.split_count > 1 ? sum.value() : sum.total);
}

DEVICE void copy(const copy_arguments &args)
{
    int64_t index = get_block_index(args.operands) * BLOCK_THREADS + threadIdx.x;
    if (index >= args.outputs.iteration_count)
        return;
    loop_position p = locate_iteration(loop_position{}, args.outputs, index);
    if (args.operands.dtype[SLOT_OUT] >= DTYPE_I8)
        copy_element<uint32_t>(args, p);
    else
        copy_element<float>(args, p);
}

DEVICE void copy_bytes(const copy_bytes_arguments &args)
{
    typedef vector_of<uint32_t, VECTOR_ALIGNMENT / 4> chunk;
    const int64_t offset =
        (get_block_index(args.operands) * BLOCK_THREADS + threadIdx.x) * VECTOR_ALIGNMENT;
    if (offset >= args.bytes)
        return;
    const char *source = (const char *)args.operands.data[SLOT_A] + offset;
    char *destination = (char *)args.operands.data[SLOT_OUT] + offset;
    const int64_t remaining_bytes = args.bytes - offset;
    if (remaining_bytes >= VECTOR_ALIGNMENT &&
        ((uintptr_t)source | (uintptr_t)destination) % VECTOR_ALIGNMENT == 0) {
        *(chunk *)destination = *(const chunk *)source;
        return;
    }
    /* All loads precede the stores, so that their bus latencies overlap. */
    char bytes[VECTOR_ALIGNMENT];
    UNROLL
    for (int i = 0; i < VECTOR_ALIGNMENT; i++)
        bytes[i] = i < remaining_bytes ? source[i] : 0;
    UNROLL
    for (int i = 0; i < VECTOR_ALIGNMENT; i++)
        if (i < remaining_bytes)
            destination[i] = bytes[i];
}

/* The extra column puts the elements of a column in different banks. */
typedef uint32_t transpose_tile[TRANSPOSE_TILE][TRANSPOSE_TILE + 1];

DEVICE void transpose(const copy_arguments &args)
{
    SHARED(transpose_tile, tile);
    const operands &o = args.operands;
    const loop &write_loop = args.outputs.loop[0], &read_loop = args.outputs.loop[1];
    const bool is_integer = o.dtype[SLOT_OUT] >= DTYPE_I8;
    int64_t block = get_block_index(o);
    const int64_t first_write =
        divmod_in_place(block, (write_loop.size + TRANSPOSE_TILE - 1) / TRANSPOSE_TILE) *
        TRANSPOSE_TILE;
    const int64_t first_read =
        divmod_in_place(block, (read_loop.size + TRANSPOSE_TILE - 1) / TRANSPOSE_TILE) *
        TRANSPOSE_TILE;
    const loop_position tile_origin =
        advance_position(advance_position(locate_iteration(loop_position{}, args.outputs, block, 2),
                                          write_loop, first_write),
                         read_loop, first_read);
    const int lane = threadIdx.x % TRANSPOSE_TILE, rows_per_pass = BLOCK_THREADS / TRANSPOSE_TILE;

    for (int row = threadIdx.x / TRANSPOSE_TILE; row < TRANSPOSE_TILE; row += rows_per_pass) {
        if (first_write + row >= write_loop.size || first_read + lane >= read_loop.size)
            continue;
        int64_t offset =
            advance_position(advance_position(tile_origin, write_loop, row), read_loop, lane)
                .offset[SLOT_A];
        tile[row][lane] = is_integer ? load_element<uint32_t>(o, SLOT_A, offset)
                                     : __float_as_uint(load_element<float>(o, SLOT_A, offset));
    }
    __syncthreads();
    for (int row = threadIdx.x / TRANSPOSE_TILE; row < TRANSPOSE_TILE; row += rows_per_pass) {
        if (first_write + lane >= write_loop.size || first_read + row >= read_loop.size)
            continue;
        loop_position p =
            advance_position(advance_position(tile_origin, write_loop, lane), read_loop, row);
        if (is_integer)
            store_with_epilogue(o, p, tile[lane][row]);
        else
            store_with_epilogue(o, p, __uint_as_float(tile[lane][row]));
    }
}
