#include "client/convctl/output/atomic_file.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/convctl/error.h"

struct destination {
    char path[PATH_MAX], directory[PATH_MAX]; /* with symbolic links resolved */
    bool exists;
    struct stat status;
};

/* The static functions in this file set errno when they fail. */

static bool resolve_destination(const char *path, struct destination *destination)
{
    destination->exists = stat(path, &destination->status) == 0;
    if (!destination->exists && errno != ENOENT)
        return false;
    if (destination->exists && S_ISDIR(destination->status.st_mode)) {
        errno = EISDIR;
        return false;
    }
    if (!realpath(path, destination->path))
        snprintf(destination->path, sizeof destination->path, "%s", path);
    if (destination->exists && access(path, W_OK) != 0)
        return false;
    if (destination->exists && !S_ISREG(destination->status.st_mode))
        return true;

    char copy[PATH_MAX];
    memcpy(copy, destination->path, sizeof copy);
    snprintf(destination->directory, sizeof destination->directory, "%s", dirname(copy));
    return access(destination->directory, W_OK | X_OK) == 0;
}

/* Closes `file`, preserving errno if `written` is false. Returns true if both steps succeeded. */
static bool close_file(FILE *file, bool written)
{
    int saved_errno = errno;
    bool closed = fclose(file) == 0;
    if (!written)
        errno = saved_errno;
    return written && closed;
}

static mode_t get_file_mode(const struct destination *destination)
{
    mode_t mask = umask(0);
    umask(mask);
    return destination->exists ? destination->status.st_mode & 0777 : 0666 & ~mask;
}

static bool write_temporary_file(int descriptor, const struct destination *destination,
                                 struct output_content content)
{
    FILE *file = fdopen(descriptor, "wb");
    if (!file) {
        close(descriptor);
        return false;
    }
    fchmod(descriptor, get_file_mode(destination)); /* Some file systems have no modes. */
    /* Waits for the disk only if existing data is about to be replaced. */
    return close_file(file, content.write(file, content.source) &&
                                (!destination->exists || fsync(descriptor) == 0));
}

static bool replace_file(const struct destination *destination, struct output_content content)
{
    char temporary_path[PATH_MAX + 32];
    snprintf(temporary_path, sizeof temporary_path, "%s/.convctl-XXXXXX", destination->directory);
    int descriptor = mkstemp(temporary_path);
    if (descriptor < 0)
        return false;
    if (write_temporary_file(descriptor, destination, content) &&
        rename(temporary_path, destination->path) == 0)
        return true;
    int saved_errno = errno;
    unlink(temporary_path);
    errno = saved_errno;
    return false;
}

static bool write_content(const char *path, struct output_content content)
{
    struct destination destination;
    if (strcmp(path, "-") == 0)
        return content.write(stdout, content.source);
    if (!resolve_destination(path, &destination))
        return false;
    if (destination.exists && !S_ISREG(destination.status.st_mode)) {
        FILE *file = fopen(path, "wbe");
        return file && close_file(file, content.write(file, content.source));
    }

    /* Blocks signals until the temporary file has been renamed or removed. */
    sigset_t all_signals, previous_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_BLOCK, &all_signals, &previous_mask);
    bool written = replace_file(&destination, content);
    pthread_sigmask(SIG_SETMASK, &previous_mask, nullptr);
    return written;
}

bool output_check_writable(const char *path)
{
    struct destination destination;
    return strcmp(path, "-") == 0 || resolve_destination(path, &destination) ||
           set_error("cannot write %s: %s", path, strerror(errno));
}

bool output_write(const char *path, struct output_content content)
{
    return write_content(path, content) || set_error("cannot write %s: %s", path, strerror(errno));
}
