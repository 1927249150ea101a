#include "client/lib/base/user_directory.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

static bool is_private(const char *path, mode_t forbidden_bits)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == geteuid() &&
           !(status.st_mode & forbidden_bits);
}

/* Appends the NULL-terminated `components` to the directory in `variable`. Parents may be writable
 * by their group, as they are under a umask of 002. */
static bool find_below(const char *variable, const char *const *components, bool create,
                       char path[PATH_MAX])
{
    const char *root = secure_getenv(variable);
    if (!root || root[0] != '/' || snprintf(path, PATH_MAX, "%s", root) >= PATH_MAX)
        return false;
    for (; *components; components++) {
        int length = (int)strlen(path), capacity = PATH_MAX - length;
        if (!is_private(path, S_IWOTH) ||
            snprintf(path + length, (size_t)capacity, "/%s", *components) >= capacity)
            return false;
        if (create)
            mkdir(path, S_IRWXU);
    }
    return is_private(path, S_IWGRP | S_IWOTH);
}

bool user_directory_find(bool create, char path[PATH_MAX])
{
    /* Hosts may share a home directory, but not a socket. */
    struct utsname host;
    return find_below("XDG_RUNTIME_DIR", (const char *[]){"convd-on-demand", nullptr}, create,
                      path) ||
           (uname(&host) == 0 &&
            find_below("HOME", (const char *[]){".cache", "convd", host.nodename, nullptr}, create,
                       path));
}
