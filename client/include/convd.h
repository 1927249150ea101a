/* libconvd: convolution, deconvolution and matmul, served by a convd daemon.
 *
 *     convd_client *client;
 *     struct convd_result y;
 *     struct convd_job job = {.a = CONVD_ARRAY(CONVD_F32, x, 1, 3, 224, 224),
 *                             .b = CONVD_ARRAY(CONVD_F32, w, 64, 3, 7, 7),
 *                             .stride = CONVD_INTS(2), .padding = CONVD_INTS(3)};
 *     if (convd_connect(NULL, &client) || convd_run(client, &job, &y))
 *         return fprintf(stderr, "%s\n", convd_message()), 1;
 *     use(y.array.data, y.array.shape);
 *     convd_free(y.array.data);
 *     convd_close(client);
 *
 * A call that returns int returns 0 (CONVD_OK) or an error code, which convd_message() explains.
 * Every call is safe from any thread and in the child after fork. None aborts, prints or raises a
 * signal. In every struct that the caller fills, zero is each field's default. */
#ifndef CONVD_H
#define CONVD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <convd_errors.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CONVD_API __attribute__((visibility("default")))

/* Errors */

/* Returns the error message of the calling thread's last failed call. It is valid until that
 * thread's next call. */
CONVD_API const char *convd_message(void);
/* Returns the name of `code`, such as "invalid_argument". */
CONVD_API const char *convd_code_name(int code);
CONVD_API const char *convd_version(void);

/* Connections */

typedef struct convd_client convd_client;

struct convd_options {
    /* ipc:///path, tcp://host:port or tls+tcp://host:port, optionally followed by ?ca=FILE with the
     * only certificate authorities to trust. NULL: $CONVD_URL, else the user's daemon, else the
     * system's. */
    const char *url;
    const char *token;        /* NULL: $CONVD_TOKEN */
    const char *tenant;       /* for an administrator without a token: the tenant to act as */
    double connect_timeout;   /* seconds; 0: 10 */
    double reconnect_timeout; /* seconds to reconnect after a network failure; 0: 3 */
    double timeout;           /* seconds for each blocking call; 0: no limit */
    /* Called several times a second while a call waits. If it returns true, the call fails with
     * CONVD_CANCELLED. */
    bool (*interrupted)(void);
};

/* Connects to a daemon. `options` may be NULL. Free `*client` with convd_close. */
CONVD_API int convd_connect(const struct convd_options *options, convd_client **client);

/* Ends the connection, so that the daemon frees all that it holds, and calls in progress on other
 * threads fail. The client itself stays valid, and further calls fail. */
CONVD_API void convd_disconnect(convd_client *client);

/* Disconnects and frees the client. Its futures and memory stay valid until they are freed. */
CONVD_API void convd_close(convd_client *client);

/* Arrays */

#define CONVD_MAX_RANK 8

enum convd_dtype {
    CONVD_NONE, /* an absent operand, or the default */
    CONVD_F32,
    CONVD_F16,
    CONVD_BF16,
    CONVD_I8,
    CONVD_I16,
    CONVD_I32,
    /* Only copies and models take these. */
    CONVD_U8,
    CONVD_I64,
    CONVD_BOOL,
    CONVD_F64
};

/* Identifies a tensor in the daemon. A stale handle, or another client's, is always an error. */
struct convd_handle {
    uint64_t session, id;
};

/* Either host memory or, if `handle.session` is set, a resident tensor. Only this library fills in
 * a resident one; it may be copied, but not modified. */
struct convd_array {
    enum convd_dtype dtype;
    int rank;
    void *data; /* the first element */
    int64_t shape[CONVD_MAX_RANK];
    bool strided;                    /* false: C order, and `strides` is not read */
    int64_t strides[CONVD_MAX_RANK]; /* in elements; may be negative or zero */
    struct convd_handle handle;
    bool any_layout; /* resident, in CONVD_LAYOUT_ANY: `shape` is in NCHW order */
};

#define CONVD_COUNT(...) ((int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)))
/* A C-order array in host memory, from its type, its data and its sizes. */
#define CONVD_ARRAY(type, first, ...)                                                              \
    ((struct convd_array){.dtype = (type),                                                         \
                          .rank = CONVD_COUNT(__VA_ARGS__),                                        \
                          .data = (void *)(first),                                                 \
                          .shape = {__VA_ARGS__}})

CONVD_API size_t convd_dtype_size(enum convd_dtype dtype);

/* Allocates memory that a local daemon reads and writes in place; other memory is copied once for
 * each job. It is aligned to 64 bytes and not initialized. */
CONVD_API int convd_alloc(convd_client *client, size_t bytes, void **memory);

/* Frees memory from convd_alloc, or a result's data. Accepts NULL. */
CONVD_API void convd_free(void *memory);

/* Jobs */

/* The comments name the operands `a` and `b`, and what `target` is. */
enum convd_op {
    CONVD_CONV,                   /* x, w */
    CONVD_CONV_BACKWARD_DATA,     /* dy, w; x's shape */
    CONVD_CONV_BACKWARD_FILTER,   /* x, dy; w's shape */
    CONVD_DECONV,                 /* x, w */
    CONVD_DECONV_BACKWARD_DATA,   /* dy, w; x's shape */
    CONVD_DECONV_BACKWARD_FILTER, /* x, dy; w's shape */
    CONVD_BIAS_BACKWARD,          /* dy */
    CONVD_MATMUL,                 /* a, b */
    CONVD_COPY,                   /* x: uploads, downloads or converts it */
};

/* Returns the name of `a` (index 0) or `b` (1) in messages, such as "dy". */
CONVD_API const char *convd_operand_name(enum convd_op op, int index);

enum convd_layout {
    CONVD_LAYOUT_DEFAULT, /* NCHW; as `out_layout`, the same as `layout` */
    CONVD_LAYOUT_NCHW,
    CONVD_LAYOUT_NHWC,
    CONVD_LAYOUT_NCHW4, /* [N, C/4, ..., 4] */
    CONVD_LAYOUT_ANY,   /* only as a resident result's `out_layout`: the engine chooses */
};

enum convd_filter_layout {
    CONVD_FILTER_OIHW, /* PyTorch's order */
    CONVD_FILTER_OHWI,
    CONVD_FILTER_HWIO,
    CONVD_FILTER_BLOCKED4, /* [G/4, 1, 1, ..., 4] or [O/4, I/4, ..., 4 i, 4 o] */
};

enum convd_activation {
    CONVD_ACTIVATION_NONE,
    CONVD_RELU,
    CONVD_CLAMP,      /* to [alpha, beta] */
    CONVD_LEAKY_RELU, /* alpha is the slope below zero */
    CONVD_SIGMOID,
    CONVD_SILU,
    CONVD_HARD_SWISH,
    CONVD_GELU,
};

/* No value means the default. For a per-axis option, one value serves every axis. */
struct convd_ints {
    int count;
    int64_t value[CONVD_MAX_RANK];
};

#define CONVD_INTS(...) ((struct convd_ints){CONVD_COUNT(__VA_ARGS__), {__VA_ARGS__}})

typedef struct convd_model convd_model; /* see <convd_graph.h> */

/* out = activation(op(a, b) + bias + residual) */
struct convd_job {
    enum convd_op op;
    /* Runs in place of `op`, on the inputs `a`, `b`, `bias` and `residual`. Several outputs come as
     * one axis that holds them one after another. convd_model_run takes lists instead. */
    convd_model *model;
    struct convd_array a, b, bias, residual;
    struct convd_array out; /* host memory to write into; absent: the library allocates */
    struct convd_ints target;

    struct convd_ints stride, dilation, output_padding, groups;
    struct convd_ints padding;       /* before each axis; also after, if no `padding_after` */
    struct convd_ints padding_after; /* for uneven padding */
    bool pad_same;

    enum convd_layout layout, out_layout;
    enum convd_filter_layout filter_layout;
    enum convd_dtype out_dtype;
    enum convd_activation activation;
    float alpha, beta;
    bool resident; /* the result stays in the daemon */

    int priority;    /* from -100 to 100; higher runs sooner */
    double deadline; /* seconds from submission, after which the job is dropped */

    bool tf32;   /* allow TF32 */
    bool direct; /* forbid Winograd's methods and FFT */
    bool nondeterministic;
    bool limit_workspace;
    int64_t max_workspace; /* bytes, if `limit_workspace` */
    const char *device;    /* such as "cpu" or "cuda:1" */
    const char *solver;    /* a solver or a plan, such as "repeat(gemm)" */
    bool report;           /* fills the result's `report` */
};

#define CONVD_NAME_SIZE 256

struct convd_report {
    char plan[CONVD_NAME_SIZE], device[32];
    int64_t queue_ns, copy_ns, kernel_ns;
};

struct convd_result {
    /* The job's `out`; or a resident tensor, to release with convd_release; or else memory, to free
     * with convd_free. That memory is in C order, except that a channels-last `a` in NCHW's shape
     * gives a channels-last result, unless `out_layout` is set. `strides` is always filled. */
    struct convd_array array;
    struct convd_report report;
};

/* Validates a job and gets its result's type, shape and strides. Needs no daemon. */
CONVD_API int convd_describe(const struct convd_job *job, struct convd_array *result);

/* Runs a job and waits for it. On a timeout the job is cancelled, and writes no more to `out`. */
CONVD_API int convd_run(convd_client *client, const struct convd_job *job,
                        struct convd_result *result);

/* Futures */

typedef struct convd_future convd_future;

/* Starts a job. Operands in convd_alloc's memory, and `out`, must not change until it ends;
 * everything else may change once this returns. Blocks while the daemon's queue is full. */
CONVD_API int convd_submit(convd_client *client, const struct convd_job *job,
                           convd_future **future);

/* Waits up to `timeout` seconds (negative: the client's timeout), and then returns CONVD_TIMEOUT
 * without stopping the job. The first success transfers ownership of the result's memory or tensor
 * to the caller; further calls return the same result or error. */
CONVD_API int convd_wait(convd_future *future, double timeout, struct convd_result *result);

/* Returns whether the job has ended, with success or an error. Never blocks. */
CONVD_API bool convd_poll(convd_future *future);

/* Gets a descriptor that is readable from when the job ends. The future owns it. */
CONVD_API int convd_future_fd(convd_future *future, int *fd);

/* Requests cancellation. The job ends with CONVD_CANCELLED, unless it finished first. */
CONVD_API int convd_cancel(convd_future *future);

/* Frees `future`, and its result unless convd_wait has returned it. Cancels a running job, unless
 * it has an `out`: then it waits for the job, because later jobs may read it. Accepts NULL. */
CONVD_API void convd_future_free(convd_future *future);

/* Resident tensors */

enum convd_name_flags {
    CONVD_EXCLUSIVE = 1, /* fail instead of replacing a different tensor of that name */
    CONVD_SHARED = 2,    /* other tenants may open it, read-only */
};

/* Copies `array` into the daemon. With a `name`, which may be NULL, it outlives this client. */
CONVD_API int convd_upload(convd_client *client, const struct convd_array *array, const char *name,
                           unsigned flags, struct convd_array *tensor);

/* Copies a tensor into new memory, to free with convd_free. Only a tensor with `any_layout` accepts
 * a `layout`. */
CONVD_API int convd_download(convd_client *client, const struct convd_array *tensor,
                             enum convd_layout layout, struct convd_array *array);

/* Releases this client's reference to `tensor`. Jobs that were submitted earlier keep theirs. */
CONVD_API int convd_release(convd_client *client, const struct convd_array *tensor);

/* Opens a named tensor of `tenant`, which is NULL for the caller's own. */
CONVD_API int convd_open(convd_client *client, const char *tenant, const char *name,
                         struct convd_array *tensor);

/* Deletes a name. Clients that hold the tensor keep it. `tenant` is NULL for the caller's own; only
 * an administrator may pass another. */
CONVD_API int convd_delete(convd_client *client, const char *tenant, const char *name);

/* Introspection */

/* Gets the daemon's state as a JSON object. Free it with free(). Its lists have limits, and its
 * "truncated" says whether one was reached. */
CONVD_API int convd_status(convd_client *client, char **json);

/* Get the complete "names" or "jobs" list of the status, as a JSON array. Free it with free(). */
CONVD_API int convd_list_names(convd_client *client, char **json);
CONVD_API int convd_list_jobs(convd_client *client, char **json);

/* The first call starts recording this tenant's jobs, or for an administrator all, and a call with
 * `last` ends the recording. Each call gets the events since the previous one, as a JSON array in
 * the Trace Event Format; free it with free(). `dropped` counts all events that were not collected
 * in time. */
CONVD_API int convd_trace(convd_client *client, bool last, char **json, int64_t *dropped);

/* A plan that applies to a job or, if `plan` is empty, a solver that declined it. */
struct convd_plan {
    char device[32], solver[64], plan[CONVD_NAME_SIZE], reason[CONVD_NAME_SIZE];
    int64_t workspace_bytes;
    double estimated_ns, measured_ns; /* the latter is 0 unless it was timed */
    double multiply_adds;
    bool chosen; /* the plan that this job would use now */
    bool tuned; /* from the tuning store; if `plan` is empty, `reason` says why it does not apply */
};

/* Free `plans` with free(). */
struct convd_plans {
    struct convd_plan *plans;
    size_t count;
    char device[32];
};

/* convd_explain, convd_bench, convd_bench_all and convd_tune read only the operands' types, shapes
 * and strides, so `data` may be NULL. `b` counts as resident if it has a handle or `resident_b` is
 * true. */

/* Lists every plan that applies, and why each other solver declined. */
CONVD_API int convd_explain(convd_client *client, const struct convd_job *job, bool resident_b,
                            struct convd_plans *plans);
/* Times the plan that the job would use. */
CONVD_API int convd_bench(convd_client *client, const struct convd_job *job, bool resident_b,
                          struct convd_plans *plans);
/* Times every candidate plan that could be the fastest. */
CONVD_API int convd_bench_all(convd_client *client, const struct convd_job *job, bool resident_b,
                              struct convd_plans *plans);
/* Times plans as convd_bench_all does, and stores the fastest in the daemon. Requires an
 * administrator. */
CONVD_API int convd_tune(convd_client *client, const struct convd_job *job, bool resident_b,
                         struct convd_plans *plans);

#ifdef __cplusplus
}
#endif

#endif
