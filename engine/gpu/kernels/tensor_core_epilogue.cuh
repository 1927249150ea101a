/* Moves a tensor-core thread's sums between registers and the bias, residual and output.
 *
 * A thread holds two rows, 8 apart. In each it has a quad of four adjacent columns out of every 16.
 */
#ifndef ENGINE_GPU_KERNELS_TENSOR_CORE_EPILOGUE_CUH
#define ENGINE_GPU_KERNELS_TENSOR_CORE_EPILOGUE_CUH

#include "engine/gpu/kernels/load_store.cuh"

/* Returns `dividend` / `divisor`, and sets `remainder`. */
DEVICE int divide(int dividend, const fast_divisor &divisor, int &remainder)
{
    const int quotient = (int)((uint64_t)(uint32_t)dividend * divisor.multiplier >> divisor.shift);
    remainder = dividend - quotient * divisor.divisor;
    return quotient;
}

/* Calls visit(loop, digit) for each digit of `index`. */
template <class Visit>
DEVICE void visit_digits(const tensor_core_loop_nest &nest, int index, Visit visit)
{
    UNROLL
    for (int i = 0; i < MAX_TENSOR_CORE_LOOPS; i++) {
        if (i > 0 && i == nest.rank)
            break;
        int digit;
        index = divide(index, nest.loop[i].size, digit);
        visit(nest.loop[i], digit);
    }
}

/* `Element` is the input's type. Each operand here has that type or float. */
template <class Element, int TILE_COLUMNS> struct tensor_core_epilogue {
    static constexpr int QUAD_COUNT = TILE_COLUMNS / 16, SUM_COUNT = TILE_COLUMNS / 2;
    typedef float sums[SUM_COUNT];

    const tensor_core_arguments &args;
    int batch, row, column; /* of the thread's first sum */

    static DEVICE constexpr int get_sum_index(int half, int quad, int element)
    {
        return quad * 8 + element / 2 * 4 + half * 2 + element % 2;
    }

    template <int SLOT> static DEVICE int64_t get_stride(const tensor_core_loop &loop)
    {
        return SLOT == SLOT_BIAS       ? loop.bias_stride
               : SLOT == SLOT_RESIDUAL ? loop.residual_stride
                                       : loop.output_stride;
    }

    /* Calls access(vector, quad, first_element) for each of the row's vectors inside the operand.
     */
    template <int SLOT, class Type, class Access>
    DEVICE void access_row_as(int half, Access access) const
    {
        int64_t offset = column * get_stride<SLOT>(args.columns);
        const auto add_digit = [&](const tensor_core_loop &loop, int digit) {
            offset += digit * get_stride<SLOT>(loop);
        };
        visit_digits(args.batches, batch, add_digit);
        if (SLOT != SLOT_BIAS)
            visit_digits(args.rows, row + 8 * half, add_digit);
        Type *first = (Type *)args.operands.data[SLOT] + offset;
        const int column_count =
            row + 8 * half < args.row_count ? args.columns.size.divisor - column : 0;
        if (args.is_vectorized) {
            UNROLL
            for (int quad = 0; quad < QUAD_COUNT; quad++)
                if (16 * quad < column_count)
                    access(*(vector_of<Type, 4> *)(first + 16 * quad), quad, 0);
            return;
        }
        UNROLL
        for (int i = 0; i < 4 * QUAD_COUNT; i++) {
            const int step = i / 4 * 16 + i % 4;
            if (step < column_count)
                access(*(vector_of<Type, 1> *)(first + step * get_stride<SLOT>(args.columns)),
                       i / 4, i % 4);
        }
    }

    template <int SLOT, class Access> DEVICE void access_row(int half, Access access) const
    {
        if (sizeof(Element) == sizeof(float) || args.operands.dtype[SLOT] == DTYPE_F32)
            access_row_as<SLOT, float>(half, access);
        else
            access_row_as<SLOT, Element>(half, access);
    }

    /* Sets the sums of row `half` that the operand has, and leaves the others. */
    template <int SLOT> DEVICE void load_row(int half, sums &values) const
    {
        access_row<SLOT>(half, [&](auto vector, int quad, int first_element) {
            UNROLL
            for (int i = 0; i < (int)(sizeof vector / sizeof vector.element[0]); i++)
                values[get_sum_index(half, quad, first_element + i)] = widen(vector.element[i]);
        });
    }

    DEVICE void load_residual(sums &values) const
    {
        UNROLL
        for (int half = 0; half < 2; half++)
            load_row<SLOT_RESIDUAL>(half, values);
    }

    DEVICE void add_bias(sums &values) const
    {
        sums bias = {};
        load_row<SLOT_BIAS>(0, bias);
        UNROLL
        for (int i = 0; i < SUM_COUNT; i++)
            values[i] += bias[get_sum_index(0, i / 8, i % 8 / 4 * 2 + i % 2)];
    }

    DEVICE void apply_activation(sums &values) const
    {
        const activation &a = args.operands.activation;
        if (a.kind == ACTIVATION_RELU || a.kind == ACTIVATION_CLAMP) {
            const float low = a.kind == ACTIVATION_RELU ? 0 : a.alpha;
            const float high = a.kind == ACTIVATION_RELU ? INFINITY : a.beta;
            UNROLL
            for (int i = 0; i < SUM_COUNT; i++)
                values[i] = clamp(values[i], low, high);
        } else if (a.kind != ACTIVATION_NONE) {
            /* Registers cannot be indexed, so they rotate through a loop of short code. */
            constexpr int STEP = 8;
            NO_UNROLL
            for (int first = 0; first < SUM_COUNT; first += STEP) {
                float results[STEP];
                UNROLL
                for (int i = 0; i < STEP; i++)
                    results[i] = evaluate_activation(values[i], a.kind, a.alpha, a.beta);
                UNROLL
                for (int i = 0; i < SUM_COUNT; i++)
                    values[i] = i + STEP < SUM_COUNT ? values[i + STEP] : results[i % STEP];
            }
        }
    }

    DEVICE void store_output(sums &values) const
    {
        if (args.operands.dtype[SLOT_BIAS] != DTYPE_NONE)
            add_bias(values);
        apply_activation(values);
        UNROLL
        for (int half = 0; half < 2; half++) {
            access_row<SLOT_OUT>(half, [&](auto &destination, int quad, int first_element) {
                auto vector = decltype(get_value_type(destination)){};
                UNROLL
                for (int i = 0; i < (int)(sizeof vector / sizeof vector.element[0]); i++)
                    narrow(values[get_sum_index(half, quad, first_element + i)], vector.element[i]);
                destination = vector;
            });
        }
    }

    /* Only declared: decltype of a call strips the reference. */
    template <class Type> static DEVICE Type get_value_type(const Type &);
};

#endif
