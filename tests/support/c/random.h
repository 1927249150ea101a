/* Seeded random numbers (SplitMix64), the same on every machine. */
#ifndef TESTS_SUPPORT_C_RANDOM_H
#define TESTS_SUPPORT_C_RANDOM_H

#include <stdint.h>

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

struct random {
    uint64_t state;
};

static inline uint64_t random_bits(struct random *random)
{
    uint64_t bits = random->state += UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* Returns a generator for `stream`, independent of the other streams of `seed`. */
static inline struct random random_stream(uint64_t seed, uint64_t stream)
{
    struct random mixer = {seed};
    mixer.state = random_bits(&mixer) ^ stream;
    return (struct random){random_bits(&mixer)};
}

/* Returns an integer from `low` to `high`, inclusive. */
static inline int64_t random_between(struct random *random, int64_t low, int64_t high)
{
    return low + (int64_t)(random_bits(random) % (uint64_t)(high - low + 1));
}

static inline double random_real(struct random *random, double low, double high)
{
    return low + (high - low) * ((double)(random_bits(random) >> 11) * 0x1p-53);
}

/* Returns true with probability 1 / `odds`. */
static inline bool random_one_in(struct random *random, int64_t odds)
{
    return random_between(random, 1, odds) == 1;
}

/* Evaluates to a random one of the integer arguments. Repeat an argument to raise its probability.
 */
#define RANDOM_CHOICE(random, ...)                                                                 \
    ((const int64_t[]){                                                                            \
        __VA_ARGS__}[random_between(random, 0, COUNT_OF(((const int64_t[]){__VA_ARGS__})) - 1)])

/* Fills `order` with a random permutation of 0 to `count` - 1. */
static inline void random_permute(struct random *random, int64_t *order, int64_t count)
{
    for (int64_t i = 0; i < count; i++) {
        int64_t other = random_between(random, 0, i);
        order[i] = other == i ? i : order[other];
        order[other] = i;
    }
}

#endif
