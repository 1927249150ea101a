#include "server/state/async_work.h"

static void run_on_pool(uv_work_t *request)
{
    struct async_work *work = CONTAINER_OF(request, struct async_work, request);
    work->run(work);
}

static void complete_on_loop(uv_work_t *request, int)
{
    struct async_work *work = CONTAINER_OF(request, struct async_work, request);
    work->server->pending_work_count--;
    server_record_activity(work->server);
    work->on_completion(work);
}

void async_work_start(struct async_work *work, struct server *server,
                      void (*run)(struct async_work *), void (*on_completion)(struct async_work *))
{
    work->server = server;
    work->run = run;
    work->on_completion = on_completion;
    server->pending_work_count++;
    uv_queue_work(server->loop, &work->request, run_on_pool, complete_on_loop);
}
