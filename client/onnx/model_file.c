/* Reads the ONNX file, and the external data files in its directory. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "client/onnx/importer.h"

/* Protobuf's own limit. */
constexpr int64_t MAX_FILE_BYTES = INT32_MAX;
/* Covers the decoded messages of a graph with the maximum node count. */
constexpr size_t DECODING_BUDGET_BYTES = 96 << 20;
/* The allocation budget per byte of file: conversion and folding copy a weight, and a shared weight
 * several times. */
constexpr int64_t BUDGET_PER_FILE_BYTE = 8;
/* Keeps the sum over all files from overflowing. */
constexpr int64_t MAX_BUDGET_BYTES = INT64_C(1) << 53;
/* Opening a pipe must not wait for a writer. */
constexpr int OPEN_FLAGS = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY;

struct decoded_message {
    struct decoded_message *next;
    struct decode_arena arena;
};

static bool read_fully(int fd, char *data, int64_t bytes, int64_t offset)
{
    for (int64_t total_read = 0, read_size; total_read < bytes; total_read += read_size) {
        read_size = TEMP_FAILURE_RETRY(
            pread(fd, data + total_read, (size_t)(bytes - total_read), offset + total_read));
        if (read_size <= 0) {
            errno = read_size ? errno : ENODATA;
            return false;
        }
    }
    return true;
}

static const char *diagnose_format(const char *bytes, size_t size)
{
    static const struct {
        const char *magic, *reason;
    } other_formats[] = {
        {"version https://git-lfs", "it is a Git LFS pointer; fetch the model with `git lfs pull`"},
        {"PK\3\4", "it is a zip archive or a PyTorch checkpoint; use torch.onnx.export"},
        {"\x80\2", "it is a Python pickle; use torch.onnx.export"},
        {"\x1f\x8b", "it is compressed with gzip; decompress it first"},
        {"<", "it holds HTML or XML, as after a failed download"},
        {"{", "it holds JSON; save the model in ONNX's binary format"},
        {"ir_version", "it holds text; save the model in ONNX's binary format"},
    };
    for (size_t i = 0; i < COUNT_OF(other_formats); i++)
        if (size >= strlen(other_formats[i].magic) &&
            memcmp(bytes, other_formats[i].magic, strlen(other_formats[i].magic)) == 0)
            return other_formats[i].reason;
    return size ? "it is truncated, corrupted, too complex to decode, or in another format"
                : "it is empty";
}

/* Returns the message, or NULL. Subtracts its memory from the allocation budget. */
static void *decode_message(struct convd_importer *importer, const ProtobufCMessageDescriptor *type,
                            const void *bytes, size_t size)
{
    struct decoded_message *decoded = importer_allocate(importer, 1, sizeof *decoded);
    if (!decoded)
        return nullptr;
    decoded->next = importer->decoded_messages;
    importer->decoded_messages = decoded;
    void *message =
        decode_arena_unpack_large(&decoded->arena, type, bytes, size, DECODING_BUDGET_BYTES);
    importer->remaining_bytes -=
        (int64_t)(DECODING_BUDGET_BYTES + 2 * size - decoded->arena.remaining_bytes);
    if (decoded->arena.out_of_memory)
        importer_set_error(importer, CONVD_OUT_OF_MEMORY, "out of memory");
    return message;
}

void free_decoded_messages(struct convd_importer *importer)
{
    for (struct decoded_message *each = importer->decoded_messages; each; each = each->next)
        decode_arena_free(&each->arena);
}

const Onnx__Graph *decode_subgraph(struct convd_importer *importer, ProtobufCBinaryData bytes)
{
    const Onnx__Graph *graph =
        decode_message(importer, &onnx__graph__descriptor, bytes.data, bytes.len);
    if (!graph)
        SET_MALFORMED_ERROR(importer, "node \"%s\" has a subgraph that cannot be decoded",
                            importer->node_name);
    return graph;
}

static bool check_model_size(struct convd_importer *importer, uint64_t size)
{
    if (size > MAX_FILE_BYTES)
        SET_MALFORMED_ERROR(importer,
                            "the file has %" PRIu64
                            " bytes, and ONNX's limit is 2 GiB; save the weights as external data",
                            size);
    return !importer->code;
}

const Onnx__Model *decode_model(struct convd_importer *importer, const void *bytes, size_t size)
{
    if (!check_model_size(importer, size))
        return nullptr;
    importer->remaining_bytes += BUDGET_PER_FILE_BYTE * (int64_t)size;
    const Onnx__Model *model = decode_message(importer, &onnx__model__descriptor, bytes, size);
    if (!model || !model->has_ir_version || !model->graph)
        SET_MALFORMED_ERROR(importer, "not an ONNX model: %s", diagnose_format(bytes, size));
    return importer->code ? nullptr : model;
}

static const Onnx__Model *decode_file(struct convd_importer *importer, int fd, size_t size)
{
    const Onnx__Model *model = nullptr;
    char *bytes = malloc(size + 1);
    if (!bytes)
        importer_set_error(importer, CONVD_OUT_OF_MEMORY, "out of memory");
    else if (!read_fully(fd, bytes, (int64_t)size, 0))
        SET_MALFORMED_ERROR(importer, "cannot read the file: %m");
    else
        model = decode_model(importer, bytes, size);
    free(bytes);
    return model;
}

const Onnx__Model *read_model(struct convd_importer *importer, const char *path)
{
    const Onnx__Model *model = nullptr;
    struct stat status;
    int fd = open(path, OPEN_FLAGS);
    if (fd < 0 || fstat(fd, &status) != 0)
        importer_set_error(importer, errno == ENOENT ? CONVD_NOT_FOUND : CONVD_INVALID_ARGUMENT,
                           "%m");
    else if (!S_ISREG(status.st_mode))
        SET_MALFORMED_ERROR(importer, "not a regular file");
    else if (check_model_size(importer, (uint64_t)status.st_size))
        model = decode_file(importer, fd, (size_t)status.st_size);
    if (fd >= 0)
        close(fd);
    char *copy = model ? importer_allocate(importer, (int64_t)strlen(path) + 1, 1) : nullptr;
    if (copy)
        importer->directory = dirname(memcpy(copy, path, strlen(path) + 1));
    return copy ? model : nullptr;
}

/* Opens `location` within `directory`, one component at a time and without following symbolic
 * links, so that a concurrent rename cannot escape it. Returns the descriptor, or -1 with errno
 * set: ELOOP for a link, "..", or an absolute path. */
static int open_beneath(const char *directory, const char *location)
{
    int fd = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    char *rest = strdupa(location);
    for (const char *name; fd >= 0 && (name = strsep(&rest, "/"));) {
        bool escapes = strcmp(name, "..") == 0 || location[0] == '/';
        int next_fd = escapes ? -1 : openat(fd, *name ? name : ".", OPEN_FLAGS | O_NOFOLLOW);
        int reason = escapes ? ELOOP : errno;
        close(fd);
        fd = next_fd;
        errno = reason;
    }
    return fd;
}

struct file_identity {
    uint64_t device, inode;
};

static int compare_files(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct file_identity));
}

/* Increases the allocation budget for a data file: once per inode, however many tensors or paths
 * refer to it. */
static void add_file_to_budget(struct convd_importer *importer, const struct stat *status)
{
    struct file_identity *identity = importer_allocate(importer, 1, sizeof *identity);
    if (!identity)
        return;
    *identity = (struct file_identity){status->st_dev, status->st_ino};
    if (insert_entry(importer, &importer->data_files, identity, compare_files) == identity &&
        importer->remaining_bytes < MAX_BUDGET_BYTES)
        importer->remaining_bytes +=
            BUDGET_PER_FILE_BYTE * (status->st_size < MAX_BUDGET_BYTES ? status->st_size : 0);
}

static const char *find_external_entry(const Onnx__Tensor *tensor, const char *key)
{
    for (size_t i = 0; i < tensor->n_external_data; i++)
        if (strcmp(tensor->external_data[i]->key, key) == 0)
            return tensor->external_data[i]->value;
    return nullptr;
}

/* Returns the external data entry `key` as an integer, `default_value` if it is missing, or -1 if
 * it is not an integer. */
static int64_t get_integer_entry(const Onnx__Tensor *tensor, const char *key, int64_t default_value)
{
    const char *text = find_external_entry(tensor, key);
    char *end = nullptr;
    int64_t value = text ? strtoll(text, &end, 10) : default_value;
    return text && (end == text || *end) ? -1 : value;
}

const void *read_external_data(struct convd_importer *importer, const Onnx__Tensor *tensor,
                               int64_t bytes)
{
    const char *location = find_external_entry(tensor, "location");
    int64_t offset = get_integer_entry(tensor, "offset", 0);
    if (!location || strlen(location) >= FILENAME_MAX || offset < 0 ||
        get_integer_entry(tensor, "length", bytes) != bytes) {
        SET_MALFORMED_ERROR(
            importer,
            "tensor \"%.200s\" has an invalid location, offset or length for its external data",
            tensor->name);
        return nullptr;
    }
    if (!importer->directory) {
        SET_MALFORMED_ERROR(importer,
                            "tensor \"%.200s\" has external data, but the model was given as bytes "
                            "without a directory",
                            tensor->name);
        return nullptr;
    }
    struct stat status;
    int fd = open_beneath(importer->directory, location);
    if (fd < 0 && errno == ELOOP)
        SET_MALFORMED_ERROR(importer,
                            "the external data \"%s\" must be within the model's directory, with "
                            "no symbolic link in its path",
                            location);
    else if (fd < 0 || fstat(fd, &status) != 0)
        SET_MALFORMED_ERROR(
            importer, "cannot open the external data \"%s\", relative to the model's directory: %m",
            location);
    else if (!S_ISREG(status.st_mode))
        SET_MALFORMED_ERROR(importer, "the external data \"%s\" is not a regular file", location);
    else if (offset > status.st_size || bytes > status.st_size - offset)
        SET_MALFORMED_ERROR(
            importer, "the external data \"%s\" is truncated: it ends before tensor \"%.200s\"",
            location, tensor->name);
    else
        add_file_to_budget(importer, &status);
    char *data = importer->code ? nullptr : importer_allocate(importer, bytes, 1);
    if (data && !read_fully(fd, data, bytes, offset))
        SET_MALFORMED_ERROR(importer, "cannot read the external data \"%s\": %m", location);
    if (fd >= 0)
        close(fd);
    return importer->code ? nullptr : data;
}
