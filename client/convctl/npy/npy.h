/* Reads and writes NumPy's .npy files, versions 1 to 3. Error messages name the file and the cause.
 */
#ifndef CLIENT_CONVCTL_NPY_NPY_H
#define CLIENT_CONVCTL_NPY_NPY_H

#include <stdio.h>

#include "client/include/convd.h"

struct npy_header {
    struct convd_array array; /* has no data; the strides express Fortran order */
    bool is_byte_swapped;     /* the byte order is not native */
    bool is_float64;          /* the data is converted to float32 when read */
};

/* Parses the dictionary that follows the magic, the version and the length. */
bool npy_parse_header(const char *text, struct npy_header *header);

/* Returns NumPy's `descr` for `dtype`, without the byte order. */
const char *npy_get_type_code(enum convd_dtype dtype);

/* Returns the size in bytes of `array`, which must be dense and validated. */
size_t npy_get_data_bytes(const struct convd_array *array);

struct npy_reader {
    const char *path;
    FILE *file;
    struct npy_header header;
};

/* Opens `path`, or standard input for "-", and reads the header. Call npy_close whether or not this
 * succeeds. */
bool npy_open(const char *path, struct npy_reader *reader);
/* Reads the array into `data`, whose size is npy_get_data_bytes. */
bool npy_read(struct npy_reader *reader, void *data);
void npy_close(struct npy_reader *reader);

/* Writes the C-order `array` to `path` through output_write. */
bool npy_write(const char *path, const struct convd_array *array);
/* Writes the C-order `array` to `file`. On failure sets errno, and stores no message. */
bool npy_write_stream(FILE *file, const struct convd_array *array);

constexpr char NPY_MAGIC[] = "\x93NUMPY";
constexpr size_t NPY_MAGIC_SIZE = sizeof NPY_MAGIC - 1;
constexpr char NPY_NATIVE_ORDER = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>';

#endif
