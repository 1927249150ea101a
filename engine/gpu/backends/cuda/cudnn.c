/* Convolution through cuDNN's backend API. Uses the best-ranked engine that meets convd's accuracy
 * and determinism guarantees; tuning may also try the next two. */
#include <pthread.h>
#include <stdlib.h>

#include "engine/gpu/backends/cuda/cudnn_graph.h"

constexpr int MAX_ENGINES = 64;
/* Some engines request many gigabytes. The limit is twice the size of the operands plus this. */
constexpr int64_t EXTRA_WORKSPACE_BYTES = INT64_C(64) << 20;

struct library_session {
    cudnnHandle_t handle;
};

struct library_plan {
    struct descriptor_builder builder;
    cudnnBackendDescriptor_t execution;
    bool has_operand[SLOT_COUNT];
    /* Not every engine lets two threads execute one plan. */
    pthread_mutex_t lock;
};

static void close_session(struct library_session *session)
{
    cudnnDestroy(session->handle);
    free(session);
}

static struct library_session *open_session(struct stream *stream)
{
    struct library_session *session = calloc(1, sizeof *session);
    if (!session || cudnnCreate(&session->handle)) {
        free(session);
        return nullptr;
    }
    if (!stream || !cudnnSetStream(session->handle, (cudaStream_t)stream))
        return session;
    close_session(session);
    return nullptr;
}

/* The attributes that take a handle are deprecated, but every cuDNN 9 release accepts them. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

struct engine_search {
    struct library_session *session;
    struct library_plan *plan;
    unsigned forbidden_notes, required_notes;
    int64_t workspace_limit, workspace_bytes;
    int engines_to_skip; /* acceptable engines only */
};

static void set_note_masks(struct engine_search *search, const struct problem *p,
                           const struct plan_options *options)
{
    /* Winograd and FFT spread a NaN over a tile. On float32 input, tensor cores imply TF32. */
    unsigned forbidden = 1U << CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION |
                         1U << CUDNN_NUMERICAL_NOTE_FFT | 1U << CUDNN_NUMERICAL_NOTE_WINOGRAD |
                         1U << CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4 |
                         1U << CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_6x6 |
                         1U << CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_13x13 |
                         1U << CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS;
    if (p->view[SLOT_A].dtype == DTYPE_F32 && !options->tf32)
        forbidden |= 1U << CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
    if (!options->nondeterministic)
        forbidden |= 1U << CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
    search->forbidden_notes = forbidden;
    search->required_notes = p->activation.kind ? 1U << CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP : 0;
}

static bool is_engine_acceptable(const struct engine_search *search,
                                 cudnnBackendDescriptor_t configuration)
{
    struct descriptor_builder b = {};
    cudnnBackendDescriptor_t engine =
        builder_create_descriptor(&b, CUDNN_BACKEND_ENGINE_DESCRIPTOR);
    builder_get(&b, configuration, CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                &engine);
    cudnnBackendNumericalNote_t notes[32];
    unsigned note_mask = 0;
    for (int64_t i = builder_get(&b, engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                 CUDNN_TYPE_NUMERICAL_NOTE, 32, notes);
         i > 0; i--)
        note_mask |= 1U << notes[i - 1];

    /* Runtime compilation takes seconds, which is too slow for a first call. */
    cudnnBackendBehaviorNote_t behavior_notes[32];
    bool needs_compilation = false;
    for (int64_t i = builder_get(&b, engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                 CUDNN_TYPE_BEHAVIOR_NOTE, 32, behavior_notes);
         i > 0; i--)
        needs_compilation |= behavior_notes[i - 1] == CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION;
    bool acceptable = !b.status && !needs_compilation && !(note_mask & search->forbidden_notes) &&
                      (note_mask & search->required_notes) == search->required_notes;
    builder_truncate(&b, 0);
    return acceptable;
}

/* Takes ownership of `configuration`, which must outlive the execution plan built from it. Returns
 * true if the engine was selected. */
static bool try_engine(struct engine_search *search, cudnnBackendDescriptor_t configuration)
{
    struct descriptor_builder *b = &search->plan->builder;
    const struct library_session *session = search->session;
    int retained_count = b->count;
    b->descriptors[b->count++] = configuration;
    cudnnBackendDescriptor_t d =
        builder_create_descriptor(b, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    builder_link(b, d, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, configuration);
    builder_set(b, d, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, &session->handle);
    builder_get(b, builder_finalize(b, d), CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                CUDNN_TYPE_INT64, 1, &search->workspace_bytes);
    if (b->status || search->workspace_bytes > search->workspace_limit ||
        search->engines_to_skip-- > 0) {
        builder_truncate(b, retained_count);
        return false;
    }
    search->plan->execution = d;
    return true;
}

static bool try_heuristic(struct engine_search *search, cudnnBackendDescriptor_t graph,
                          cudnnBackendHeurMode_t mode)
{
    struct descriptor_builder b = {};
    cudnnBackendDescriptor_t heuristics =
        builder_create_descriptor(&b, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
    builder_link(&b, heuristics, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
    builder_set(&b, heuristics, CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode);
    builder_finalize(&b, heuristics);

    int64_t available_count = builder_get(&b, heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                          CUDNN_TYPE_BACKEND_DESCRIPTOR, 0, nullptr),
            config_count = 0;
    cudnnBackendDescriptor_t configurations[MAX_ENGINES];
    while (config_count < min64(available_count, MAX_ENGINES) &&
           !cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                                         &configurations[config_count]))
        config_count++;
    /* cuDNN may return fewer configurations than `available_count`. */
    int64_t count = config_count
                        ? builder_get(&b, heuristics, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                      CUDNN_TYPE_BACKEND_DESCRIPTOR, config_count, configurations)
                        : 0;
    bool found = false;
    for (int64_t i = 0; i < config_count; i++) {
        if (!found && i < count && is_engine_acceptable(search, configurations[i]))
            found = try_engine(search, configurations[i]);
        else
            cudnnBackendDestroyDescriptor(configurations[i]);
    }
    builder_truncate(&b, 0);
    return found;
}

static void destroy_plan(struct library_plan *plan)
{
    builder_truncate(&plan->builder, 0);
    free(plan);
}

static struct library_plan *create_plan(struct library_session *session, const struct problem *p,
                                        const struct plan_options *options, int engine_index,
                                        int64_t *workspace_bytes)
{
    struct library_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return nullptr;
    *plan = (struct library_plan){.lock = PTHREAD_MUTEX_INITIALIZER};
    struct engine_search search = {.session = session,
                                   .plan = plan,
                                   .workspace_limit = EXTRA_WORKSPACE_BYTES,
                                   .engines_to_skip = engine_index};
    set_note_masks(&search, p, options);
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        plan->has_operand[slot] = problem_has_operand(p, slot);
        search.workspace_limit += 2 * view_get_span(&p->view[slot]).end;
    }
    if (options->workspace_limit)
        search.workspace_limit = min64(search.workspace_limit, options->workspace_limit);

    struct descriptor_builder *b = &plan->builder;
    cudnnBackendDescriptor_t graph = cudnn_graph_create(b, p);
    builder_set(b, graph, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, &session->handle);
    builder_finalize(b, graph);
    /* The fallback engines are slow, so an unfused plan with a separate epilogue is preferred to
     * them. */
    bool has_epilogue =
        plan->has_operand[SLOT_BIAS] || plan->has_operand[SLOT_RESIDUAL] || p->activation.kind;
    if (b->status ||
        !(try_heuristic(&search, graph, CUDNN_HEUR_MODE_A) ||
          (!has_epilogue && try_heuristic(&search, graph, CUDNN_HEUR_MODE_FALLBACK)))) {
        destroy_plan(plan);
        return nullptr;
    }
    *workspace_bytes = search.workspace_bytes;
    return plan;
}

static enum convd_error run_plan(struct library_session *session, struct library_plan *plan,
                                 void *const *buffers, struct error *error)
{
    int64_t ids[SLOT_COUNT], count = 0;
    void *pointers[SLOT_COUNT];
    for (int slot = 0; slot < SLOT_COUNT; slot++) {
        ids[count] = cudnn_graph_get_tensor_id(slot);
        pointers[count] = buffers[slot];
        count += plan->has_operand[slot];
    }
    struct descriptor_builder b = {};
    cudnnBackendDescriptor_t variant_pack =
        builder_create_descriptor(&b, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
    builder_set(&b, variant_pack, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids);
    builder_set(&b, variant_pack, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count,
                pointers);
    builder_set(&b, variant_pack, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1,
                &buffers[BUFFER_WORKSPACE]);
    builder_finalize(&b, variant_pack);
    pthread_mutex_lock(&plan->lock);
    cudnnStatus_t status =
        b.status ? b.status : cudnnBackendExecute(session->handle, plan->execution, variant_pack);
    pthread_mutex_unlock(&plan->lock);
    builder_truncate(&b, 0);
    if (!status)
        return CONVD_OK;
    char detail[160] = "";
    cudnnGetLastErrorString(detail, sizeof detail);
    return error_set(error, CONVD_DEVICE_FAILED, "cuDNN execution failed: %s %s",
                     cudnnGetErrorString(status), detail);
}

PLUGIN_EXPORT const struct gpu_library convd_library = {
    .version = CONVD_VERSION,
    .solver_names = {"cudnn", "cudnn-2", "cudnn-3"},
    .get_version = cudnnGetVersion,
    .check_support = cudnn_graph_check_support,
    .open = open_session,
    .close = close_session,
    .plan = create_plan,
    .destroy = destroy_plan,
    .run = run_plan};
