/* Writes .npy files of version 1.0. */
#include <inttypes.h>

#include "client/convctl/npy/npy.h"
#include "client/convctl/output/atomic_file.h"

constexpr int PREAMBLE_SIZE = 10;
constexpr int DATA_ALIGNMENT = 64;

bool npy_write_stream(FILE *file, const struct convd_array *array)
{
    char text[512];
    int length = sprintf(text, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                         convd_dtype_size(array->dtype) == 1 ? '|' : NPY_NATIVE_ORDER,
                         npy_get_type_code(array->dtype));
    for (int i = 0; i < array->rank; i++)
        length += sprintf(text + length, "%s%" PRId64, i ? ", " : "", array->shape[i]);
    length += sprintf(text + length, "%s), }", array->rank == 1 ? "," : "");
    int padded_length =
        (PREAMBLE_SIZE + length) / DATA_ALIGNMENT * DATA_ALIGNMENT + DATA_ALIGNMENT - PREAMBLE_SIZE;

    size_t bytes = npy_get_data_bytes(array);
    return fprintf(file, "%s%c%c%c%c%-*s\n", NPY_MAGIC, 1, 0, padded_length & 0xff,
                   padded_length >> 8, padded_length - 1, text) > 0 &&
           (bytes == 0 || fwrite(array->data, 1, bytes, file) == bytes) && fflush(file) == 0;
}

static bool write_array(FILE *file, const void *array)
{
    return npy_write_stream(file, array);
}

bool npy_write(const char *path, const struct convd_array *array)
{
    return output_write(path, (struct output_content){write_array, array});
}
