#include "engine/cpu/prefault.h"

#include <string.h>

#include "engine/host_memory_pool.h"

/* A smaller buffer adds at most a few faults to a task. */
constexpr int64_t MIN_PREFAULTED_BYTES = 4 * CPU_HUGE_PAGE_BYTES;

/* A job writes its workspace, its packed buffer and each of its outputs. */
static int count_written_buffers(const struct plan *plan)
{
    return 2 + plan->operand_count - plan->input_count;
}

/* Returns the number of pages to fault in of written buffer `index`, and sets `data` to the first.
 */
static int64_t find_pages(const struct bound_stage *stage, int index, char **data)
{
    const struct plan *plan = stage->plan;
    struct span span = {0, index == 0 ? plan->workspace_bytes : plan->packed_bytes};
    int buffer = index == 0 ? BUFFER_WORKSPACE : BUFFER_PACKED;
    if (index >= 2) {
        int operand = plan->input_count + index - 2;
        span = view_get_span(&plan->operand_views[operand]);
        buffer = operand + (stage->buffer[BUFFER_GRAPH_OPERANDS] ? BUFFER_FIRST_GRAPH_OPERAND : 0);
    }
    char *address = buffers_get_address(stage->buffer, buffer);
    if (!address || span.end - span.begin <= MIN_PREFAULTED_BYTES)
        return 0;
    *data = address + span.begin;
    return ceil_div(span.end - span.begin, CPU_HUGE_PAGE_BYTES);
}

static void fault_in_page(const struct bound_stage *stage, int64_t page_index, void *)
{
    for (int i = 0; i < count_written_buffers(stage->plan); i++) {
        char *data = nullptr;
        int64_t page_count = find_pages(stage, i, &data);
        if (data && page_index < page_count) {
            /* The byte may be in a gap of a strided output, which its owner may be writing. */
            atomic_fetch_add((volatile atomic_char *)(data + page_index * CPU_HUGE_PAGE_BYTES), 0);
            return;
        }
        page_index -= page_count;
    }
}

bool prefault_bind_stage(const struct job *job, struct bound_stage *stage)
{
    *stage = (struct bound_stage){.plan = job->plan, .run = fault_in_page};
    memcpy(stage->buffer, job->buffer, sizeof stage->buffer);
    /* The packed buffer is then a cached one, which is resident already. */
    if (job->first_stage > 0)
        stage->buffer[BUFFER_PACKED] = nullptr;
    for (int i = 0; i < count_written_buffers(job->plan); i++)
        stage->task_count += find_pages(stage, i, &(char *){nullptr});
    return stage->task_count > 0;
}
