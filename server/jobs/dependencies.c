/* Each client has two interval trees, of the addresses that its unfinished jobs read and write. A
 * blocked job waits for one conflicting job at a time, and searches again when that one
 * completes. */
#include "server/jobs/dependencies.h"

#include "server/state/arena.h"

/* A tensor is accessed as a whole, so the address of its structure represents it. */
static struct interval_query get_tensor_range(const struct tensor *tensor)
{
    return (struct interval_query){(intptr_t)tensor, (intptr_t)tensor + 1, 0, INT64_MAX};
}

static void record_access(struct server_job *job, int index)
{
    struct client *client = job->client;
    const struct operand_ref *ref = &job->operand_refs[index];
    bool is_output = index >= job->input_count;
    struct interval_query range = {};
    if (ref->arena) {
        range.begin = (intptr_t)ref->arena->data + ref->span.begin;
        range.end = (intptr_t)ref->arena->data + ref->span.end;
    } else if (ref->tensor && (is_output || dependencies_has_writer(client, ref->tensor))) {
        range = get_tensor_range(ref->tensor);
    }
    if (range.begin == range.end)
        return;
    struct memory_access *access = &job->accesses[index];
    access->job = job;
    access->range = (struct interval){
        .begin = range.begin, .end = range.end, .sequence = job->engine_job.label.number};
    interval_tree_insert(is_output ? &client->writes : &client->reads, &access->range);
}

static struct server_job *get_accessing_job(struct interval *range)
{
    return CONTAINER_OF(range, struct memory_access, range)->job;
}

/* Returns the later of `latest`, which may be NULL, and an earlier access that overlaps `range`. */
static struct interval *find_conflict(const struct interval_tree *tree,
                                      const struct interval *range, struct interval *latest)
{
    if (!range->tree)
        return latest;
    struct interval *conflict = interval_tree_find_last(
        tree, (struct interval_query){range->begin, range->end, latest ? latest->sequence + 1 : 0,
                                      range->sequence - 1});
    return conflict ? conflict : latest;
}

/* Makes `job` wait for an earlier job that it conflicts with, if there is one. */
static void block_on_conflict(struct server_job *job)
{
    const struct client *client = job->client;
    struct interval *latest = nullptr;
    for (int i = job->input_count; i < job->operand_count; i++)
        latest = find_conflict(&client->reads, &job->accesses[i].range, latest);
    for (int i = 0; i < job->operand_count; i++)
        latest = find_conflict(&client->writes, &job->accesses[i].range, latest);
    if (latest)
        list_append(&get_accessing_job(latest)->dependents, &job->in_dependents);
}

void dependencies_add_job(struct server_job *job)
{
    for (int i = 0; i < job->operand_count; i++)
        record_access(job, i);
    block_on_conflict(job);
    list_append(&job->client->unfinished_jobs, &job->in_client);
}

void dependencies_add_result_tensor(struct server_job *job, int index)
{
    record_access(job, index);
}

/* Fails the later jobs that read `output` of `writer`. They never run, so their reads are removed,
 * and no other failing job finds them again. */
static void fail_readers(const struct server_job *writer, const struct interval *output)
{
    struct interval_query query = {output->begin, output->end, output->sequence + 1, INT64_MAX};
    for (struct interval *read; (read = interval_tree_find_last(&writer->client->reads, query));) {
        interval_remove(read);
        server_job_abort(get_accessing_job(read), writer->status.code, writer->status.message);
    }
}

void dependencies_remove_job(struct server_job *job)
{
    for (int i = job->input_count; job->status.code && i < job->operand_count; i++)
        if (job->accesses[i].range.tree)
            fail_readers(job, &job->accesses[i].range);
    for (int i = 0; i < job->operand_count; i++)
        interval_remove(&job->accesses[i].range);
    list_remove(&job->in_dependents);
    list_remove(&job->in_client);
    for (struct link *link; (link = list_pop_front(&job->dependents));) {
        struct server_job *dependent = CONTAINER_OF(link, struct server_job, in_dependents);
        if (dependent->status.code)
            continue;
        block_on_conflict(dependent);
        if (!dependencies_is_blocked(dependent) && dependent->state == JOB_BLOCKED)
            server_job_unblock(dependent);
    }
}

bool dependencies_has_writer(const struct client *client, const struct tensor *tensor)
{
    return interval_tree_find_last(&client->writes, get_tensor_range(tensor)) != nullptr;
}
