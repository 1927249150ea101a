/* Tests the C interface, locally and over TCP, against a daemon that this program starts. Scenarios
 * that are easier to set up in Python, such as network failures, are tested there. */
#include <convd_graph.h>
#include <err.h>
#include <fcntl.h>
#include <ftw.h>
#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define TOKEN "0123456789abcdef0123456789abcdef"
constexpr int TIMEOUT_SECONDS = 60;
constexpr int THREAD_COUNT = 8;

#define EXPECT(condition)                                                                          \
    ((condition) ? (void)0                                                                         \
                 : errx(1, "line %d: expected %s (%s)", __LINE__, #condition, convd_message()))
#define EXPECT_OK(call) EXPECT((call) == CONVD_OK)

static char directory[] = "/tmp/convd-XXXXXX", config_path[64], local_url[64], remote_url[64];
static const char *daemon_path;
static pid_t daemon_pid;

static int find_free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    EXPECT(probe >= 0);
    EXPECT(!bind(probe, (struct sockaddr *)&address, sizeof address));
    EXPECT(!getsockname(probe, (struct sockaddr *)&address, &(socklen_t){sizeof address}));
    close(probe);
    return ntohs(address.sin_port);
}

static void prepare_directory(void)
{
    EXPECT(mkdtemp(directory));
    snprintf(config_path, sizeof config_path, "%s/convd.conf", directory);
    snprintf(local_url, sizeof local_url, "ipc://%s/convd.sock", directory);
    snprintf(remote_url, sizeof remote_url, "tcp://127.0.0.1:%d", find_free_port());
    int file = open(config_path, O_CREAT | O_WRONLY, 0600);
    EXPECT(dprintf(file, "[tenant test]\ntoken = %s\n", TOKEN) > 0);
    close(file);
}

static int remove_entry(const char *path, const struct stat *, int, struct FTW *)
{
    return remove(path);
}

static convd_client *connect_client(const char *url, double timeout)
{
    struct convd_options options = {
        .url = url, .token = TOKEN, .timeout = timeout, .reconnect_timeout = 0.5};
    convd_client *client;
    for (int attempt = 0; convd_connect(&options, &client); attempt++) {
        EXPECT(attempt < TIMEOUT_SECONDS * 100);
        usleep(10000);
    }
    return client;
}

static void start_daemon(void)
{
    daemon_pid = fork();
    if (daemon_pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execl(daemon_path, daemon_path, "--listen", local_url, "--listen", remote_url, "--config",
              config_path, "--cache-dir", directory, "--device", "cpu", (char *)nullptr);
        _exit(127);
    }
    convd_close(connect_client(remote_url, TIMEOUT_SECONDS));
}

static void stop_daemon(void)
{
    int status;
    kill(daemon_pid, SIGTERM);
    EXPECT(waitpid(daemon_pid, &status, 0) == daemon_pid && status == 0);
}

/* Returns a job that doubles the `count` elements of `x`. */
static struct convd_job make_doubling_job(const float *x, int64_t count)
{
    static const float two = 2;
    return (struct convd_job){.a = CONVD_ARRAY(CONVD_F32, x, 1, 1, count),
                              .b = CONVD_ARRAY(CONVD_F32, &two, 1, 1, 1)};
}

/* Returns a job that runs for minutes. Its operands broadcast one element. */
static struct convd_job make_long_running_job(void)
{
    static const float one = 1;
    struct convd_job job = {.op = CONVD_MATMUL,
                            .a = CONVD_ARRAY(CONVD_F32, &one, 400, 1 << 22),
                            .b = CONVD_ARRAY(CONVD_F32, &one, 1 << 22, 400),
                            .solver = "naive"};
    job.a.strided = job.b.strided = true;
    return job;
}

static void check_doubling(convd_client *client, int count, bool submit)
{
    float *x = malloc((size_t)count * sizeof *x);
    for (int i = 0; i < count; i++)
        x[i] = (float)(count - i);
    struct convd_job job = make_doubling_job(x, count);
    struct convd_result result;
    convd_future *future = nullptr;
    EXPECT_OK(submit ? convd_submit(client, &job, &future) : convd_run(client, &job, &result));
    free(x);
    if (submit)
        EXPECT_OK(convd_wait(future, -1, &result));
    convd_future_free(future);
    EXPECT(result.array.rank == 3 && result.array.shape[2] == count);
    for (int i = 0; i < count; i++)
        EXPECT(((float *)result.array.data)[i] == (float)(2 * (count - i)));
    convd_free(result.array.data);
}

static void test_invalid_arguments(convd_client *client)
{
    struct convd_job job = make_doubling_job(nullptr, 4);
    struct convd_result result;
    EXPECT_OK(convd_describe(&job, &result.array));
    EXPECT(result.array.dtype == CONVD_F32 && result.array.shape[2] == 4);
    EXPECT(convd_run(client, &job, &result) == CONVD_INVALID_ARGUMENT);
    EXPECT(strstr(convd_message(), "x is NULL") && !result.array.data);

    static const float x[4];
    struct convd_job invalid_jobs[7];
    for (size_t i = 0; i < sizeof invalid_jobs / sizeof *invalid_jobs; i++)
        invalid_jobs[i] = make_doubling_job(x, 4);
    invalid_jobs[0].op = (enum convd_op)99;
    invalid_jobs[1].a.rank = 99;
    invalid_jobs[2].a.dtype = (enum convd_dtype)99;
    invalid_jobs[3].stride.count = -1;
    invalid_jobs[4].target.count = 99;
    invalid_jobs[5].groups = CONVD_INTS(0);
    invalid_jobs[6].a.shape[2] = INT64_MAX;
    for (size_t i = 0; i < sizeof invalid_jobs / sizeof *invalid_jobs; i++)
        EXPECT(convd_run(client, &invalid_jobs[i], &result) == CONVD_INVALID_ARGUMENT);
    EXPECT(!strcmp(convd_code_name(CONVD_INVALID_ARGUMENT), "invalid_argument"));
}

static void test_tensors(convd_client *client)
{
    float *shared;
    EXPECT_OK(convd_alloc(client, 2 * sizeof *shared, (void **)&shared));
    shared[0] = 3;
    struct convd_job job = make_doubling_job(shared, 1);
    struct convd_array uploaded, copy;
    EXPECT_OK(convd_upload(client, &job.b, "two", 0, &uploaded));
    EXPECT_OK(convd_open(client, nullptr, "two", &job.b));
    EXPECT_OK(convd_release(client, &uploaded));
    EXPECT_OK(convd_delete(client, nullptr, "two"));
    EXPECT(convd_download(client, &uploaded, CONVD_LAYOUT_DEFAULT, &copy) == CONVD_NOT_FOUND);

    struct convd_result result;
    job.out = CONVD_ARRAY(CONVD_F32, shared + 1, 1, 1, 1);
    job.report = true;
    EXPECT_OK(convd_run(client, &job, &result));
    EXPECT(shared[1] == 6 && !strcmp(result.report.device, "cpu") && result.report.plan[0]);
    EXPECT_OK(convd_release(client, &job.b));
    convd_free(shared);
}

static void *run_worker_thread(void *client)
{
    for (int i = 0; i < 40; i++) {
        check_doubling(client, i % 20 == 19 ? 700000 + i : 1 + i * 37, i % 3 == 1);
        static const float x[64];
        struct convd_job job = make_doubling_job(x, 64);
        job.resident = i % 2;
        convd_future *dropped;
        EXPECT_OK(convd_submit(client, &job, &dropped));
        convd_future_free(dropped);
    }
    return nullptr;
}

static void test_threads(convd_client *client)
{
    pthread_t threads[THREAD_COUNT];
    for (int i = 0; i < THREAD_COUNT; i++)
        EXPECT(!pthread_create(&threads[i], nullptr, run_worker_thread, client));
    for (int i = 0; i < THREAD_COUNT; i++)
        pthread_join(threads[i], nullptr);
}

static void test_future(convd_client *client)
{
    struct convd_job job = make_long_running_job();
    struct convd_result result;
    struct pollfd completion = {.events = POLLIN};
    convd_future *future;
    EXPECT_OK(convd_submit(client, &job, &future));
    EXPECT_OK(convd_future_fd(future, &completion.fd));
    EXPECT(convd_wait(future, 0, &result) == CONVD_TIMEOUT);
    EXPECT(!convd_poll(future) && poll(&completion, 1, 0) == 0);
    EXPECT_OK(convd_cancel(future));
    EXPECT(poll(&completion, 1, TIMEOUT_SECONDS * 1000) == 1 && convd_poll(future));
    EXPECT(convd_wait(future, 0, &result) == CONVD_CANCELLED);
    convd_future_free(future);
}

[[maybe_unused]] static void test_fork(convd_client *client)
{
    pid_t child = fork();
    check_doubling(client, child ? 10 : 20, false);
    if (child == 0) {
        convd_close(client);
        _exit(0);
    }
    int status;
    EXPECT(waitpid(child, &status, 0) == child && status == 0);
    check_doubling(client, 30, true);
}

static void test_timeout_and_close(const char *url)
{
    convd_client *client = connect_client(url, 1);
    struct convd_job job = make_long_running_job();
    struct convd_result result;
    convd_future *future;
    EXPECT(convd_run(client, &job, &result) == CONVD_TIMEOUT);
    EXPECT_OK(convd_submit(client, &job, &future));
    convd_close(client);
    int code = convd_wait(future, TIMEOUT_SECONDS, &result);
    EXPECT(code == CONVD_CANCELLED || code == CONVD_CLIENT_LOST);
    convd_future_free(future);
}

/* The linker wraps the library's allocations. The one that decrements this to zero fails. */
static atomic_long allocations_until_failure;

#define WRAP_ALLOCATOR(name, parameters, arguments)                                                \
    void *__real_##name parameters;                                                                \
    void *__wrap_##name parameters                                                                 \
    {                                                                                              \
        return --allocations_until_failure == 0 ? nullptr : __real_##name arguments;               \
    }
WRAP_ALLOCATOR(malloc, (size_t size), (size))
WRAP_ALLOCATOR(calloc, (size_t count, size_t size), (count, size))
WRAP_ALLOCATOR(realloc, (void *old, size_t size), (old, size))
WRAP_ALLOCATOR(reallocarray, (void *old, size_t count, size_t size), (old, count, size))
WRAP_ALLOCATOR(strdup, (const char *text), (text))

static int use_tensors_and_futures(const char *url)
{
    static const float x[300000] = {21};
    struct convd_job job = make_doubling_job(x, sizeof x / sizeof *x);
    struct convd_result result = {};
    convd_client *client;
    convd_future *future = nullptr;
    char *json = nullptr;
    int code = convd_connect(&(struct convd_options){.url = url, .token = TOKEN}, &client);
    if (!code && !(code = convd_upload(client, &job.b, nullptr, 0, &job.b)) &&
        !(code = convd_submit(client, &job, &future)) &&
        !(code = convd_wait(future, TIMEOUT_SECONDS, &result)) &&
        !(code = convd_status(client, &json)))
        EXPECT(*(float *)result.array.data == 42);
    free(json);
    convd_free(result.array.data);
    convd_future_free(future);
    convd_close(client);
    return code;
}

static void test_each_allocation_failing(const char *url, int (*use_client)(const char *url))
{
    int failure_count = 0;
    for (long failing_index = 1; failing_index == 1 || allocations_until_failure <= 0;
         failing_index++) {
        allocations_until_failure = failing_index;
        int code = use_client(url);
        EXPECT(code == CONVD_OK || code == CONVD_OUT_OF_MEMORY);
        failure_count += code != CONVD_OK;
    }
    allocations_until_failure = 0;
    EXPECT(failure_count >= 10);
}

/* Publishes y = factor * x as "scale". */
static int create_scaling_model(convd_client *client, double factor, convd_model **model)
{
    const struct convd_node nodes[] = {{.kind = CONVD_NODE_INPUT, .shape = CONVD_INTS(1)},
                                       {.kind = CONVD_NODE_NUMBERS, .numbers = &factor},
                                       {.kind = CONVD_NODE_MULTIPLY, .inputs = CONVD_PLACES(0, 1)}};
    struct convd_graph graph = {.nodes = nodes, .node_count = 3, .outputs = CONVD_PLACES(2)};
    return convd_model_create(client, &graph, "scale", 0, model);
}

static void check_scaling_model(convd_client *client, convd_model *model, float expected)
{
    float x = 1, y = 0;
    struct convd_job job = {
        .model = model, .a = CONVD_ARRAY(CONVD_F32, &x, 1), .out = CONVD_ARRAY(CONVD_F32, &y, 1)};
    struct convd_result result;
    EXPECT(convd_run(client, &job, &result) == CONVD_OK && y == expected);
    y = 0;
    convd_future *future;
    EXPECT_OK(convd_submit(client, &job, &future));
    EXPECT(convd_wait(future, -1, &result) == CONVD_OK && y == expected);
    convd_future_free(future);
    struct convd_model_info info;
    EXPECT(convd_model_describe(&job, CONVD_PORTS, &info) == CONVD_OK && info.output_count == 1);
}

static void test_model_versions(convd_client *client)
{
    convd_model *first, *second, *following, *pinned;
    EXPECT_OK(create_scaling_model(client, 2, &first));
    EXPECT_OK(convd_model_follow(client, nullptr, "scale", &following));
    check_scaling_model(client, following, 2);
    EXPECT_OK(create_scaling_model(client, 3, &second));
    check_scaling_model(client, following, 3);
    check_scaling_model(client, first, 2);
    EXPECT_OK(convd_model_pin(following, &pinned));
    EXPECT(!convd_model_get_version(following));
    convd_model_free(following);
    EXPECT(strcmp(convd_model_get_version(pinned), convd_model_get_version(second)) == 0);
    EXPECT(strcmp(convd_model_get_version(pinned), convd_model_get_version(first)) != 0);

    char *json;
    EXPECT(!convd_list_names(client, &json) && strstr(json, convd_model_get_version(pinned)));
    free(json);
    EXPECT_OK(convd_delete(client, nullptr, "scale"));
    convd_model_free(first);
    convd_model_free(second);
    check_scaling_model(client, pinned, 3);
    convd_model_free(pinned);
}

/* The strides make the job's request several times larger than any earlier one of its client. */
static void test_model_with_many_inputs(convd_client *owner, const char *url)
{
    static struct convd_node nodes[CONVD_MAX_PORTS + 1];
    static struct convd_input inputs[CONVD_MAX_PORTS];
    static float x[CONVD_MAX_PORTS];
    for (int i = 0; i < CONVD_MAX_PORTS; i++) {
        nodes[i] = (struct convd_node){.kind = CONVD_NODE_INPUT,
                                       .shape = CONVD_INTS(1, 1, 1, 1, 1, 1, 1, 1)};
        x[i] = (float)i;
        inputs[i].array = CONVD_ARRAY(CONVD_F32, &x[i], 1, 1, 1, 1, 1, 1, 1, 1);
        inputs[i].array.strided = true;
        for (int axis = 0; axis < CONVD_MAX_RANK; axis++)
            inputs[i].array.strides[axis] = 1 << 30;
    }
    nodes[CONVD_MAX_PORTS] =
        (struct convd_node){.kind = CONVD_NODE_ADD, .inputs = CONVD_PLACES(1, CONVD_MAX_PORTS - 1)};
    struct convd_graph graph = {.nodes = nodes,
                                .node_count = CONVD_MAX_PORTS + 1,
                                .outputs = CONVD_PLACES(CONVD_MAX_PORTS)};
    convd_model *created;
    EXPECT_OK(convd_model_create(owner, &graph, "many_inputs", 0, &created));

    convd_client *client = connect_client(url, TIMEOUT_SECONDS);
    struct convd_job job = {};
    EXPECT_OK(convd_model_open(client, nullptr, "many_inputs", &job.model));
    struct convd_operands operands = {
        .inputs = inputs, .input_count = CONVD_MAX_PORTS, .output_count = 1};
    struct convd_result result;
    EXPECT_OK(convd_model_run(&job, &operands, &result));
    EXPECT(*(float *)result.array.data == CONVD_MAX_PORTS);
    convd_free(result.array.data);
    convd_model_free(job.model);
    convd_close(client);
    convd_model_free(created);
    EXPECT_OK(convd_delete(owner, nullptr, "many_inputs"));
}

static int use_models(const char *url)
{
    convd_client *client;
    convd_model *created = nullptr, *following = nullptr, *pinned = nullptr;
    int code = convd_connect(&(struct convd_options){.url = url, .token = TOKEN}, &client);
    if (!code && !(code = create_scaling_model(client, 2, &created)) &&
        !(code = convd_model_follow(client, nullptr, "scale", &following)) &&
        !(code = convd_model_pin(following, &pinned)))
        EXPECT(strcmp(convd_model_get_version(pinned), convd_model_get_version(created)) == 0);
    convd_model_free(created);
    convd_model_free(following);
    convd_model_free(pinned);
    convd_close(client);
    return code;
}

/* SIGPIPE keeps its default action, so raising it would end this program. */
static void test_restart(convd_client *client)
{
    char *json;
    stop_daemon();
    for (int i = 0; i < 2; i++)
        EXPECT(convd_status(client, &json) == CONVD_UNAVAILABLE && !json);
    start_daemon();
    check_doubling(client, 5, false);
}

int main(int argument_count, char **arguments)
{
    EXPECT(argument_count == 2);
    daemon_path = arguments[1];
    signal(SIGPIPE, SIG_DFL);
    prepare_directory();
    start_daemon();
    const char *urls[] = {local_url, remote_url};
    for (int i = 0; i < 2; i++) {
        convd_client *client = connect_client(urls[i], TIMEOUT_SECONDS);
        test_invalid_arguments(client);
        test_tensors(client);
#ifndef __SANITIZE_THREAD__ /* which forbids a thread in the child of a threaded process */
        test_fork(client);
#endif
        test_threads(client);
        test_future(client);
        test_model_versions(client);
        test_model_with_many_inputs(client, urls[i]);
        test_timeout_and_close(urls[i]);
        test_restart(client);
        test_each_allocation_failing(urls[i], use_tensors_and_futures);
        test_each_allocation_failing(urls[i], use_models);
        convd_close(client);
    }
    stop_daemon();
    return nftw(directory, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}
