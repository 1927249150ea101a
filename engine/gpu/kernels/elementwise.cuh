/* The kernels that evaluate an expression. A thread of the vector kernel computes VECTOR_WIDTH
 * adjacent elements of at most 4 bytes, and one of the scalar kernel one element of any type. */
#include "engine/gpu/kernels/load_store.cuh"

#define SCALAR_FUNCTION DEVICE
#define WIDEN_F16(bits) widen(f16{bits})
#define ROUND_TO_F16(value) round_to_f16(value).bits
#define ROUND_TO_BF16(value) round_to_bf16(value).bits
#include "engine/cpu/scalar_functions.h"

template <int WIDTH> struct register_type {
    typedef uint32_t type;
};

template <> struct register_type<1> {
    typedef uint64_t type;
};

template <int WIDTH> struct registers {
    typename register_type<WIDTH>::type lane[WIDTH];
};

template <class Element, int WIDTH>
DEVICE registers<WIDTH> load_bits(const void *data, int64_t offset, bool is_broadcast)
{
    const Element *address = (const Element *)data + offset;
    vector_of<Element, WIDTH> elements;
    if (is_broadcast) {
        UNROLL
        for (int i = 0; i < WIDTH; i++)
            elements.element[i] = *address;
    } else {
        elements = *(const vector_of<Element, WIDTH> *)address;
    }
    registers<WIDTH> bits;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        bits.lane[i] = elements.element[i];
    return bits;
}

template <class Element, int WIDTH>
DEVICE void store_bits(void *data, int64_t offset, const registers<WIDTH> &bits)
{
    vector_of<Element, WIDTH> elements;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        elements.element[i] = (Element)bits.lane[i];
    *(vector_of<Element, WIDTH> *)((Element *)data + offset) = elements;
}

/* Loads the elements of input `slot`, without converting them. */
template <int WIDTH>
DEVICE registers<WIDTH> load_input(const map_arguments &args, const loop_position &p, int slot)
{
    /* A constant index keeps `p` in registers. */
    int64_t offset = 0;
    UNROLL
    for (int i = SLOT_A; i < SLOT_OUT; i++)
        offset = i == slot ? p.offset[i] : offset;
    const void *data = args.operands.data[slot];
    const bool is_broadcast = !args.outputs.loop[0].stride[slot];
    const int size = args.element_size[slot];
    if (WIDTH == 1 && size == 8)
        return load_bits<typename register_type<WIDTH>::type, WIDTH>(data, offset, is_broadcast);
    return size == 4   ? load_bits<uint32_t, WIDTH>(data, offset, is_broadcast)
           : size == 2 ? load_bits<uint16_t, WIDTH>(data, offset, is_broadcast)
                       : load_bits<uint8_t, WIDTH>(data, offset, is_broadcast);
}

template <int WIDTH>
DEVICE void store_output(const map_arguments &args, int64_t offset, const registers<WIDTH> &bits)
{
    void *data = args.operands.data[SLOT_OUT];
    const int size = args.element_size[SLOT_OUT];
    if (WIDTH == 1 && size == 8)
        store_bits<typename register_type<WIDTH>::type>(data, offset, bits);
    else if (size == 4)
        store_bits<uint32_t>(data, offset, bits);
    else if (size == 2)
        store_bits<uint16_t>(data, offset, bits);
    else
        store_bits<uint8_t>(data, offset, bits);
}

DEVICE_OUT_OF_LINE uint64_t call_instruction(instruction operation, uint64_t a, uint64_t b,
                                             uint64_t c)
{
    return evaluate_instruction(operation, a, b, c);
}

/* Inlines the float32 instruction FUNCTION for all lanes, if `operation` is that. */
template <int FUNCTION, int ACTIVATION = ACTIVATION_NONE, int WIDTH>
DEVICE bool try_inline(instruction operation, const registers<WIDTH> *inputs,
                       registers<WIDTH> &result)
{
    if (operation.function != FUNCTION || operation.activation != ACTIVATION)
        return false;
    operation.function = FUNCTION;
    operation.activation = ACTIVATION;
    operation.dtype = DTYPE_F32;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        result.lane[i] = evaluate_instruction(operation, inputs[0].lane[i], inputs[1].lane[i],
                                              inputs[2].lane[i]);
    return true;
}

template <int WIDTH>
DEVICE registers<WIDTH> run_instruction(const instruction &operation,
                                        const registers<WIDTH> *inputs)
{
    registers<WIDTH> result;
    if (is_held_as_float(operation.dtype) &&
        (try_inline<AUX_OP_ADD>(operation, inputs, result) ||
         try_inline<AUX_OP_MULTIPLY>(operation, inputs, result) ||
         try_inline<AUX_OP_ACTIVATION, ACTIVATION_RELU>(operation, inputs, result) ||
         try_inline<AUX_OP_SUBTRACT>(operation, inputs, result) ||
         try_inline<AUX_OP_DIVIDE>(operation, inputs, result) ||
         try_inline<AUX_OP_MAXIMUM>(operation, inputs, result) ||
         try_inline<AUX_OP_MINIMUM>(operation, inputs, result) ||
         try_inline<AUX_OP_WHERE>(operation, inputs, result)))
        return result;
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        result.lane[i] =
            call_instruction(operation, inputs[0].lane[i], inputs[1].lane[i], inputs[2].lane[i]);
    return result;
}

template <int WIDTH> DEVICE void map_elements(const map_arguments &args)
{
    const int64_t index = get_block_index(args.operands) * BLOCK_THREADS + threadIdx.x;
    if (index >= args.outputs.iteration_count)
        return;
    const loop_position p = locate_iteration(loop_position{}, args.outputs, index);
    if (!args.expression.instruction_count) {
        store_output(args, p.offset[SLOT_OUT], load_input<WIDTH>(args, p, SLOT_A));
        return;
    }
    /* `saved` is in local memory, which a chain without branches never accesses. */
    registers<WIDTH> result = {}, saved[MAX_INSTRUCTIONS];
    NO_UNROLL
    for (int step = 0; step < args.expression.instruction_count; step++) {
        const instruction &operation = args.expression.instructions[step];
        registers<WIDTH> inputs[MAX_INSTRUCTION_OPERANDS] = {};
        UNROLL
        for (int j = 0; j < MAX_INSTRUCTION_OPERANDS; j++) {
            const int operand = operation.operand[j];
            int dtype = operation.dtype;
            if (j >= operation.operand_count)
                continue;
            if (operand < FIRST_RESULT) {
                inputs[j] = load_input<WIDTH>(args, p, operand);
                dtype = args.operands.dtype[operand];
            } else if (operand == OPERAND_IMMEDIATE) {
                UNROLL
                for (int i = 0; i < WIDTH; i++)
                    inputs[j].lane[i] = operation.immediate;
            } else {
                inputs[j] = result;
                if (operand != FIRST_RESULT + step - 1)
                    inputs[j] = saved[operand - FIRST_RESULT];
                continue;
            }
            UNROLL
            for (int i = 0; i < WIDTH; i++)
                if (dtype != DTYPE_F32)
                    inputs[j].lane[i] = widen_element(dtype, inputs[j].lane[i]);
        }
        result = run_instruction(operation, inputs);
        if (args.saved_results >> step & 1)
            saved[step] = result;
    }
    UNROLL
    for (int i = 0; i < WIDTH; i++)
        result.lane[i] = narrow_register(args.operands.dtype[SLOT_OUT], result.lane[i]);
    store_output(args, p.offset[SLOT_OUT], result);
}
