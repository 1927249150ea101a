/* The thread pool that runs the tasks of all CPU jobs, lowest scheduling key first. */
#ifndef ENGINE_CPU_THREAD_POOL_H
#define ENGINE_CPU_THREAD_POOL_H

#include "engine/job.h"

/* Starts `worker_count` workers. Returns NULL if a thread or its memory cannot be obtained. */
struct thread_pool *thread_pool_create(int worker_count);
void thread_pool_destroy(struct thread_pool *pool);

/* Queues `job`, whose buffers must be bound. The pool ends it with job_finish. */
void thread_pool_submit(struct thread_pool *pool, struct job *job);
/* Runs `job`, whose buffers must be bound, and returns after job_finish. The calling thread
 * executes tasks, and one worker is suspended meanwhile. */
void thread_pool_run(struct thread_pool *pool, struct job *job);

/* Makes each thread select a job again after its current task, as needed after a cancellation or a
 * change of scheduling keys. */
void thread_pool_reschedule(struct thread_pool *pool);

#endif
