/* Complex Fourier transforms in double precision of a tile of `rows` by `columns`, which are powers
 * of two and at least LANES.
 *
 * Every butterfly works on full vectors: first down the columns and then, transposed, along the
 * rows. A 1D signal is folded into a tile in row-major order, and needs only twiddle factors
 * between the two steps. Spectra stay in the butterflies' output order, which does not affect a
 * pointwise product. */
#ifndef ENGINE_CPU_FFT_FFT_H
#define ENGINE_CPU_FFT_FFT_H

#include "engine/cpu/simd/double_vector.h"

struct complex_vector {
    vd re, im;
};

struct fourier {
    int64_t rows, columns;
    int64_t root_count;
    double (*roots)[2];
    struct complex_vector *twiddles; /* of a folded signal, or nullptr */
};

/* Returns the row pitch of a tile in vectors. A row holds its real parts, its imaginary parts, and
 * padding that maps the rows to different cache sets. */
static inline int64_t fourier_get_pitch(const struct fourier *f)
{
    return 2 * (f->columns / DOUBLE_LANES + 1);
}

/* Returns the length of a spectrum in complex vectors. */
static inline int64_t fourier_get_spectrum_length(const struct fourier *f)
{
    return f->rows * f->columns / DOUBLE_LANES;
}

/* Returns the length, in complex vectors, of a buffer that a spectrum and a tile share. It starts
 * with the spectrum, so that a transform overwrites only rows that it has read. */
static inline int64_t fourier_get_buffer_length(const struct fourier *f)
{
    return f->columns + f->rows * fourier_get_pitch(f) / 2;
}

static inline vd *fourier_get_tile(const struct fourier *f, struct complex_vector *buffer)
{
    return &buffer[f->columns].re;
}

/* Allocates and fills the tables for `f->rows` and `f->columns`. Returns false if memory is
 * exhausted. Call fourier_destroy in either case. */
#define fourier_create ISA_NAME(fourier_create)
#define fourier_destroy ISA_NAME(fourier_destroy)
[[nodiscard]] bool fourier_create(struct fourier *f, bool is_folded);
void fourier_destroy(struct fourier *f);

/* Transform between `tile` and `spectrum`, overwriting the input. The inverse is not scaled. */
#define fourier_forward ISA_NAME(fourier_forward)
#define fourier_inverse ISA_NAME(fourier_inverse)
void fourier_forward(const struct fourier *f, vd *tile, struct complex_vector *spectrum);
void fourier_inverse(const struct fourier *f, struct complex_vector *spectrum, vd *tile);

/* Returns a * b, or a times the conjugate of b if `conjugate`. */
KERNEL struct complex_vector complex_multiply(struct complex_vector a, struct complex_vector b,
                                              bool conjugate)
{
    if (conjugate)
        return (struct complex_vector){a.re * b.re + a.im * b.im, a.im * b.re - a.re * b.im};
    return (struct complex_vector){a.re * b.re - a.im * b.im, a.im * b.re + a.re * b.im};
}

KERNEL struct complex_vector complex_add(struct complex_vector a, struct complex_vector b)
{
    return (struct complex_vector){a.re + b.re, a.im + b.im};
}

#endif
