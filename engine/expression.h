/* Defines the expression that an elementwise layer computes: a short program in static single
 * assignment form, over up to four inputs and immediates. */
#ifndef ENGINE_EXPRESSION_H
#define ENGINE_EXPRESSION_H

#include "engine/shape/problem.h"

enum { MAX_INSTRUCTIONS = 24, MAX_INSTRUCTION_OPERANDS = 3 };

/* An operand is an input's slot, FIRST_RESULT plus the index of an earlier instruction, or
 * OPERAND_IMMEDIATE. */
enum { FIRST_RESULT = SLOT_OUT, OPERAND_IMMEDIATE = FIRST_RESULT + MAX_INSTRUCTIONS };

struct instruction {
    uint8_t function;     /* an enum aux_op_function */
    uint8_t dtype;        /* of the operands, except the bool condition of AUX_OP_WHERE */
    uint8_t result_dtype; /* differs from `dtype` only for a cast or a predicate */
    uint8_t activation;   /* the enum activation_kind of AUX_OP_ACTIVATION */
    uint8_t operand_count, operand[MAX_INSTRUCTION_OPERANDS];
    union {
        uint64_t immediate; /* an element of type `dtype`, in the low bytes */
        float parameter[2]; /* an activation's alpha and beta */
    };
};

#define IS_COMPARISON(function) ((function) >= AUX_OP_EQUAL && (function) <= AUX_OP_GREATER_EQUAL)

/* The value of an expression is its last result. Without instructions, it is every bit of A. */
struct expression {
    int instruction_count;
    struct instruction instructions[MAX_INSTRUCTIONS];
};

/* Returns a mask with a bit for each instruction whose result is read by an instruction other than
 * the next one. */
static inline uint32_t expression_find_saved_results(const struct expression *expression)
{
    uint32_t saved_results = 0;
    for (int i = 0; i < expression->instruction_count; i++) {
        const struct instruction *instruction = &expression->instructions[i];
        for (int j = 0; j < instruction->operand_count; j++)
            if (instruction->operand[j] >= FIRST_RESULT &&
                instruction->operand[j] < FIRST_RESULT + i - 1)
                saved_results |= 1U << (instruction->operand[j] - FIRST_RESULT);
    }
    return saved_results;
}

#endif
