#include "server/jobs/decoded_job.h"

#include <stdlib.h>

enum convd_error decoded_job_allocate_operands(struct decoded_job *job, int input_count,
                                               int output_count, struct error *error)
{
    size_t count = (size_t)input_count + (size_t)output_count;
    job->graph_operands = (struct operand_list){.arrays = calloc(count, sizeof(struct tensor_desc)),
                                                .input_count = input_count,
                                                .output_count = output_count};
    job->graph_sources = calloc(count, sizeof *job->graph_sources);
    return job->graph_operands.arrays && job->graph_sources ? CONVD_OK : SET_NO_MEMORY_ERROR(error);
}

enum convd_error decoded_job_check_operands(struct decoded_job *job, struct error *error)
{
    bool is_complete;
    enum convd_error code = graph_check_job(job->graph, &job->graph_operands, &is_complete, error);
    job->needs_shape_inference = !is_complete;
    return code;
}

struct decoded_job decoded_job_move(struct decoded_job *job)
{
    struct decoded_job moved = *job;
    job->graph_operands = (struct operand_list){};
    job->graph_sources = nullptr;
    return moved;
}

void decoded_job_free(struct decoded_job *job)
{
    free(job->graph_operands.arrays);
    free(job->graph_operands.static_values);
    free(job->graph_sources);
    job->graph_operands = (struct operand_list){};
    job->graph_sources = nullptr;
}
