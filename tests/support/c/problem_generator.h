/* Generates random valid layers. They come in families, so that specialised solvers are covered
 * too. */
#ifndef TESTS_SUPPORT_C_PROBLEM_GENERATOR_H
#define TESTS_SUPPORT_C_PROBLEM_GENERATOR_H

#include "tests/support/c/layer_spec.h"
#include "tests/support/c/random.h"

/* Returns the name of family `index`, or nullptr if `index` is past the last. */
const char *get_family_name(int index);

/* Returns a layer of at most `budget` multiply-adds from `family`, or from any family if that is
 * nullptr. */
struct layer_spec generate_layer(struct random *random, const char *family, double budget);

/* Returns layer `index` of the sequence for `seed`, and makes it the failure context. */
struct layer_spec generate_indexed_layer(uint64_t seed, int index, double budget);

#endif
