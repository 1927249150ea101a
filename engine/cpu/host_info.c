#include "engine/cpu/host_info.h"

#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "engine/shape/view.h"

/* Copies the rest of the first line that starts with `prefix`; leaves `value` empty if none does.
 */
static void read_line(const char *path, const char *prefix, char *value, size_t size)
{
    char line[PATH_MAX];
    value[0] = 0;
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    while (fgets(line, sizeof line, file)) {
        if (!strncmp(line, prefix, strlen(prefix))) {
            const char *rest = line + strlen(prefix);
            rest += strspn(rest, " \t:");
            snprintf(value, size, "%.*s", (int)strcspn(rest, "\n"), rest);
            break;
        }
    }
    fclose(file);
}

/* Returns the positive integer at `index` in the file's first line, or else INT64_MAX. That covers
 * a missing file and both spellings of no limit, "max" and -1. */
static int64_t read_cgroup_value(const char *directory, const char *file_name, int index)
{
    char path[3 * PATH_MAX], text[64], *rest = text;
    snprintf(path, sizeof path, "%s/%s", directory, file_name);
    read_line(path, "", text, sizeof text);
    int64_t value = 0;
    for (int i = 0; i <= index; i++)
        value = strtoll(rest, &rest, 10);
    return value > 0 ? value : INT64_MAX;
}

static void apply_memory_limit(struct cgroup_limits *limits, const char *directory,
                               const char *file_name)
{
    limits->memory_bytes = min64(limits->memory_bytes, read_cgroup_value(directory, file_name, 0));
}

static void apply_cpu_quota(struct cgroup_limits *limits, int64_t quota_us, int64_t period_us)
{
    if (quota_us < INT64_MAX && period_us < INT64_MAX)
        limits->cpu_count = min64(limits->cpu_count, ceil_div(quota_us, period_us));
}

/* A directory has the files of either cgroup version. */
static void apply_group_limits(struct cgroup_limits *limits, const char *directory)
{
    apply_memory_limit(limits, directory, "memory.max");
    apply_memory_limit(limits, directory, "memory.high");
    apply_memory_limit(limits, directory, "memory.limit_in_bytes");
    apply_cpu_quota(limits, read_cgroup_value(directory, "cpu.max", 0),
                    read_cgroup_value(directory, "cpu.max", 1));
    apply_cpu_quota(limits, read_cgroup_value(directory, "cpu.cfs_quota_us", 0),
                    read_cgroup_value(directory, "cpu.cfs_period_us", 0));
}

/* In a container the mount may show only the group itself, which is then read as the root. */
static void apply_hierarchy_limits(struct cgroup_limits *limits, const char *mount_path,
                                   const char *controller, const char *group)
{
    for (int length = (int)strlen(group); length >= 0; length--) {
        if (group[length] && group[length] != '/')
            continue;
        char directory[2 * PATH_MAX];
        snprintf(directory, sizeof directory, "%s/%s%.*s", mount_path, controller, length, group);
        apply_group_limits(limits, directory);
    }
}

struct cgroup_limits host_read_cgroup_limits(const char *membership_path, const char *mount_path)
{
    struct cgroup_limits limits = {INT64_MAX, INT64_MAX};
    FILE *file = fopen(membership_path, "re");
    if (!file)
        return limits;
    /* Each line is "ID:controllers:group". The list of controllers is empty for cgroup v2. */
    for (char line[PATH_MAX]; fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        const char *group = strsep(&rest, "\n");
        for (const char *controller; group && (controller = strsep(&controllers, ","));)
            if (!*controller || !strcmp(controller, "memory") || !strcmp(controller, "cpu"))
                apply_hierarchy_limits(&limits, mount_path, controller, group);
    }
    fclose(file);
    return limits;
}

static struct cgroup_limits read_own_cgroup_limits(void)
{
    return host_read_cgroup_limits("/proc/self/cgroup", "/sys/fs/cgroup");
}

/* `status_field` is the line of /proc/self/status that has the usage of `resource`, in KiB. */
static int64_t get_remaining_rlimit_bytes(int resource, const char *status_field)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX)
        return INT64_MAX;
    char used_kib[64];
    read_line("/proc/self/status", status_field, used_kib, sizeof used_kib);
    return max64((int64_t)limit.rlim_cur - 1024 * strtoll(used_kib, nullptr, 10), 0);
}

int host_get_thread_count(void)
{
    cpu_set_t allowed;
    int64_t core_count = sched_getaffinity(0, sizeof allowed, &allowed)
                             ? sysconf(_SC_NPROCESSORS_ONLN)
                             : CPU_COUNT(&allowed);
    return (int)max64(min64(core_count, read_own_cgroup_limits().cpu_count), 1);
}

int64_t host_get_memory_bytes(void)
{
    int64_t physical_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    return min64(min64(physical_bytes, read_own_cgroup_limits().memory_bytes),
                 min64(get_remaining_rlimit_bytes(RLIMIT_AS, "VmSize"),
                       get_remaining_rlimit_bytes(RLIMIT_DATA, "VmData")));
}

int64_t host_get_l2_bytes(void)
{
    int64_t bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    return bytes > 0 ? min64(max64(bytes, 256 << 10), 2 << 20) : 512 << 10;
}

void host_get_cpu_name(char *name, size_t size)
{
    read_line("/proc/cpuinfo", "model name", name, size);
    if (!name[0])
        read_line("/proc/cpuinfo", "CPU part", name, size);
}
