/* The C client of feature_matrix.py, which creates the tensors "x" and "w", their result "y", and
 * the model "layer". Prints the median time of one use of a feature, in seconds. */
#include <convd_graph.h>
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/bench/timing_samples.h"

constexpr int FUTURE_COUNT = 4;
constexpr int MAX_SAMPLES = 20000;

static convd_client *client;
static convd_model *model;
static struct convd_array x, w, y, resident_x, resident_w, resident_y;

static void check_status(int code)
{
    if (code)
        errx(1, "%s", convd_message());
}

static size_t get_array_bytes(const struct convd_array *array)
{
    return (size_t)(array->shape[0] * array->strides[0]) * sizeof(float);
}

static void free_array(struct convd_array array)
{
    if (array.handle.session)
        check_status(convd_release(client, &array));
    else
        convd_free(array.data);
}

static struct convd_array run_job(struct convd_job job)
{
    struct convd_result result;
    check_status(convd_run(client, &job, &result));
    return result.array;
}

static struct convd_array use_job(void)
{
    return run_job((struct convd_job){.a = x, .b = w});
}

static struct convd_array use_resident(void)
{
    return run_job((struct convd_job){.a = resident_x, .b = resident_w, .resident = true});
}

static struct convd_array use_model(void)
{
    return run_job((struct convd_job){.model = model, .a = x});
}

static struct convd_array use_futures(void)
{
    convd_future *futures[FUTURE_COUNT];
    struct convd_result result = {};
    for (int i = 0; i < FUTURE_COUNT; i++)
        check_status(convd_submit(client, &(struct convd_job){.a = x, .b = w}, &futures[i]));
    for (int i = 0; i < FUTURE_COUNT; i++) {
        free_array(result.array);
        check_status(convd_wait(futures[i], -1, &result));
        convd_future_free(futures[i]);
    }
    return result.array;
}

static struct convd_array use_upload(void)
{
    struct convd_array tensor;
    check_status(convd_upload(client, &y, nullptr, 0, &tensor));
    return tensor;
}

static struct convd_array download_tensor(const struct convd_array *tensor)
{
    struct convd_array array;
    check_status(convd_download(client, tensor, 0, &array));
    return array;
}

static struct convd_array use_download(void)
{
    return download_tensor(&resident_y);
}

/* Opens the tensor `name` as `tensor`. Returns a copy in heap memory, where most programs keep
 * their data. */
static struct convd_array open_named_tensor(const char *name, struct convd_array *tensor)
{
    check_status(convd_open(client, nullptr, name, tensor));
    struct convd_array downloaded = download_tensor(tensor), copy = downloaded;
    if (!(copy.data = malloc(get_array_bytes(&copy))))
        err(1, "malloc");
    memcpy(copy.data, downloaded.data, get_array_bytes(&copy));
    free_array(downloaded);
    return copy;
}

static double time_feature(struct convd_array (*use)(void), double seconds)
{
    struct convd_array first = use(),
                       actual = first.handle.session ? download_tensor(&first) : first;
    if (memcmp(actual.data, y.data, get_array_bytes(&y)) != 0)
        errx(1, "the result differs from tensor y");
    if (first.handle.session)
        free_array(actual);
    free_array(first);

    static double samples[MAX_SAMPLES];
    int count = 0;
    for (int64_t end = clock_get_ns() + clock_from_seconds(seconds);
         count < 3 || (count < MAX_SAMPLES && clock_get_ns() < end); count++) {
        int64_t start = clock_get_ns();
        free_array(use());
        samples[count] = (double)(clock_get_ns() - start) / SECOND_NS;
    }
    return compute_median(samples, count);
}

int main(int count, char **arguments)
{
    static const struct {
        const char *name;
        struct convd_array (*use)(void);
    } features[] = {{"job", use_job},       {"resident", use_resident}, {"futures", use_futures},
                    {"upload", use_upload}, {"download", use_download}, {"model", use_model}};
    if (count != 3)
        errx(2, "usage: feature_matrix FEATURE SECONDS");
    check_status(convd_connect(nullptr, &client));
    check_status(convd_model_open(client, nullptr, "layer", &model));
    x = open_named_tensor("x", &resident_x);
    w = open_named_tensor("w", &resident_w);
    y = open_named_tensor("y", &resident_y);
    for (size_t i = 0; i < sizeof features / sizeof *features; i++)
        if (strcmp(features[i].name, arguments[1]) == 0)
            printf("%g\n", time_feature(features[i].use, strtod(arguments[2], nullptr)));
    convd_model_free(model);
    convd_close(client);
}
