/* SIMD versions of the common instructions of an expression, on 4-byte registers.
 * scalar_functions.h defines their results; transcendental functions may differ by a few ulp. */
#ifndef ENGINE_CPU_OPS_VECTOR_INSTRUCTIONS_H
#define ENGINE_CPU_OPS_VECTOR_INSTRUCTIONS_H

#include "engine/cpu/scalar_loops.h"
#include "engine/cpu/simd/simd.h"

#define evaluate_vectors ISA_NAME(evaluate_vectors)

/* Applies `instruction` to `vector_count` vectors of each of the three operands, which must all be
 * readable. Returns false, and writes nothing, if the instruction has no SIMD version.
 *
 * A floating-point AUX_OP_MULTIPLY with three operands is a superinstruction: a * b + c with two
 * roundings, and then a ReLU if `activation` is set. */
bool evaluate_vectors(const struct instruction *instruction,
                      const struct register_array operands[MAX_INSTRUCTION_OPERANDS],
                      float *results, int64_t vector_count);

#endif
