#include "engine/cpu/isa_dispatch.h"

#include <string.h>

#include "engine/aux_op.h"
#include "engine/cpu/host_info.h"

#define DECLARE_KERNELS(name)                                                                      \
    extern const struct solver *const cpu_solvers_##name[];                                        \
    extern const struct aux_op_backend cpu_aux_ops_##name
DECLARE_KERNELS(generic);
DECLARE_KERNELS(avx2);
DECLARE_KERNELS(avx512);
DECLARE_KERNELS(neon);
#define KERNELS(name) #name, cpu_solvers_##name, &cpu_aux_ops_##name

/* Lists the instruction sets that are built and that the processor has, the best one last. The
 * peaks are typical and fixed, not measured, so that a restart never changes a plan. */
static int list_available_isas(struct isa *sets)
{
    int count = 0;
#ifdef HAS_GENERIC_KERNELS
    sets[count++] = (struct isa){KERNELS(generic), {.multiply_adds_per_ns = 20}};
#endif
#ifdef HAS_AVX2_KERNELS
    /* Every processor with these has F16C too. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        sets[count++] = (struct isa){KERNELS(avx2), {.multiply_adds_per_ns = 55}};
#endif
#ifdef HAS_AVX512_KERNELS
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        sets[count++] = (struct isa){KERNELS(avx512),
                                     {.multiply_adds_per_ns = 110,
                                      .has_vnni = __builtin_cpu_supports("avx512vnni"),
                                      .has_bf16 = __builtin_cpu_supports("avx512bf16")}};
#endif
#ifdef HAS_NEON_KERNELS
    sets[count++] = (struct isa){KERNELS(neon), {.multiply_adds_per_ns = 30}};
#endif
    return count;
}

/* Returns the rank of an instruction set, or -1 if `name` is unknown. */
static int get_level(const char *name)
{
    static const struct {
        const char *name;
        int level;
    } known[] = {{"generic", 0}, {"neon", 1}, {"avx2", 1}, {"avx512", 2}};
    for (size_t i = 0; i < sizeof known / sizeof *known; i++)
        if (!strcmp(known[i].name, name))
            return known[i].level;
    return -1;
}

enum convd_error isa_select(const char *max_name, struct isa *isa, struct error *error)
{
    max_name = max_name && *max_name ? max_name : "avx512";
    if (get_level(max_name) < 0)
        return error_set(error, CONVD_INVALID_ARGUMENT,
                         "invalid instruction set \"%s\": expected generic, avx2, avx512 or neon",
                         max_name);
    struct isa sets[3];
    int count = list_available_isas(sets);
    while (count && get_level(sets[count - 1].name) > get_level(max_name))
        count--;
    if (!count)
        return error_set(error, CONVD_UNSUPPORTED,
                         "this build has no kernels up to %s that this processor supports: "
                         "configure it with -DCONVD_INSTRUCTION_SETS=all",
                         max_name);
    *isa = sets[count - 1];
    isa->properties.l2_bytes = host_get_l2_bytes();
    return CONVD_OK;
}
