/* Tests the host's memory budget, the eviction of cache entries, and the limits read from
 * cgroups. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "engine/cpu/host_info.h"
#include "engine/device_registry.h"
#include "engine/host_memory_pool.h"
#include "engine/reclaim.h"
#include "engine/tensor.h"
#include "tests/server/directories.h"
#include "tests/support/c/assertions.h"
#include "tests/support/c/random.h"

static constexpr int64_t MIB = INT64_C(1) << 20;
static constexpr int64_t BUDGET_BYTES = 32 * MIB;

static struct device *cpu;

static struct tensor *create_tensor(struct quota_account *account, int64_t bytes)
{
    struct tensor_desc array = {.dtype = DTYPE_I8, .rank = 1, .shape = {bytes}, .strides = {1}};
    struct tensor *tensor;
    tensor_create(cpu, &array, account, &tensor, &(struct error){});
    return tensor;
}

static void add_cached_buffer(struct tensor *tensor, int key, int64_t bytes)
{
    struct device_buffer *buffer;
    if (device_buffer_create(cpu, bytes, nullptr, &buffer, &(struct error){}))
        return;
    *(int *)buffer->data = key;
    tensor_cache_insert(tensor, buffer, &key, sizeof key);
    device_buffer_release(buffer);
}

/* Also marks the cache entry as recently used. */
static bool has_cached_buffer(struct tensor *tensor, int key)
{
    struct device_buffer *buffer = tensor_cache_lookup(tensor, cpu, &key, sizeof key);
    REQUIRE(!buffer || *(int *)buffer->data == key);
    device_buffer_release(buffer);
    return buffer != nullptr;
}

static void test_quota_evicts_lru_entries_of_same_account(void)
{
    struct quota_account account = {.limit_bytes = 8 * MIB},
                         other_account = {.limit_bytes = 8 * MIB};
    struct tensor *other = create_tensor(&other_account, MIB),
                  *tensor = create_tensor(&account, MIB);
    add_cached_buffer(other, 0, MIB);
    for (int key = 0; key < 4; key++)
        add_cached_buffer(tensor, key, MIB);
    struct device_buffer *in_use = tensor_cache_lookup(tensor, cpu, &(int){}, sizeof(int));
    REQUIRE(has_cached_buffer(tensor, 2) && has_cached_buffer(tensor, 1) &&
            has_cached_buffer(tensor, 3));

    REQUIRE(quota_charge(&account, 4 * MIB));
    REQUIRE(!has_cached_buffer(tensor, 2) && has_cached_buffer(tensor, 1) &&
            has_cached_buffer(tensor, 3));
    REQUIRE(!quota_charge(&account, 9 * MIB) && has_cached_buffer(tensor, 1));
    REQUIRE(!quota_charge(&account, 3 * MIB));
    REQUIRE(has_cached_buffer(tensor, 0) && !has_cached_buffer(tensor, 3) &&
            has_cached_buffer(other, 0));
    device_buffer_release(in_use);
    REQUIRE(quota_charge(&account, 3 * MIB) && account.used_bytes == account.limit_bytes);

    quota_refund(&account, 7 * MIB);
    tensor_release(tensor);
    tensor_release(other);
    REQUIRE(account.used_bytes == 0 && other_account.used_bytes == 0);
}

static void test_host_budget_evicts_across_accounts(void)
{
    struct quota_account first = {.limit_bytes = BUDGET_BYTES},
                         second = {.limit_bytes = BUDGET_BYTES};
    struct tensor *weights = create_tensor(&first, 8 * MIB);
    add_cached_buffer(weights, 0, 8 * MIB);
    add_cached_buffer(weights, 1, 8 * MIB);
    tensor_release(create_tensor(&first, 4 * MIB));
    REQUIRE(memory_get_usage().pooled_bytes == 4 * MIB);

    REQUIRE(quota_charge(&second, 8 * MIB));
    REQUIRE(memory_get_usage().pooled_bytes == 0 && first.used_bytes == 24 * MIB);
    struct tensor *result = create_tensor(&second, 8 * MIB);
    REQUIRE(result && !has_cached_buffer(weights, 0) && has_cached_buffer(weights, 1));
    REQUIRE(!quota_charge(&second, 9 * MIB) && !create_tensor(&second, 9 * MIB));
    REQUIRE(second.used_bytes == 16 * MIB);

    quota_refund(&second, 8 * MIB);
    tensor_release(result);
    tensor_release(weights);
}

enum { THREAD_COUNT = 4, SHARED_TENSOR_COUNT = 16 };
static struct quota_account shared_accounts[2] = {{.limit_bytes = 24 * MIB},
                                                  {.limit_bytes = 24 * MIB}};
static struct tensor *shared_tensors[SHARED_TENSOR_COUNT];

static void *use_caches_at_random(void *seed)
{
    struct random random = {*(const uint64_t *)seed};
    for (int i = 0; i < 3000; i++) {
        struct quota_account *account = &shared_accounts[i % 2];
        struct tensor *shared = shared_tensors[random_between(&random, 0, SHARED_TENSOR_COUNT - 1)];
        int key = (int)random_between(&random, 0, TENSOR_CACHE_ENTRIES_PER_DEVICE);
        if (!has_cached_buffer(shared, key))
            add_cached_buffer(shared, key, random_between(&random, 4, MIB));
        struct tensor *temporary = create_tensor(account, random_between(&random, 1, 6 * MIB));
        if (temporary)
            add_cached_buffer(temporary, key, MIB / 2);
        REQUIRE(account->used_bytes <= account->limit_bytes);
        tensor_release(temporary);
    }
    return nullptr;
}

static void test_concurrent_eviction_loses_no_bytes(void)
{
    int64_t initial_eviction_count = cache_get_eviction_count();
    for (int i = 0; i < SHARED_TENSOR_COUNT; i++)
        shared_tensors[i] = create_tensor(&shared_accounts[i % 2], 1024);
    pthread_t threads[THREAD_COUNT];
    uint64_t seeds[THREAD_COUNT] = {1, 2, 3, 4};
    for (int i = 0; i < THREAD_COUNT; i++)
        REQUIRE(pthread_create(&threads[i], nullptr, use_caches_at_random, &seeds[i]) == 0);
    for (int i = 0; i < THREAD_COUNT; i++)
        pthread_join(threads[i], nullptr);
    for (int i = 0; i < SHARED_TENSOR_COUNT; i++)
        tensor_release(shared_tensors[i]);
    REQUIRE(shared_accounts[0].used_bytes == 0 && shared_accounts[1].used_bytes == 0);
    REQUIRE(cache_get_eviction_count() > initial_eviction_count);
}

static void write_file(const char *directory, const char *relative_path, const char *text)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, relative_path);
    for (char *slash = path + strlen(directory); (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "w");
    REQUIRE(file && fputs(text, file) >= 0 && fclose(file) == 0);
}

static void check_cgroup_limits(const char *directory, const char *membership, int64_t memory_bytes,
                                int64_t cpu_count)
{
    set_failure_context("%s", membership);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/membership", directory);
    write_file(directory, "membership", membership);
    struct cgroup_limits limits = host_read_cgroup_limits(path, directory);
    REQUIRE(limits.memory_bytes == memory_bytes && limits.cpu_count == cpu_count);
}

static void test_cgroup_limits(void)
{
    char directory[] = "/tmp/convd-cgroup-XXXXXX";
    REQUIRE(mkdtemp(directory));
    write_file(directory, "slice/memory.max", "3000\n");
    write_file(directory, "slice/cpu.max", "250000 100000\n");
    write_file(directory, "slice/unit/memory.max", "max\n");
    write_file(directory, "slice/unit/cpu.max", "max 100000\n");
    write_file(directory, "slice/throttled/memory.high", "2000\n");
    check_cgroup_limits(directory, "0::/slice/unit\n", 3000, 3);
    check_cgroup_limits(directory, "0::/slice/throttled\n", 2000, 3);
    check_cgroup_limits(directory, "0::/\n", INT64_MAX, INT64_MAX);

    write_file(directory, "memory/memory.limit_in_bytes", "5000\n");
    write_file(directory, "memory/a/memory.limit_in_bytes", "4000\n");
    write_file(directory, "memory/a/b/memory.limit_in_bytes", "9223372036854771712\n");
    write_file(directory, "cpu/cpu.cfs_quota_us", "-1\n");
    write_file(directory, "cpu/cpu.cfs_period_us", "100000\n");
    write_file(directory, "cpu/c/cpu.cfs_quota_us", "200000\n");
    write_file(directory, "cpu/c/cpu.cfs_period_us", "100000\n");
    check_cgroup_limits(directory, "4:memory:/a/b\n2:cpuacct,cpu:/c\n0::/\n", 4000, 2);
    /* A container's mount does not show the path that its membership names. */
    check_cgroup_limits(directory, "4:memory:/docker/1\n3:cpuset:/c\n2:cpu:/docker/1\n", 5000,
                        INT64_MAX);
    remove_directory(directory);
}

int main(void)
{
    struct error error;
    REQUIRE_OK(device_open("cpu", &(struct device_options){.threads = 1}, &cpu, &error), error);
    host_budget_set_limit(BUDGET_BYTES);
    test_quota_evicts_lru_entries_of_same_account();
    memory_trim();
    test_host_budget_evicts_across_accounts();
    test_concurrent_eviction_loses_no_bytes();
    REQUIRE(host_budget_get().used_bytes == 0 && memory_get_usage().used_bytes == 0);
    device_close(cpu);
    reclaim_wait(0);
    test_cgroup_limits();
}
