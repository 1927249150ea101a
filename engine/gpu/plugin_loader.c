/* Loads GPU plug-ins, discovers GPUs, and resolves device names. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "engine/gpu/backends/backend.h"
#include "engine/gpu/gpu.h"

/* Loading a vendor's runtime takes time and memory, so discovery first looks for its driver. */
static const struct gpu_family {
    const char *name;
    const char *driver_file;     /* exists only where this vendor's kernel driver is loaded */
    const char *wsl_driver_file; /* exists in WSL, for a GPU of any vendor */
    const char *visibility_variables[3];
} families[] = {
    {"cuda", "/dev/nvidiactl", "/dev/dxg", {"CUDA_VISIBLE_DEVICES"}},
    {"hip",
     "/dev/kfd",
     nullptr,
     {"HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"}},
    {.name = "emulator"},
};
constexpr int FAMILY_COUNT = sizeof families / sizeof families[0];

constexpr int PLUGIN_PATH_SIZE = PATH_MAX + 64;

static bool get_plugin_path(const char *name, char path[PLUGIN_PATH_SIZE], struct error *error)
{
    char program[PATH_MAX];
    if (!realpath("/proc/self/exe", program))
        return !error_set(error, CONVD_DEVICE_FAILED, "cannot resolve /proc/self/exe: %m");
    *strrchr(program, '/') = 0;
    snprintf(path, PLUGIN_PATH_SIZE, "%s/../lib/libconvd_%s.so", program, name);
    return true;
}

const void *gpu_load_plugin(const char *name, const char *symbol, struct error *error)
{
    char path[PLUGIN_PATH_SIZE];
    if (!get_plugin_path(name, path, error))
        return nullptr;
    /* Never closed: vendors' runtimes leave threads and exit handlers behind. */
    void *plugin = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const char *const *version = plugin ? dlsym(plugin, symbol) : nullptr;
    if (!version)
        error_set(error, CONVD_DEVICE_FAILED, "%s", dlerror());
    else if (strcmp(*version, CONVD_VERSION) != 0)
        error_set(error, CONVD_DEVICE_FAILED, "plug-in %s has version %s: expected %s", path,
                  *version, CONVD_VERSION);
    else
        return version;
    return nullptr;
}

static const struct gpu_runtime *load_runtime(const char *family, int *gpu_count,
                                              struct error *error)
{
    const struct gpu_runtime *runtime = gpu_load_plugin(family, "convd_runtime", error);
    int code = runtime ? runtime->count_devices(gpu_count) : 0;
    if (!code)
        return runtime;
    const char *text;
    runtime->describe_error(code, &text);
    error_set(error, CONVD_DEVICE_FAILED, "%s", text);
    return nullptr;
}

/* Returns N if `name` is "<family>:N" with one to three digits, else -1. */
static int parse_device_index(const char *name, const char *family)
{
    size_t length = strlen(family);
    if (strncmp(name, family, length) != 0 || name[length] != ':')
        return -1;
    const char *number = name + length + 1;
    size_t digit_count = strspn(number, "0123456789");
    return digit_count && digit_count < 4 && !number[digit_count] ? (int)strtol(number, nullptr, 10)
                                                                  : -1;
}

enum convd_error gpu_open(const char *name, struct device **device, struct error *error)
{
    static atomic_int unnumbered_emulator_count;
    char numbered_name[sizeof(*device)->name];
    const char *full_name = name;
    if (strcmp(name, "emulator") == 0) {
        int number = unnumbered_emulator_count++ % 1000;
        snprintf(numbered_name, sizeof numbered_name, "emulator:%d", number);
        full_name = numbered_name;
        name = number ? numbered_name : name;
    }
    for (int i = 0; i < FAMILY_COUNT; i++) {
        int index = parse_device_index(full_name, families[i].name), gpu_count = 0;
        if (index < 0)
            continue;
        struct error cause;
        const struct gpu_runtime *runtime = load_runtime(families[i].name, &gpu_count, &cause);
        if (!runtime)
            return error_set(error, CONVD_DEVICE_FAILED, "%s is not available: %s", name,
                             cause.message);
        if (index >= gpu_count)
            return error_set(error, CONVD_DEVICE_FAILED,
                             "%s is not available: the number of %s devices is %d", name,
                             families[i].name, gpu_count);
        return gpu_create(name, runtime, index, device, error);
    }
    return error_set(error, CONVD_INVALID_ARGUMENT,
                     "invalid device name \"%.40s\": expected cpu, cuda:N, hip:N or emulator",
                     name);
}

static bool file_exists(const char *path)
{
    return path && access(path, F_OK) == 0;
}

/* Returns true if the environment hides all GPUs of `family`, with an empty list or -1. */
static bool is_family_hidden(const struct gpu_family *family)
{
    for (size_t i = 0; i < sizeof family->visibility_variables / sizeof(char *); i++) {
        const char *name = family->visibility_variables[i];
        const char *value = name ? getenv(name) : nullptr;
        if (value && (!*value || *value == '-'))
            return true;
    }
    return false;
}

/* Appends the GPUs of `family` to the `*count` entries of `devices`. */
static enum convd_error open_family(const struct gpu_family *family, struct device **devices,
                                    int capacity, int *count, struct error *error)
{
    bool has_driver = file_exists(family->driver_file);
    if (!has_driver && !file_exists(family->wsl_driver_file))
        return CONVD_OK;
    char path[PLUGIN_PATH_SIZE];
    if (!get_plugin_path(family->name, path, error))
        return error->code;

    struct error cause;
    int gpu_count = 0;
    const struct gpu_runtime *runtime = load_runtime(family->name, &gpu_count, &cause);
    if (!runtime && has_driver && file_exists(path) && !is_family_hidden(family))
        return error_set(error, CONVD_DEVICE_FAILED, "%s exists, but %s failed to initialize: %s",
                         family->driver_file, family->name, cause.message);
    if (!runtime)
        fprintf(stderr, "convd: skipping %s: %s\n", family->name, cause.message);
    for (int index = 0; runtime && index < gpu_count && *count < capacity; index++) {
        char name[sizeof(*devices)->name];
        snprintf(name, sizeof name, "%s:%d", family->name, index);
        if (gpu_create(name, runtime, index, &devices[*count], error))
            return error->code;
        ++*count;
    }
    return CONVD_OK;
}

enum convd_error gpu_open_all(struct device **devices, int capacity, int *count,
                              struct error *error)
{
    *count = 0;
    for (int i = 0; i < FAMILY_COUNT; i++)
        if (open_family(&families[i], devices, capacity, count, error))
            return error->code;
    return CONVD_OK;
}
