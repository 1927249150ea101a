#include "tests/bench/engine_run.h"

#include <math.h>
#include <stdlib.h>

#include "engine/planner.h"
#include "tests/bench/measure.h"
#include "tests/support/c/assertions.h"

int list_layout_variants(const struct layer_spec *layer, struct layer_spec *variants)
{
    bool has_full_blocks =
        layer->x.size[1] % 4 == 0 && layer_get_shape(layer, ROLE_Y).size[1] % 4 == 0;
    bool has_layouts = layer->operation != OPERATION_MATMUL;
    bool is_any_layout = layer->layout == LAYOUT_ANY;
    int count = 0;
    for (enum layout layout = LAYOUT_NCHW; layout <= LAYOUT_NCHW4; layout++) {
        /* Only int8 has dedicated kernels for NCHW4. */
        bool is_candidate = layout != LAYOUT_NCHW4 || (has_full_blocks && layer->dtype == DTYPE_I8);
        if (has_layouts ? !(is_any_layout ? is_candidate : layout == layer->layout) : count)
            continue;
        variants[count] = *layer;
        variants[count++].layout = layout;
        if (is_any_layout && layout == LAYOUT_NHWC && layer_get_role(layer, SLOT_OUT) == ROLE_W) {
            for (enum filter_layout order = FILTER_LAYOUT_OHWI; order <= FILTER_LAYOUT_HWIO;
                 order++) {
                variants[count] = variants[count - 1];
                variants[count++].filter_layout = order;
            }
        }
    }
    return count;
}

void engine_run_create(struct engine_run *run, const struct layer_spec *layer,
                       struct device *device)
{
    *run = (struct engine_run){};
    test_case_create(&run->test_case, layer, device);
    run->reference = reference_create(layer, run->test_case.operand, CHECK_MULTIPLY_ADDS);
}

void engine_run_destroy(struct engine_run *run)
{
    if (run->plan)
        plan_release(run->plan);
    reference_destroy(&run->reference);
    test_case_destroy(&run->test_case);
    for (int i = 0; i < run->copy_count; i++)
        test_case_destroy(&run->copies[i]);
    free(run->copies);
    *run = (struct engine_run){};
}

static void run_once(void *context)
{
    struct engine_run *run = context;
    run->copy_index = run->copy_index < run->copy_count ? run->copy_index + 1 : 0;
    test_case_run(run->copy_index ? &run->copies[run->copy_index - 1] : &run->test_case, run->plan);
}

/* Each copy packs its weights in its first run. */
static void run_each_copy(struct engine_run *run)
{
    for (int i = 0; i <= run->copy_count && run->copy_count; i++)
        run_once(run);
}

void engine_run_set_plan(struct engine_run *run, struct plan *plan)
{
    if (run->plan)
        plan_release(run->plan);
    run->plan = plan_retain(plan);
    const struct operand *out = &run->test_case.operand[SLOT_OUT];
    operand_poison(out);
    test_case_run(&run->test_case, plan);
    run->mismatch = reference_find_mismatch(&run->reference, out, 1);
    run_each_copy(run);
}

void engine_run_create_copies(struct engine_run *run, int cold_mib, struct device *device)
{
    run->cold_mib = cold_mib;
    run->copy_count = compute_copy_count(&run->test_case.layer, cold_mib) - 1;
    run->copies = allocate_zeroed(run->copy_count + 1, sizeof *run->copies);
    for (int i = 0; i < run->copy_count; i++)
        test_case_create(&run->copies[i], &run->test_case.layer, device);
    run_each_copy(run);
}

double engine_run_time_ns(struct engine_run *run, double seconds)
{
    return measure_median_ns(run_once, run, seconds);
}

bool engine_run_create_fastest(struct engine_run *run, const struct layer_spec *layer,
                               struct device *device, const struct plan_options *options)
{
    struct layer_spec variants[MAX_VARIANTS];
    int count = list_layout_variants(layer, variants);
    double best_ns = INFINITY;
    *run = (struct engine_run){};
    for (int i = 0; i < count && !run->mismatch; i++) {
        struct engine_run next;
        struct plan *plan;
        struct error error;
        engine_run_create(&next, &variants[i], device);
        double ns = INFINITY;
        if (planner_get_plan(device, &next.test_case.problem, options, &plan, &error) == CONVD_OK) {
            engine_run_set_plan(&next, plan);
            plan_release(plan);
            ns = count > 1 && !next.mismatch ? engine_run_time_ns(&next, SELECTION_SECONDS) : 0;
        }
        if (ns < best_ns) {
            struct engine_run slower = *run;
            *run = next;
            next = slower;
            best_ns = ns;
        }
        engine_run_destroy(&next);
    }
    return run->plan != nullptr;
}
