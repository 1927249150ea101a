/* Reads .npy files, converting the byte order and float64 data. */
#include <byteswap.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "client/convctl/error.h"
#include "client/convctl/npy/npy.h"
#include "engine/shape/tensor_desc.h"

constexpr int MAX_HEADER_BYTES = 65535;
/* A chunk is small enough to be converted while it is still in the cache. */
constexpr size_t CHUNK_BYTES = 128 * 1024;

static bool read_section(FILE *file, void *bytes, size_t size, const char *section_name)
{
    if (fread(bytes, 1, size, file) == size)
        return true;
    if (ferror(file))
        return set_error("%s", strerror(errno));
    return set_error("truncated: the file ends within its %s", section_name);
}

static bool read_magic(FILE *file)
{
    char magic[NPY_MAGIC_SIZE] = {};
    size_t size = fread(magic, 1, sizeof magic, file);
    if (ferror(file))
        return set_error("%s", strerror(errno));
    if (size == 0)
        return set_error("the file is empty");
    if (memcmp(magic, "PK", 2) == 0)
        return set_error(
            "a zip archive, such as .npz or .pt, not a .npy file; save the array with numpy.save");
    return memcmp(magic, NPY_MAGIC, size) == 0 ||
           set_error("not a .npy file; save the array with numpy.save");
}

static bool read_header(FILE *file, struct npy_header *header)
{
    unsigned char version[2], length_bytes[4] = {};
    if (!read_magic(file) || !read_section(file, version, sizeof version, "header"))
        return false;
    if (version[0] < 1 || version[0] > 3 || version[1] != 0)
        return set_error("unsupported .npy version %d.%d: expected 1.0, 2.0 or 3.0", version[0],
                         version[1]);
    if (!read_section(file, length_bytes, version[0] == 1 ? 2 : 4, "header"))
        return false;
    size_t length = length_bytes[0] | length_bytes[1] << 8 | length_bytes[2] << 16 |
                    (size_t)length_bytes[3] << 24;
    if (length > MAX_HEADER_BYTES)
        return set_error("the header has %zu bytes; the limit is %d", length, MAX_HEADER_BYTES);

    char text[MAX_HEADER_BYTES + 1];
    text[length] = '\0';
    return read_section(file, text, length, "header") && npy_parse_header(text, header);
}

/* Rejects a truncated file before memory is allocated for the size that its header declares. */
static bool check_file_size(FILE *file, const struct npy_header *header)
{
    struct stat status;
    if (fstat(fileno(file), &status) != 0 || !S_ISREG(status.st_mode))
        return true;
    long long actual_bytes = status.st_size - ftello(file);
    long long expected_bytes = npy_get_data_bytes(&header->array) * (header->is_float64 ? 2 : 1);
    return actual_bytes >= expected_bytes ||
           set_error("truncated: its shape needs %lld bytes of data, but it has %lld",
                     expected_bytes, actual_bytes);
}

bool npy_open(const char *path, struct npy_reader *reader)
{
    reader->path = path;
    reader->file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rbe");
    if (!reader->file)
        return set_error("%s: %s", path, strerror(errno));
    return (read_header(reader->file, &reader->header) &&
            check_file_size(reader->file, &reader->header)) ||
           prefix_error("%s", path);
}

static void swap_bytes(void *data, size_t bytes, int64_t item_size)
{
    if (item_size == 2)
        for (uint16_t *item = data, *end = item + bytes / 2; item < end; item++)
            *item = bswap_16(*item);
    if (item_size == 4)
        for (uint32_t *item = data, *end = item + bytes / 4; item < end; item++)
            *item = bswap_32(*item);
    if (item_size == 8)
        for (uint64_t *item = data, *end = item + bytes / 8; item < end; item++)
            *item = bswap_64(*item);
}

static bool read_float64(FILE *file, float *data, size_t count, bool is_byte_swapped)
{
    union {
        uint64_t bits;
        double value;
    } doubles[CHUNK_BYTES / sizeof(float)];
    if (!read_section(file, doubles, count * sizeof *doubles, "data"))
        return false;
    if (is_byte_swapped)
        for (size_t i = 0; i < count; i++)
            doubles[i].bits = bswap_64(doubles[i].bits);
    for (size_t i = 0; i < count; i++)
        data[i] = (float)doubles[i].value;
    return true;
}

static bool read_chunk(struct npy_reader *reader, void *data, size_t bytes)
{
    const struct npy_header *header = &reader->header;
    if (header->is_float64)
        return read_float64(reader->file, data, bytes / sizeof(float), header->is_byte_swapped);
    if (!read_section(reader->file, data, bytes, "data"))
        return false;
    if (header->is_byte_swapped)
        swap_bytes(data, bytes, dtype_get_size((enum dtype)header->array.dtype));
    return true;
}

bool npy_read(struct npy_reader *reader, void *data)
{
    size_t total_bytes = npy_get_data_bytes(&reader->header.array);
    for (size_t offset = 0; offset < total_bytes; offset += CHUNK_BYTES) {
        size_t remaining = total_bytes - offset;
        if (!read_chunk(reader, (char *)data + offset,
                        remaining < CHUNK_BYTES ? remaining : CHUNK_BYTES))
            return prefix_error("%s", reader->path);
    }
    return true;
}

void npy_close(struct npy_reader *reader)
{
    if (reader->file && reader->file != stdin)
        fclose(reader->file);
    reader->file = nullptr;
}
