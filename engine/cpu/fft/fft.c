#include "engine/cpu/fft/fft.h"

#include <complex.h>
#include <math.h>
#include <stdlib.h>

#include "engine/shape/view.h"

typedef struct complex_vector cv;

/* DOUBLE_LANES transforms in parallel: point i is re[i * step] and re[i * step + im]. */
struct points {
    vd *re;
    int64_t im, step, count;
};

KERNEL cv load_complex(const vd *address, int64_t im)
{
    return (cv){address[0], address[im]};
}

KERNEL void store_complex(vd *address, int64_t im, cv value)
{
    address[0] = value.re;
    address[im] = value.im;
}

KERNEL cv complex_subtract(cv a, cv b)
{
    return (cv){a.re - b.re, a.im - b.im};
}

/* Returns a + ib if `plus`, and otherwise a - ib. */
KERNEL cv complex_add_rotated(cv a, cv b, bool plus)
{
    return plus ? (cv){a.re - b.im, a.im + b.re} : (cv){a.re + b.im, a.im - b.re};
}

/* Computes two levels of decimation in frequency, or their inverse. `w` is nullptr if all twiddle
 * factors are 1. */
KERNEL void compute_butterfly(vd *address, int64_t im, int64_t distance, const cv *w, bool inverse)
{
    cv v[4];
    UNROLLED_FOR (int i = 0; i < 4; i++) {
        v[i] = load_complex(address + i * distance, im);
        if (inverse && w && i > 0)
            v[i] = complex_multiply(v[i], w[i - 1], true);
    }
    /* Swap the middle two frequencies, which leaves them in bit-reversed order. */
    const int partner = inverse ? 1 : 2, other = inverse ? 2 : 1;
    const cv sum0 = complex_add(v[0], v[partner]), sum1 = complex_add(v[other], v[3]);
    const cv difference0 = complex_subtract(v[0], v[partner]),
             difference1 = complex_subtract(v[other], v[3]);
    v[0] = complex_add(sum0, sum1);
    v[other] = complex_subtract(sum0, sum1);
    v[partner] = complex_add_rotated(difference0, difference1, inverse);
    v[3] = complex_add_rotated(difference0, difference1, !inverse);
    UNROLLED_FOR (int i = 0; i < 4; i++)
        store_complex(address + i * distance, im,
                      !inverse && w && i > 0 ? complex_multiply(v[i], w[i - 1], false) : v[i]);
}

KERNEL cv get_root(const struct fourier *f, int64_t index)
{
    return (cv){vd_splat(f->roots[index][0]), vd_splat(f->roots[index][1])};
}

/* Computes the butterflies within each block of `length` points. */
KERNEL void run_butterfly_pass(const struct fourier *f, struct points p, int64_t length,
                               bool inverse)
{
    vd *const end = p.re + p.count * p.step;
    if (length == 2) {
        for (vd *address = p.re; address < end; address += 2 * p.step) {
            const cv a = load_complex(address, p.im), b = load_complex(address + p.step, p.im);
            store_complex(address, p.im, complex_add(a, b));
            store_complex(address + p.step, p.im, complex_subtract(a, b));
        }
        return;
    }
    const int64_t distance = length / 4 * p.step,
                  root_step = f->root_count >> __builtin_ctzll((uint64_t)length);
    for (vd *address = p.re; address < end; address += 4 * distance)
        compute_butterfly(address, p.im, distance, nullptr, inverse);
    for (int64_t j = 1; j < length / 4; j++) {
        const cv w[3] = {get_root(f, 2 * j * root_step), get_root(f, j * root_step),
                         get_root(f, 3 * j * root_step)};
        for (vd *address = p.re + j * p.step; address < end; address += 4 * distance)
            compute_butterfly(address, p.im, distance, w, inverse);
    }
}

static void transform_forward(const struct fourier *f, struct points p)
{
    for (int64_t length = p.count; length > 1; length /= 4)
        run_butterfly_pass(f, p, length, false);
}

static void transform_inverse(const struct fourier *f, struct points p)
{
    for (int64_t length = __builtin_ctzll((uint64_t)p.count) % 2 ? 2 : 4; length <= p.count;
         length *= 4)
        run_butterfly_pass(f, p, length, true);
}

static struct points get_tile_columns(const struct fourier *f, vd *tile, int64_t column)
{
    return (struct points){tile + column / DOUBLE_LANES, f->columns / DOUBLE_LANES,
                           fourier_get_pitch(f), f->rows};
}

static struct points get_spectrum_rows(const struct fourier *f, cv *spectrum, int64_t row)
{
    return (struct points){&spectrum[row / DOUBLE_LANES * f->columns].re, 1, 2, f->columns};
}

KERNEL void transpose(vd *destination, int64_t to_step, const vd *source, int64_t from_step)
{
    vd matrix[DOUBLE_LANES];
    UNROLLED_FOR (int i = 0; i < DOUBLE_LANES; i++, source += from_step) {
        matrix[i] = *source;
        OPAQUE(source);
    }
    vd_transpose(matrix);
    UNROLLED_FOR (int i = 0; i < DOUBLE_LANES; i++, destination += to_step) {
        *destination = matrix[i];
        OPAQUE(destination);
    }
}

KERNEL void apply_twiddles(const struct fourier *f, struct points p, int64_t column, bool inverse)
{
    const cv *w = f->twiddles + column / DOUBLE_LANES * f->rows;
    for (int64_t i = 0; i < p.count; i++, p.re += p.step)
        store_complex(p.re, p.im, complex_multiply(load_complex(p.re, p.im), w[i], inverse));
}

void fourier_forward(const struct fourier *f, vd *tile, cv *spectrum)
{
    for (int64_t column = 0; column < f->columns; column += DOUBLE_LANES) {
        const struct points p = get_tile_columns(f, tile, column);
        transform_forward(f, p);
        if (f->twiddles)
            apply_twiddles(f, p, column, false);
    }
    for (int64_t row = 0; row < f->rows; row += DOUBLE_LANES) {
        const struct points destination = get_spectrum_rows(f, spectrum, row);
        for (int64_t column = 0; column < f->columns; column += DOUBLE_LANES) {
            const struct points source = get_tile_columns(f, tile, column);
            for (int64_t part = 0; part < 2; part++)
                transpose(destination.re + 2 * column + part, 2,
                          source.re + row * source.step + part * source.im, source.step);
        }
        transform_forward(f, destination);
    }
}

void fourier_inverse(const struct fourier *f, cv *spectrum, vd *tile)
{
    for (int64_t row = f->rows - DOUBLE_LANES; row >= 0; row -= DOUBLE_LANES) {
        const struct points source = get_spectrum_rows(f, spectrum, row);
        transform_inverse(f, source);
        for (int64_t column = 0; column < f->columns; column += DOUBLE_LANES) {
            const struct points destination = get_tile_columns(f, tile, column);
            for (int64_t part = 0; part < 2; part++)
                transpose(destination.re + row * destination.step + part * destination.im,
                          destination.step, source.re + 2 * column + part, 2);
        }
    }
    for (int64_t column = 0; column < f->columns; column += DOUBLE_LANES) {
        const struct points p = get_tile_columns(f, tile, column);
        if (f->twiddles)
            apply_twiddles(f, p, column, true);
        transform_inverse(f, p);
    }
}

static int64_t reverse_bits(int64_t index, int64_t count)
{
    int64_t reversed = 0;
    for (; count > 1; count /= 2, index /= 2)
        reversed = 2 * reversed + index % 2;
    return reversed;
}

static double complex compute_root_of_unity(int64_t power, int64_t order)
{
    return cexp(-2 * M_PI * I * (double)power / (double)order);
}

bool fourier_create(struct fourier *f, bool is_folded)
{
    f->root_count = max64(f->rows, f->columns);
    f->roots = calloc((size_t)f->root_count, sizeof *f->roots);
    f->twiddles =
        is_folded ? aligned_alloc(sizeof(vd), (size_t)fourier_get_spectrum_length(f) * sizeof(cv))
                  : nullptr;
    if (!f->roots || (is_folded && !f->twiddles))
        return false;
    for (int64_t i = 0; i < f->root_count; i++) {
        const double complex w = compute_root_of_unity(i, f->root_count);
        f->roots[i][0] = creal(w);
        f->roots[i][1] = cimag(w);
    }
    if (!is_folded)
        return true;
    /* Each twiddle factor is the product of two exact roots, because a recurrence would accumulate
     * errors. */
    const int64_t fine_count = min64(f->rows, f->columns);
    double complex *fine_roots = calloc((size_t)fine_count, sizeof *fine_roots);
    if (!fine_roots)
        return false;
    for (int64_t i = 0; i < fine_count; i++)
        fine_roots[i] = compute_root_of_unity(i, f->rows * f->columns);
    const int shift = __builtin_ctzll((uint64_t)fine_count);
    for (int64_t row = 0; row < f->rows; row++) {
        const int64_t step = reverse_bits(row, f->rows);
        for (int64_t column = 0, power = 0; column < f->columns; column++, power += step) {
            const double *coarse = f->roots[power >> shift];
            const double complex w =
                (coarse[0] + coarse[1] * I) * fine_roots[power & (fine_count - 1)];
            cv *destination = &f->twiddles[column / DOUBLE_LANES * f->rows + row];
            destination->re[column % DOUBLE_LANES] = creal(w);
            destination->im[column % DOUBLE_LANES] = cimag(w);
        }
    }
    free(fine_roots);
    return true;
}

void fourier_destroy(struct fourier *f)
{
    free(f->roots);
    free(f->twiddles);
}
