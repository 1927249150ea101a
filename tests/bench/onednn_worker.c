/* Benchmark backend that calls oneDNN 3 directly. Its default formats are not always the fastest,
 * so several are tried. As in the engine, a deconvolution maps to a convolution with x and y
 * swapped. */
#include <dnnl.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/bench/measure.h"
#include "tests/bench/worker.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/reference.h"
#include "tests/support/c/test_case.h"

#define REQUIRE_DNNL(call) REQUIRE((call) == dnnl_success)
constexpr int OPERAND_COUNT = 3;

enum format { FORMAT_ANY, FORMAT_NHWC, FORMAT_BLOCKS_OF_16, FORMAT_BLOCKS_OF_8, FORMAT_PLAIN };

struct primitive_config {
    enum format source, destination; /* of the forward convolution */
    bool widened;                    /* converts to f32 and back within the timed region */
    bool plain_weights;
    bool deconvolution; /* uses the deconvolution primitive instead of the data gradient */
};

struct step {
    dnnl_primitive_t primitive;
    dnnl_exec_arg_t arguments[OPERAND_COUNT];
    int count;
    bool timed;
};

struct candidate {
    struct step steps[OPERAND_COUNT + 1];
    int step_count;
    dnnl_memory_t memories[2 * OPERAND_COUNT];
    int memory_count;
    char description[96];
    struct primitive_config config;
};

static const enum slot slots[OPERAND_COUNT] = {SLOT_A, SLOT_B, SLOT_OUT};
static dnnl_engine_t engine;
static dnnl_stream_t stream;
static struct test_case test_case;
static bool is_any_layout;
static struct candidate best;
/* Copies of the best candidate, each with its own operands, that cold-cache runs cycle through. */
static struct copy {
    struct test_case test_case;
    struct candidate candidate;
} *copies;
static int copy_count, copy_index;

static dnnl_data_type_t get_dnnl_type(enum dtype dtype)
{
    static const dnnl_data_type_t types[DTYPE_COUNT] = {
        [DTYPE_F32] = dnnl_f32, [DTYPE_F16] = dnnl_f16, [DTYPE_BF16] = dnnl_bf16,
        [DTYPE_I8] = dnnl_s8,   [DTYPE_I32] = dnnl_s32,
    };
    return types[dtype];
}

static enum slot find_role_slot(enum role role)
{
    return layer_get_role(&test_case.layer, SLOT_A) == role   ? SLOT_A
           : layer_get_role(&test_case.layer, SLOT_B) == role ? SLOT_B
                                                              : SLOT_OUT;
}

/* Maps `role` between the layer and the primitive that is called. */
static enum role map_role(enum role role, const struct primitive_config *config)
{
    bool swaps = layer_is_deconvolution(&test_case.layer) && !config->deconvolution;
    return !swaps || role == ROLE_W ? role : role == ROLE_X ? ROLE_Y : ROLE_X;
}

/* Returns the descriptor of the operand in `slot`, as the test case stores it. */
static dnnl_memory_desc_t create_user_desc(enum slot slot, const struct primitive_config *config)
{
    const struct layer_spec *layer = &test_case.layer;
    const struct operand *operand = &test_case.operand[slot];
    enum role role = layer_get_role(layer, slot);
    struct shape shape = layer_get_shape(layer, role);
    bool filter = role == ROLE_W && layer_is_convolution(layer);
    int rank = layer_is_convolution(layer) ? shape.rank + (filter && layer->groups > 1)
                                           : (int)max64(layer->x.rank, layer->w.rank);
    int added = rank - shape.rank;
    dnnl_dims_t sizes = {}, strides = {};
    int64_t step = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        sizes[axis] = axis < added ? 1 : shape.size[axis - added];
        strides[axis] = step;
        step *= sizes[axis];
    }
    if (filter && added) {
        sizes[0] = layer->groups;
        sizes[1] /= layer->groups;
        strides[0] = strides[1] * sizes[1];
    }
    if (filter && config->deconvolution) {
        int64_t size = sizes[added], stride = strides[added];
        sizes[added] = sizes[added + 1], strides[added] = strides[added + 1];
        sizes[added + 1] = size, strides[added + 1] = stride;
    }
    if (!filter && layer_is_convolution(layer) && layer->layout == LAYOUT_NHWC)
        for (int axis = 1; axis < rank; axis++)
            strides[axis] = axis == 1 ? 1 : strides[axis] * sizes[1];
    dnnl_memory_desc_t description;
    REQUIRE_DNNL(dnnl_memory_desc_create_with_strides(
        &description, rank, sizes, get_dnnl_type(operand->array.dtype), strides));
    return description;
}

/* Returns the descriptor that the primitive is requested to use for the operand with `role`. */
static dnnl_memory_desc_t create_requested_desc(enum role role,
                                                const struct primitive_config *config)
{
    static const dnnl_format_tag_t tags[][7] = {
        [FORMAT_NHWC] = {[3] = dnnl_acb, dnnl_acdb, dnnl_acdeb},
        [FORMAT_BLOCKS_OF_16] = {[3] = dnnl_aBc16b, dnnl_aBcd16b, dnnl_aBcde16b},
        [FORMAT_BLOCKS_OF_8] = {[3] = dnnl_aBc8b, dnnl_aBcd8b, dnnl_aBcde8b},
        [FORMAT_PLAIN] = {[2] = dnnl_ab, dnnl_abc, dnnl_abcd, dnnl_abcde, dnnl_abcdef},
    };
    enum slot slot = find_role_slot(map_role(role, config));
    enum format format = role == ROLE_X          ? config->source
                         : role == ROLE_Y        ? config->destination
                         : config->plain_weights ? FORMAT_PLAIN
                                                 : FORMAT_ANY;
    dnnl_memory_desc_t user_desc = create_user_desc(slot, config), requested_desc;
    const dnnl_dims_t *sizes;
    int rank;
    REQUIRE_DNNL(dnnl_memory_desc_query(user_desc, dnnl_query_ndims_s32, &rank));
    REQUIRE_DNNL(dnnl_memory_desc_query(user_desc, dnnl_query_dims, &sizes));
    REQUIRE_DNNL(dnnl_memory_desc_create_with_tag(
        &requested_desc, rank, *sizes,
        get_dnnl_type(config->widened ? DTYPE_F32 : test_case.operand[slot].array.dtype),
        format == FORMAT_ANY ? dnnl_format_tag_any : tags[format][rank]));
    dnnl_memory_desc_destroy(user_desc);
    return requested_desc;
}

/* Returns the primitive descriptor for `config`, or nullptr if oneDNN has none. */
static dnnl_primitive_desc_t create_primitive_desc(const struct primitive_config *config)
{
    const struct layer_spec *layer = &test_case.layer;
    dnnl_memory_desc_t x = create_requested_desc(ROLE_X, config),
                       w = create_requested_desc(ROLE_W, config);
    dnnl_memory_desc_t y = create_requested_desc(ROLE_Y, config);
    dnnl_dims_t stride, gaps, before, after;
    for (int axis = 0; axis < SPATIAL_RANK; axis++) {
        stride[axis] = layer->stride[axis];
        gaps[axis] = layer->dilation[axis] - 1;
        before[axis] = layer->pad_before[axis];
        after[axis] = layer->pad_after[axis] - layer->output_padding[axis];
    }
    enum role result = map_role(layer_get_role(layer, SLOT_OUT), config);
    dnnl_primitive_desc_t forward = nullptr, backward = nullptr;
    if (layer->operation == OPERATION_MATMUL)
        dnnl_matmul_primitive_desc_create(&forward, engine, x, w, nullptr, y, nullptr);
    else if (config->deconvolution)
        dnnl_deconvolution_forward_primitive_desc_create(&forward, engine, dnnl_forward_inference,
                                                         dnnl_deconvolution_direct, x, w, nullptr,
                                                         y, stride, gaps, before, after, nullptr);
    else
        dnnl_convolution_forward_primitive_desc_create(
            &forward, engine, result == ROLE_Y ? dnnl_forward_inference : dnnl_forward_training,
            dnnl_convolution_auto, x, w, nullptr, y, stride, gaps, before, after, nullptr);
    if (forward && result == ROLE_X)
        dnnl_convolution_backward_data_primitive_desc_create(&backward, engine,
                                                             dnnl_convolution_auto, x, w, y, stride,
                                                             gaps, before, after, forward, nullptr);
    if (forward && result == ROLE_W)
        dnnl_convolution_backward_weights_primitive_desc_create(
            &backward, engine, dnnl_convolution_auto, x, w, nullptr, y, stride, gaps, before, after,
            forward, nullptr);
    dnnl_memory_desc_destroy(x);
    dnnl_memory_desc_destroy(w);
    dnnl_memory_desc_destroy(y);
    if (result == ROLE_Y)
        return forward;
    dnnl_primitive_desc_destroy(forward);
    return backward;
}

static int get_argument_id(enum slot slot, const struct primitive_config *config)
{
    enum role role = map_role(layer_get_role(&test_case.layer, slot), config);
    bool forward = map_role(layer_get_role(&test_case.layer, SLOT_OUT), config) == ROLE_Y;
    if (role == ROLE_Y)
        return forward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST;
    if (role == ROLE_X)
        return slot == SLOT_OUT ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC;
    return slot == SLOT_OUT ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS;
}

static dnnl_memory_t add_memory(struct candidate *candidate, const_dnnl_memory_desc_t description,
                                void *data)
{
    dnnl_memory_t *memory = &candidate->memories[candidate->memory_count++];
    REQUIRE_DNNL(dnnl_memory_create(memory, description, engine, data));
    return *memory;
}

static struct step create_reorder_step(dnnl_memory_t from, dnnl_memory_t to, bool timed)
{
    struct step step = {
        .arguments = {{DNNL_ARG_FROM, from}, {DNNL_ARG_TO, to}}, .count = 2, .timed = timed};
    const_dnnl_memory_desc_t source, destination;
    dnnl_primitive_desc_t description;
    REQUIRE_DNNL(dnnl_memory_get_memory_desc(from, &source));
    REQUIRE_DNNL(dnnl_memory_get_memory_desc(to, &destination));
    REQUIRE_DNNL(dnnl_reorder_primitive_desc_create(&description, source, engine, destination,
                                                    engine, nullptr));
    REQUIRE_DNNL(dnnl_primitive_create(&step.primitive, description));
    dnnl_primitive_desc_destroy(description);
    return step;
}

/* Returns whether reordering the operand in `slot` to the primitive's format is timed. */
static bool is_reorder_timed(enum slot slot, const struct primitive_config *config)
{
    if (slot == SLOT_B && layer_get_role(&test_case.layer, slot) == ROLE_W)
        return !test_case.layer.resident;
    return !is_any_layout || config->widened;
}

static void build_candidate(struct candidate *candidate, dnnl_primitive_desc_t description,
                            const struct operand *operands)
{
    const struct primitive_config *config = &candidate->config;
    struct step main = {.count = OPERAND_COUNT, .timed = true}, last = {};
    REQUIRE_DNNL(dnnl_primitive_create(&main.primitive, description));
    for (int i = 0; i < OPERAND_COUNT; i++) {
        int argument = get_argument_id(slots[i], config);
        const_dnnl_memory_desc_t requested_desc =
            dnnl_primitive_desc_query_md(description, dnnl_query_exec_arg_md, argument);
        dnnl_memory_desc_t user_desc = create_user_desc(slots[i], config);
        dnnl_memory_t user_memory = add_memory(candidate, user_desc, operands[slots[i]].first);
        dnnl_memory_t primitive_memory =
            add_memory(candidate, requested_desc, DNNL_MEMORY_ALLOCATE);
        bool timed = !dnnl_memory_desc_equal(user_desc, requested_desc) &&
                     is_reorder_timed(slots[i], config);
        if (slots[i] == SLOT_OUT)
            last = create_reorder_step(primitive_memory, user_memory, timed);
        else
            candidate->steps[candidate->step_count++] =
                create_reorder_step(user_memory, primitive_memory, timed);
        main.arguments[i] = (dnnl_exec_arg_t){argument, primitive_memory};
        dnnl_memory_desc_destroy(user_desc);
    }
    candidate->steps[candidate->step_count++] = main;
    candidate->steps[candidate->step_count++] = last;
}

static void destroy_candidate(struct candidate *candidate)
{
    for (int i = 0; i < candidate->step_count; i++)
        dnnl_primitive_destroy(candidate->steps[i].primitive);
    for (int i = 0; i < candidate->memory_count; i++)
        dnnl_memory_destroy(candidate->memories[i]);
    *candidate = (struct candidate){};
}

static void execute_candidate(const struct candidate *candidate, bool include_untimed)
{
    for (const struct step *step = candidate->steps;
         step < candidate->steps + candidate->step_count; step++)
        if (step->timed || include_untimed)
            REQUIRE_DNNL(
                dnnl_primitive_execute(step->primitive, stream, step->count, step->arguments));
    REQUIRE_DNNL(dnnl_stream_wait(stream));
}

static void run_once(void *candidate)
{
    execute_candidate(candidate, false);
}

struct selection {
    struct reference reference;
    double best_ns;
    const char *mismatch;
    char tried_keys[4096];
};

static void try_config(struct selection *selection, const struct primitive_config *config)
{
    dnnl_primitive_desc_t description = create_primitive_desc(config);
    if (!description)
        return;
    const char *name;
    struct candidate candidate = {.config = *config};
    REQUIRE_DNNL(dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0, &name));
    snprintf(candidate.description, sizeof candidate.description, "%s%s", name,
             config->widened ? " in f32" : "");

    /* The first configuration, FORMAT_ANY, often resolves to the same primitive as a later one. */
    char key[160];
    const_dnnl_memory_desc_t input = dnnl_primitive_desc_query_md(
        description, dnnl_query_exec_arg_md, get_argument_id(SLOT_A, config));
    const dnnl_dims_t *strides;
    REQUIRE_DNNL(dnnl_memory_desc_query(input, dnnl_query_strides, &strides));
    snprintf(key, sizeof key, "[%s %d %lld]", candidate.description, config->plain_weights,
             (long long)(*strides)[1]);
    /* Reference code is hundreds of times slower than widening. */
    if (!strstr(name, "ref") && !strstr(selection->tried_keys, key)) {
        size_t used = strlen(selection->tried_keys);
        snprintf(selection->tried_keys + used, sizeof selection->tried_keys - used, "%s", key);
        build_candidate(&candidate, description, test_case.operand);
        operand_poison(&test_case.operand[SLOT_OUT]);
        execute_candidate(&candidate, true);
        double ns = measure_median_ns(run_once, &candidate, SELECTION_SECONDS);
        if (ns < selection->best_ns &&
            !(selection->mismatch = reference_find_mismatch(
                  &selection->reference, &test_case.operand[SLOT_OUT], PEER_TOLERANCE_SCALE))) {
            struct candidate slower = best;
            best = candidate;
            candidate = slower;
            selection->best_ns = ns;
        }
    }
    destroy_candidate(&candidate);
    dnnl_primitive_desc_destroy(description);
}

static void try_formats(struct selection *selection, struct primitive_config config)
{
    static const enum format pairs[][2] = {
        {FORMAT_ANY, FORMAT_ANY},
        {FORMAT_NHWC, FORMAT_NHWC},
        {FORMAT_BLOCKS_OF_16, FORMAT_BLOCKS_OF_16},
        {FORMAT_BLOCKS_OF_8, FORMAT_BLOCKS_OF_8},
        {FORMAT_PLAIN, FORMAT_BLOCKS_OF_16},
        {FORMAT_PLAIN, FORMAT_BLOCKS_OF_8},
        {FORMAT_PLAIN, FORMAT_PLAIN},
    };
    for (int i = 0; i < COUNT_OF(pairs); i++) {
        config.source = pairs[i][0];
        config.destination = pairs[i][1];
        if (layer_is_convolution(&test_case.layer) || i == COUNT_OF(pairs) - 1)
            try_config(selection, &config);
    }
}

static void make_copies(int count)
{
    dnnl_primitive_desc_t description = create_primitive_desc(&best.config);
    copies = allocate_zeroed(count, sizeof *copies);
    for (copy_count = 0; copy_count < count; copy_count++) {
        struct copy *copy = &copies[copy_count];
        test_case_define(&copy->test_case, &test_case.layer, nullptr);
        test_case_fill(&copy->test_case, nullptr);
        copy->candidate.config = best.config;
        build_candidate(&copy->candidate, description, copy->test_case.operand);
        execute_candidate(&copy->candidate, true);
    }
    dnnl_primitive_desc_destroy(description);
}

static void destroy_copies(void)
{
    while (copy_count) {
        destroy_candidate(&copies[--copy_count].candidate);
        test_case_destroy(&copies[copy_count].test_case);
    }
    free(copies);
    copies = nullptr;
}

static void run_next_copy(void *)
{
    copy_index = (copy_index + 1) % copy_count;
    run_once(&copies[copy_index].candidate);
}

static void prepare_layer(const struct layer_spec *requested, int cold_mib)
{
    struct layer_spec layer = *requested;
    destroy_copies();
    destroy_candidate(&best);
    test_case_destroy(&test_case);
    is_any_layout = layer.layout == LAYOUT_ANY;
    layer.layout = is_any_layout ? LAYOUT_NHWC : layer.layout;
    /* oneDNN has no int16, so it produces int32, and the narrowing is not timed. */
    layer.out_dtype = layer.out_dtype == DTYPE_I16 ? DTYPE_I32 : layer.out_dtype;
    test_case_define(&test_case, &layer, nullptr);
    test_case_fill(&test_case, nullptr);

    struct selection selection = {reference_create(&layer, test_case.operand, CHECK_MULTIPLY_ADDS),
                                  INFINITY, nullptr, ""};
    bool try_plain = layer.operation == OPERATION_MATMUL || !requested->resident;
    for (int widened = 0; widened <= (layer.dtype != DTYPE_F32); widened++)
        for (int plain = 0; plain <= try_plain; plain++)
            for (int use_deconvolution = 0;
                 use_deconvolution <= (layer.operation == OPERATION_DECONV); use_deconvolution++)
                try_formats(&selection,
                            (struct primitive_config){.widened = widened,
                                                      .plain_weights = plain,
                                                      .deconvolution = use_deconvolution});
    reference_destroy(&selection.reference);
    if (best.step_count && cold_mib)
        make_copies(compute_copy_count(&layer, cold_mib));
    if (best.step_count)
        printf("ready %s\n", best.description);
    else if (selection.mismatch)
        printf("wrong %s\n", selection.mismatch);
    else
        puts("unsupported no optimised primitive");
}

static double time_layer_ns(double seconds)
{
    return measure_median_ns(copy_count ? run_next_copy : run_once, &best, seconds);
}

int main(void)
{
    REQUIRE_DNNL(dnnl_engine_create(&engine, dnnl_cpu, 0));
    REQUIRE_DNNL(dnnl_stream_create(&stream, engine, dnnl_stream_default_flags));
    const dnnl_version_t *version = dnnl_version();
    printf("oneDNN %d.%d.%d\n", version->major, version->minor, version->patch);
    worker_serve(&(struct worker){prepare_layer, time_layer_ns});
    return 0;
}
