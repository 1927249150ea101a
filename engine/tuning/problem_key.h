/* Formats the key under which a tuned plan is stored. The text is part of the store's format, which
 * docs/convctl.md describes, so any change requires a new format version. */
#ifndef ENGINE_TUNING_PROBLEM_KEY_H
#define ENGINE_TUNING_PROBLEM_KEY_H

#include "engine/shape/problem.h"

/* Fits three views of MAX_RANK axes, each with three 64-bit integers, and the geometry. */
constexpr int PROBLEM_KEY_SIZE = 2048;

/* Writes the key of `problem` to `key`, which holds PROBLEM_KEY_SIZE bytes. Omits the bias,
 * residual and activation, which cost about the same in every plan. */
void problem_format_key(const struct problem *problem, char *key);

#endif
