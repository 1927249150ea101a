/* Writes output files atomically, through a temporary file. The path "-" is standard output. */
#ifndef CLIENT_CONVCTL_OUTPUT_ATOMIC_FILE_H
#define CLIENT_CONVCTL_OUTPUT_ATOMIC_FILE_H

#include <stdio.h>

struct output_content {
    bool (*write)(FILE *file, const void *source); /* flushes; sets errno when it fails */
    const void *source;
};

/* Returns false if `path` is not writable, so that a command can fail before it computes. */
bool output_check_writable(const char *path);
/* Replaces `path` with `content`. Writes directly to a device or a pipe. */
bool output_write(const char *path, struct output_content content);

#endif
