/* Packs operand B, of any type and strides, into the panels that the microkernel reads. */
#ifndef ENGINE_CPU_GEMM_PACK_B_H
#define ENGINE_CPU_GEMM_PACK_B_H

#include "engine/cpu/gemm/microkernel.h"
#include "engine/shape/problem.h"

#define pack_panel ISA_NAME(pack_panel)
#define estimate_pack_ns ISA_NAME(estimate_pack_ns)
#define im2col_pack_panel ISA_NAME(im2col_pack_panel)
#define estimate_im2col_ns ISA_NAME(estimate_im2col_ns)

#define TAP_AXES 3

/* The layout of B. K covers the taps in C order, and within each tap the axis `inner_k`. Each tap
 * is padded with zeros to complete K-packs. */
struct panel_source {
    enum dtype dtype;
    struct axis batch, column, tap[TAP_AXES], inner_k;
    /* If set, B is the im2col matrix of this convolution's x, and only the sizes above apply. */
    const struct problem *im2col_problem;
};

/* Returns the bytes in a row of a panel, which is padded to full vectors. Only the last panel of a
 * matrix can be narrower than PANEL_COLUMNS. */
static inline int64_t get_panel_row_bytes(int64_t column_count)
{
    return round_up(column_count, LANES) * K_PACK_BYTES;
}

/* Packs rows `begin` to `end`, counted in K-packs, of up to PANEL_COLUMNS columns of `matrix` into
 * `panel`. */
void pack_panel(const struct panel_source *source, enum k_pack_format format, const void *matrix,
                int64_t first_column, int64_t column_count, int64_t begin, int64_t end,
                void *panel);

/* Returns one core's time to pack one element. */
double estimate_pack_ns(const struct panel_source *source);

enum { IM2COL_MAX_ROWS = 2048, IM2COL_MAX_STRIDE = 8 };

/* Implement pack_panel and estimate_pack_ns for an im2col source, in im2col.c. Rows of x must be
 * contiguous float32. */
void im2col_pack_panel(const struct problem *p, const float *image, int64_t first_column,
                       int64_t column_count, int64_t begin, int64_t end, float *panel);
double estimate_im2col_ns(const struct problem *p);

#endif
