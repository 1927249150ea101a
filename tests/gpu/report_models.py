"""The GPU report's sections on whole requests, from host memory to host memory."""

import copy
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import convd
import numpy as np
import torch
from daemon_process import Daemon
from report_resnet import ResNet
from report_timing import (
    TIMEOUT_SECONDS,
    CapturedFunction,
    Settings,
    format_verdict,
    measure_interleaved,
    set_up_torch,
    time_call,
)

LAYOUTS = torch.contiguous_format, torch.channels_last
MAX_ERROR = 1e-5
TINY_JOB_TARGET_US = 40


def capture_network(
    network: ResNet, x: torch.Tensor, settings: Settings, layout: torch.memory_format
) -> CapturedFunction:
    device = settings.torch_device
    device_network = copy.deepcopy(network).to(device, memory_format=layout)
    return CapturedFunction(lambda x: device_network(x.contiguous(memory_format=layout)), x, device)


def bind_model(
    client: convd.Client, model: convd.Model, x: Any, **options: Any
) -> Callable[[], Any]:
    """Returns a call that runs the model on shared memory, once its kernels have been captured."""
    shared = client.empty(x.shape, np.float32)
    shared[...] = x
    call = functools.partial(model, shared, **options)
    for _ in range(3):
        call()
    return call


def compute_error(actual: Any, expected: Any) -> float:
    return float(np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected))


def compute_reference(network: ResNet, x: torch.Tensor) -> Any:
    return copy.deepcopy(network).double()(x.double()).numpy()


def compare_resnet(client: convd.Client, settings: Settings) -> Iterator[str]:
    network = ResNet(settings.is_smoke_test)
    model = network.load(client)
    yield "\n## ResNet-50, from host memory to host memory\n"
    yield "| Batch | | Time, µs | Relative L2 error | convd's float32 speed |\n" + "|---" * 5 + "|"
    for batch in (1, 2) if settings.is_smoke_test else (1, 32):
        x = torch.randn(batch, 3, network.size, network.size)
        expected = compute_reference(network, x[-1:])
        calls = {
            "convd": [bind_model(client, model, x.numpy())],
            "convd, `tf32`": [bind_model(client, model, x.numpy(), tf32=True)],
        }
        for name, tf32 in ("PyTorch, float32", False), ("PyTorch, TF32", True):
            set_up_torch(tf32)
            calls[name] = [
                capture_network(network, x, settings, layout).run_from_host for layout in LAYOUTS
            ]
        set_up_torch()
        timers = [time_call(call) for group in calls.values() for call in group]
        times = iter(measure_interleaved(timers, 0.15))
        best = {name: min(next(times) for _ in group) for name, group in calls.items()}
        for name, target in zip(calls, (None, None, 2, 1), strict=True):
            error = compute_error(calls[name][0]()[-1:], expected)
            assert name != "convd" or error <= MAX_ERROR, f"convd's error is {error}"
            verdict = format_verdict(best[name] / best["convd"], target) if target else ""
            yield f"| {batch} | {name} | {best[name] * 1e6:.0f} | {error:.1e} | {verdict} |"


def measure_tiny_job(client: convd.Client, settings: Settings) -> Iterator[str]:
    x, w = np.ones((1, 4, 8, 8), np.float32), np.ones((4, 4, 3, 3), np.float32)
    call = functools.partial(client.conv, x, client.upload(w))
    assert (call() == w[0].size).all()
    weights = torch.from_numpy(w).to(settings.torch_device)
    peer = CapturedFunction(
        lambda x: torch.conv2d(x, weights), torch.from_numpy(x), settings.torch_device
    )
    times = measure_interleaved([time_call(call), time_call(peer.run_from_host)], 0.3)
    verdict = "met" if times[0] * 1e6 <= TINY_JOB_TARGET_US else "missed"
    yield "\n## A tiny job's round trip, from Python\n"
    yield f"{times[0] * 1e6:.1f} µs, against a target of {TINY_JOB_TARGET_US} µs: {verdict}."
    yield f"PyTorch takes {times[1] * 1e6:.1f} µs within its own process."


def measure_after_pause(client: convd.Client, settings: Settings) -> Iterator[str]:
    network = ResNet(settings.is_smoke_test)
    x = torch.randn(1, 3, network.size, network.size)
    timer = time_call(bind_model(client, network.load(client), x.numpy()))
    peer_timer = time_call(capture_network(network, x, settings, LAYOUTS[0]).run_from_host)
    warm, peer_warm = measure_interleaved([timer, peer_timer], 0.1)
    pause = 0.1 if settings.is_smoke_test else 10
    time.sleep(pause)
    peer_cold = peer_timer()
    cold = timer()
    yield f"\n## A ResNet-50 request after a pause of {pause} s\n"
    yield f"PyTorch wakes the GPU in {peer_cold * 1e6:.0f} µs ({peer_warm * 1e6:.0f} when warm)."
    yield f"convd then takes {cold * 1e6:.0f} µs ({warm * 1e6:.0f} when warm):"
    yield f"{format_verdict(cold / warm, 1.2, is_maximum=True)}."


def serve_requests(
    url: str | None, settings: Settings, task: Any, barrier: Any, results: Any
) -> None:
    """One worker: sends one image at a time, to convd or to its own copy of the network."""
    x, expected, seconds = task
    if url:
        client = convd.connect(url)
        call = bind_model(client, client.open_model("resnet"), x)
    else:
        set_up_torch()
        torch.set_num_threads(1)
        network = ResNet(settings.is_smoke_test)
        call = capture_network(network, torch.from_numpy(x), settings, LAYOUTS[0]).run_from_host
    barrier.wait(TIMEOUT_SECONDS)
    # The first part is a warm-up.
    for duration in seconds / 3, seconds:
        start, latencies = time.perf_counter(), []
        while (now := time.perf_counter()) - start < duration:
            y = call()
            latencies.append(time.perf_counter() - now)
    results.put((len(latencies) / (now - start), latencies, compute_error(y, expected)))
    barrier.wait(TIMEOUT_SECONDS)


def get_used_memory(device: torch.device) -> int:
    """Returns the bytes that all processes use together."""
    free, total = torch.cuda.mem_get_info(device) if device.type == "cuda" else (0, 0)
    return total - free


def run_workers(url: str | None, settings: Settings, network: ResNet) -> tuple[float, float, int]:
    """Returns requests per second, the median latency, and the GPU's used memory."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    count, seconds = (2, 0.1) if settings.is_smoke_test else (16, 1.5)
    images = torch.randn(count, 1, 3, network.size, network.size)
    expected = compute_reference(network, images[:, 0])
    barrier, results = context.Barrier(count + 1), context.Queue()
    workers = []
    for i in range(count):
        task = images[i].numpy(), expected[i : i + 1], seconds
        arguments = url, settings, task, barrier, results
        workers.append(context.Process(target=serve_requests, args=arguments, daemon=True))
        workers[-1].start()
    barrier.wait(TIMEOUT_SECONDS)
    rates, latencies, errors = zip(
        *(results.get(timeout=TIMEOUT_SECONDS) for _ in workers), strict=True
    )
    memory = get_used_memory(settings.torch_device)
    barrier.wait(TIMEOUT_SECONDS)
    for worker in workers:
        worker.join()
    assert not url or max(errors) <= MAX_ERROR, f"a worker's error is {max(errors)}"
    return sum(rates), statistics.median(np.concatenate(latencies)), memory


def compare_workers(_: convd.Client, settings: Settings) -> Iterator[str]:
    network = ResNet(settings.is_smoke_test)
    yield "\n## 16 workers on one ResNet-50 in float32, one image at a time\n"
    yield "| | Images per second | Median latency, ms | GPU memory, MiB |\n|---|---|---|---|"
    before = get_used_memory(settings.torch_device)
    with Daemon(devices=[settings.device]) as daemon, daemon.connect() as client:
        network.load(client, "resnet")
        rate, latency, memory = run_workers(daemon.url, settings, network)
        status = client.status()
    yield f"| convd | {rate:.0f} | {latency * 1e3:.1f} | {(memory - before) >> 20} |"
    peer_rate, latency, peer_memory = run_workers(None, settings, network)
    yield f"| PyTorch | {peer_rate:.0f} | {latency * 1e3:.1f} | {(peer_memory - before) >> 20} |"
    yield f"\n{status['jobs_merged']} of {status['jobs_done']} requests ran in batches."
    yield f"convd's pool held {status['devices'][0]['used_bytes'] >> 20} MiB."
    yield f"Throughput: {format_verdict(rate / peer_rate, 4)}."
    if peer_memory > before:
        ratio = (memory - before) / (peer_memory - before)
        yield f"Memory: {format_verdict(ratio, 0.1, is_maximum=True)}."
