"""Times the daemon under load: its scheduler, its isolation of tenants and its throughput.

Each benchmark starts a private daemon, and prints its figures beside their targets.
"""

import argparse
import contextlib
import functools
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
from daemon_process import BUILD_DIR, Daemon, find_free_port

sys.path.insert(0, str(BUILD_DIR / "python"))
import convd
from heavy_workloads import WORKLOADS, create_model_loader

PROCESSES = multiprocessing.get_context("fork")
TOKENS = {"light": "light-" + "1" * 26, "heavy": "heavy-" + "3" * 26}
DEADLINE_SECONDS = 0.02
SMALL_X, SMALL_W = (1, 32, 14, 14), (32, 32, 3, 3)


def report_result(name, figure, target, met):
    print(f"{name}: {figure} (target: {target}){'' if met else '  MISSED'}", flush=True)
    return met


def make_random_array(shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def make_shared_job(client, x_shape, w_shape):
    """Returns a function that runs a convolution on shared memory, without copies."""
    x, w = client.empty(x_shape), client.upload(make_random_array(w_shape))
    x[...] = make_random_array(x_shape)
    out = client.empty((x_shape[0], w_shape[0], *x_shape[2:]))
    return lambda: client.conv(x, w, padding=1, out=out)


def find_shapes_for_duration(daemon, seconds):
    """Returns the shapes of a convolution that takes about `seconds` on the idle daemon."""
    with daemon.connect() as client:
        batch = 1
        while True:
            shapes = (batch, 128, 28, 28), (128, 128, 3, 3)
            job = make_shared_job(client, *shapes)
            elapsed = min(time_call(job) for _ in range(3))
            if elapsed > seconds / 4:
                return (max(1, round(batch * seconds / elapsed)), *shapes[0][1:]), shapes[1]
            batch *= 4


def time_call(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


@contextlib.contextmanager
def run_clients(factories):
    """Runs each factory's job in a loop in its own process. Yields a completed-job counter."""
    counts = PROCESSES.RawArray("q", 8 * len(factories))
    ready = PROCESSES.Barrier(len(factories) + 1)

    def run_client(index):
        job = factories[index]()
        ready.wait()
        while True:
            job()
            counts[8 * index] += 1

    workers = [PROCESSES.Process(target=run_client, args=(i,)) for i in range(len(factories))]
    for worker in workers:
        worker.start()
    try:
        ready.wait(60)
        yield lambda: sum(counts)
        assert all(worker.is_alive() for worker in workers), "a client failed"
    finally:
        for worker in workers:
            worker.kill()
        for worker in workers:
            worker.join()


def measure_rate(factories, seconds):
    with run_clients(factories) as get_completed_count:
        time.sleep(seconds / 4)
        before = get_completed_count()
        elapsed = time_call(lambda: time.sleep(seconds))
        return (get_completed_count() - before) / elapsed


def measure_latency(options):
    with Daemon(devices=options.device) as daemon:
        shapes = find_shapes_for_duration(daemon, 0.1)

        def make_queued_job():
            client = daemon.connect()
            x, w = (
                client.upload(make_random_array(shapes[0])),
                client.upload(make_random_array(shapes[1])),
            )
            queue = [client.submit.conv(x, w, padding=1, resident=True)]

            def job():
                queue.append(client.submit.conv(x, w, padding=1, resident=True))
                queue.pop(0).result().free()

            return job

        met = True
        with run_clients([make_queued_job] * 8), daemon.connect() as client:
            # The first runs on the daemon's loop, and the second goes through the scheduler.
            for name, x, w in [
                ("tiny", (1, 3, 8, 8), (4, 3, 3, 3)),
                ("small", (1, 64, 28, 28), (64, 64, 3, 3)),
            ]:
                job, times = make_shared_job(client, x, w), []
                end = time.monotonic() + options.seconds
                while time.monotonic() < end:
                    times.append(1000 * time_call(job))
                    # Stays within its fair share of 1/9, beyond which it would be queued.
                    time.sleep(0.008)
                median, p99 = np.percentile(times, [50, 99])
                figure = f"median {median:.2f} ms, p99 {p99:.2f} ms"
                met &= report_result(
                    f"{name} job beside 8 busy clients", figure, "p99 10 ms", p99 < 10
                )
    return met


def sample_milliseconds(actions, seconds):
    """Calls `actions` in turn for `seconds`, and returns each one's durations."""
    samples, end = [[] for _ in actions], time.monotonic() + seconds
    while time.monotonic() < end:
        for action, durations in zip(actions, samples, strict=True):
            durations.append(1000 * time_call(action))
            time.sleep(0.002)
    return samples


def expect_deadline(run_job):
    """Returns an action that calls `run_job` with a deadline, which the job may also meet."""

    def run_with_deadline():
        try:
            run_job(deadline=DEADLINE_SECONDS)
        except convd.Error as error:
            if error.code != "deadline_exceeded":
                raise

    return run_with_deadline


def report_latency(name, durations):
    p99 = np.percentile(durations, 99)
    return report_result(
        name, f"p99 {p99:.1f} ms, max {max(durations):.1f} ms", "p99 10 ms", p99 < 10
    )


def report_deadline(name, durations):
    overrun = max(0, max(durations) - 1000 * DEADLINE_SECONDS)
    return report_result(name, f"at most {overrun:.1f} ms late", "50 ms", overrun < 50)


def measure_workload(daemon, name, create_workload, seconds):
    """Times one tenant's jobs and deadlines beside another's workload, then that one's deadline."""

    def connect_heavy(transport="local"):
        return daemon.connect(transport, token=TOKENS["heavy"])

    with daemon.connect(token=TOKENS["light"]) as client:
        # The first runs on the daemon's loop, and the second on the device's threads.
        tiny_jobs = [
            make_shared_job(client, (1, 3, 8, 8), (4, 3, 3, 3)),
            make_shared_job(client, (1, 32, 32, 32), (32, 32, 3, 3)),
        ]
        matrix = client.upload(make_random_array((1024, 1024)))
        late_job = expect_deadline(
            functools.partial(client.matmul, matrix, matrix, solver="naive", resident=True)
        )
        with run_clients([lambda: create_workload(connect_heavy).run]):
            on_loop, on_device = sample_milliseconds(tiny_jobs, seconds)
            (late,) = sample_milliseconds([late_job], seconds / 4)
    met = report_latency(f"{name}: tiny job on the loop", on_loop)
    met &= report_latency(f"{name}: tiny job on the device", on_device)
    met &= report_deadline(f"{name}: other tenant's deadline", late)
    workload = create_workload(connect_heavy)
    if workload.accepts_deadline:
        (own,) = sample_milliseconds([expect_deadline(workload.run)], seconds / 4)
        met &= report_deadline(f"{name}: own deadline", own)
    return met


def measure_isolation(options):
    config = "".join(f"[tenant {name}]\ntoken = {token}\n" for name, token in TOKENS.items())
    met = True
    for name in options.workload or WORKLOADS:
        with Daemon(config=config, tcp=True, devices=options.device) as daemon:
            met &= measure_workload(daemon, name, WORKLOADS[name], options.seconds)
    return met


def measure_loading(options):
    with Daemon(devices=options.device) as daemon, daemon.connect() as client:
        # Too long to run on the daemon's loop, so it competes with the packing of filters.
        graph, x = convd.Graph(), make_random_array((1, 64, 28, 28))
        y = graph.node("conv", graph.input(x.shape), make_random_array((64, 64, 3, 3)))
        run_model = functools.partial(client.load_graph(graph, y), x)
        run_model()
        with run_clients([lambda: create_model_loader(daemon.connect).run]):
            (durations,) = sample_milliseconds([run_model], options.seconds)
    return report_latency("a model while its tenant loads others", durations)


def measure_shares(options):
    config = "".join(
        f"[tenant {name}]\ntoken = {token}\nweight = {token[-1]}\n"
        for name, token in TOKENS.items()
    )
    met = True
    with Daemon(config=config, devices=options.device) as daemon:
        shapes = find_shapes_for_duration(daemon, 0.02)

        def make_job_factory(name):
            return lambda: make_shared_job(daemon.connect(token=TOKENS[name]), *shapes)

        def get_device_times():
            with daemon.connect() as client:
                times = {t["name"]: t["device_us"] for t in client.status()["tenants"]}
            return np.array([times[name] for name in TOKENS])

        for light, heavy in [(1, 1), (8, 1), (1, 8)]:
            with run_clients(
                [make_job_factory("light")] * light + [make_job_factory("heavy")] * heavy
            ):
                time.sleep(0.2)
                before = get_device_times()
                time.sleep(options.seconds)
                used = get_device_times() - before
            ratio = used[1] / used[0]
            name = f"weights 1:3 with {light} and {heavy} connections"
            met &= report_result(name, f"1:{ratio:.2f}", "within 10%", abs(ratio / 3 - 1) <= 0.1)
    return met


def serve_onnx_runtime(port):
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    import onnx
    import onnxruntime

    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)],
        "conv",
        [onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, SMALL_X)],
        [onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [onnx.numpy_helper.from_array(make_random_array(SMALL_W), "w")],
    )
    model = onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    # Requests already fill the cores, so threads within one would only spin.
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)

    def run(request, _context):
        x = np.frombuffer(request, np.float32).reshape(SMALL_X)
        return session.run(None, {"x": x})[0].tobytes()

    server = grpc.server(ThreadPoolExecutor(multiprocessing.cpu_count()))
    methods = {"Run": grpc.unary_unary_rpc_method_handler(run)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Conv", methods)])
    server.add_insecure_port(f"127.0.0.1:{port}")
    server.start()
    server.wait_for_termination()


def measure_onnx_runtime_rate(clients, seconds):
    port = find_free_port()

    def make_job():
        import grpc

        channel = grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)])
        call, x = channel.unary_unary("/Conv/Run"), make_random_array(SMALL_X)
        call(x.tobytes(), wait_for_ready=True)
        return lambda: np.frombuffer(call(x.tobytes()), np.float32)

    server = PROCESSES.Process(target=serve_onnx_runtime, args=(port,))
    server.start()
    try:
        return measure_rate([make_job] * clients, seconds)
    finally:
        server.kill()
        server.join()


def measure_throughput(options):
    with Daemon(devices=options.device) as daemon:

        def make_job():
            # Plain arrays in and out, as the peer has.
            client, x = daemon.connect(), make_random_array(SMALL_X)
            w = client.upload(make_random_array(SMALL_W))
            return lambda: client.conv(x, w, padding=1)

        rates = {n: measure_rate([make_job] * n, options.seconds / 2) for n in (1, 2, 4, 16, 64)}
    print("jobs per second, by client count:", {n: round(value) for n, value in rates.items()})
    loaded_rate = rates.pop(64)
    fraction = loaded_rate / max(rates.values())
    met = report_result(
        "64 clients", f"{fraction:.2f} of the best smaller number", "0.9", fraction >= 0.9
    )
    if options.peer:
        peer = measure_onnx_runtime_rate(64, options.seconds / 2)
        figure = f"{loaded_rate / peer:.1f}x ONNX Runtime behind gRPC, at {peer:.0f} a second"
        met &= report_result("64 clients", figure, "2x", loaded_rate >= 2 * peer)
    return met


def main():
    benchmarks = {
        "latency": measure_latency,
        "isolation": measure_isolation,
        "loading": measure_loading,
        "shares": measure_shares,
        "throughput": measure_throughput,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="|".join(benchmarks), help="default: all")
    parser.add_argument("--seconds", type=float, default=3, help="for each measurement")
    parser.add_argument("--device", action="append", help="default: cpu")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="for isolation; default: all"
    )
    parser.add_argument(
        "--no-peer", dest="peer", action="store_false", help="without grpcio and onnxruntime"
    )
    options = parser.parse_args()
    options.device = options.device or ["cpu"]
    if unknown := set(options.names) - set(benchmarks):
        parser.error(f"no benchmark is named {unknown.pop()}")
    results = [benchmarks[name](options) for name in options.names or benchmarks]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
