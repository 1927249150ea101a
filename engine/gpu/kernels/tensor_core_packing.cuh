/* Copies filters and inputs into the layouts that tensor_core.cuh reads. `Bits` is an unsigned type
 * of the element's size. */
#include "engine/gpu/kernels/tensor_core_split.cuh"

typedef vector_of<uint32_t, CHUNK_BYTES / 4> chunk_words;

/* Reads chunk number `chunk` of the channels at `offset`, with zeros past the last channel. */
template <class Bits>
DEVICE chunk_words gather_chunk(const operands &o, int slot, int64_t offset, const loop &channels,
                                int chunk)
{
    constexpr int COUNT = CHUNK_BYTES / sizeof(Bits), PER_WORD = 4 / sizeof(Bits);
    chunk_words words = {};
    UNROLL
    for (int i = 0; i < COUNT; i++) {
        const int64_t channel = (int64_t)chunk * COUNT + i;
        const uint32_t bits =
            channel < channels.size
                ? ((const Bits *)o.data[slot])[offset + channel * channels.stride[slot]]
                : 0;
        words.element[i / PER_WORD] |= bits << i % PER_WORD * 16;
    }
    return words;
}

/* A block writes MIN_TILE_COLUMNS rows of one k tile. Within each 16 rows the columns are permuted,
 * so that a thread of the product holds four adjacent ones, and chunks are swizzled as wgmma
 * requires. */
template <class Bits> DEVICE void pack_filter(const pack_filter_arguments &args)
{
    static_assert(MIN_TILE_COLUMNS * CHUNKS_PER_K_TILE == BLOCK_THREADS, "one chunk per thread");
    const operands &o = args.operands;
    const int thread = threadIdx.x;
    const int chunk =
        args.is_column_fastest ? thread / MIN_TILE_COLUMNS : thread % CHUNKS_PER_K_TILE;
    int64_t block = get_block_index(o);
    const int column =
        (int)divmod_in_place(block, args.padded_column_count / MIN_TILE_COLUMNS) *
            MIN_TILE_COLUMNS +
        (args.is_column_fastest ? thread % MIN_TILE_COLUMNS : thread / CHUNKS_PER_K_TILE);
    const int row = column / 16 * 16 + column % 4 / 2 * 8 + column % 16 / 4 * 2 + column % 2;
    const int plane_count = args.precision == PRECISION_F32 ? 2 : 1;
    chunk_words *destination =
        (chunk_words *)o.data[SLOT_OUT] + (chunk ^ row % 8) +
        (block * plane_count * args.padded_column_count + row) * CHUNKS_PER_K_TILE;

    int64_t tap = divmod_in_place(block, args.k_tile_count) * CHUNKS_PER_K_TILE + chunk;
    const int channel_chunk = (int)divmod_in_place(tap, args.channel_chunk_count);
    chunk_words words = {}, corrections = {};
    if (tap < args.taps.iteration_count && column < args.columns.size) {
        const loop_position source = advance_position(
            locate_iteration(locate_iteration(loop_position{}, args.batches, block), args.taps,
                             tap),
            args.columns, column);
        words = gather_chunk<Bits>(o, SLOT_B, source.offset[SLOT_B], args.channels, channel_chunk);
    }
    if (sizeof(Bits) == sizeof(float)) {
        UNROLL
        for (int i = 0; i < 4; i++) {
            const split_value w = split_any(__uint_as_float(words.element[i]));
            words.element[i] = w.high;
            corrections.element[i] = pack_bf16x2(w.low, w.whole);
        }
    }
    *destination = words;
    if (plane_count == 2)
        destination[(int64_t)args.padded_column_count * CHUNKS_PER_K_TILE] = corrections;
}

/* Makes the channels contiguous, and pads them to whole chunks. */
template <class Bits> DEVICE void pack_input(const pack_input_arguments &args)
{
    const operands &o = args.operands;
    const int64_t index = get_block_index(o) * BLOCK_THREADS + threadIdx.x;
    if (index >= args.threads.iteration_count)
        return;
    const loop_position p = locate_iteration(loop_position{}, args.threads, index);
    chunk_words chunks[PACK_INPUT_CHUNKS];
    UNROLL
    for (int i = 0; i < PACK_INPUT_CHUNKS; i++)
        chunks[i] =
            gather_chunk<Bits>(o, SLOT_A, p.offset[SLOT_A], args.channels, p.coordinate[0] + i);
    UNROLL
    for (int i = 0; i < PACK_INPUT_CHUNKS; i++)
        if (p.coordinate[0] + i < args.channel_chunk_count)
            ((chunk_words *)o.data[SLOT_OUT])[p.offset[SLOT_OUT] + i] = chunks[i];
}
