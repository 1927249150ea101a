/* Parses arbitrary bytes as a .npy file, and checks that an accepted array survives a round trip.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "client/convctl/npy/npy.h"
#include "tests/fuzz/fuzz.h"

static char path[64];
static int descriptor = -1;

/* Reads the file at `path` into `array`, whose data the caller frees. */
static bool load_array(struct convd_array *array)
{
    struct npy_reader reader;
    bool opened = npy_open(path, &reader);
    if (opened) {
        *array = reader.header.array;
        array->data = malloc(npy_get_data_bytes(array) + 1);
        CHECK(npy_read(&reader, array->data));
    }
    npy_close(&reader);
    return opened;
}

static void write_file(const void *bytes, size_t size)
{
    if (descriptor < 0) {
        descriptor = memfd_create("npy", 0);
        snprintf(path, sizeof path, "/proc/self/fd/%d", descriptor);
    }
    CHECK(ftruncate(descriptor, 0) == 0 && pwrite(descriptor, bytes, size, 0) == (ssize_t)size);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    struct convd_array original, reloaded;
    write_file(bytes, size);
    if (!load_array(&original))
        return 0;

    char *written;
    FILE *stream = open_memstream(&written, &size);
    CHECK(npy_write_stream(stream, &original) && fclose(stream) == 0);
    write_file(written, size);
    CHECK(load_array(&reloaded) && reloaded.dtype == original.dtype &&
          reloaded.rank == original.rank);
    CHECK(memcmp(reloaded.shape, original.shape, original.rank * sizeof *original.shape) == 0);
    CHECK(memcmp(reloaded.data, original.data, npy_get_data_bytes(&original)) == 0);
    free(written);
    free(original.data);
    free(reloaded.data);
    return 0;
}
