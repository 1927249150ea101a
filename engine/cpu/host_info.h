/* Queries the host's processors, cache and memory, within the limits of this process's cgroup. */
#ifndef ENGINE_CPU_HOST_INFO_H
#define ENGINE_CPU_HOST_INFO_H

#include <stddef.h>
#include <stdint.h>

/* Returns the number of cores that the affinity mask and the cgroup's CPU quota allow. */
int host_get_thread_count(void);
/* Returns the least of the physical memory, the cgroup's limits, and what remains of RLIMIT_AS and
 * RLIMIT_DATA. */
int64_t host_get_memory_bytes(void);
/* Returns one core's L2 size, clamped to [256 KiB, 2 MiB], or 512 KiB if it is unknown. */
int64_t host_get_l2_bytes(void);
void host_get_cpu_name(char *name, size_t size);

/* INT64_MAX stands for no limit. */
struct cgroup_limits {
    int64_t memory_bytes, cpu_count;
};

/* Returns the tightest cgroup v1 and v2 limits of the groups in `membership_path`, which has the
 * format of /proc/self/cgroup, and of their ancestors. `mount_path` is normally /sys/fs/cgroup. */
struct cgroup_limits host_read_cgroup_limits(const char *membership_path, const char *mount_path);

#endif
