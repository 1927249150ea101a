/* Parses arbitrary text as a job file, and validates each job. */
#include "client/convctl/parse/job_file.h"
#include "tests/fuzz/fuzz.h"

static bool validate_layer(void *, const struct layer_spec *layer)
{
    struct convd_job job;
    CHECK(layer->x.count <= CONVD_MAX_RANK && layer->w.count <= CONVD_MAX_RANK);
    if (layer_to_job(layer, &job))
        CHECK(job.a.dtype != CONVD_NONE && job.a.rank <= CONVD_MAX_RANK);
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    descriptors_read(&(struct descriptor_reader){.visit = validate_layer}, (const char *)bytes,
                     size);
    return 0;
}
