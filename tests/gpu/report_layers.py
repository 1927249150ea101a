"""The GPU report's sections on single layers."""

import functools
import json
import math
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import backend_torch
import convd
import numpy as np
from case import Case
from report_timing import (
    CapturedFunction,
    Settings,
    Timer,
    format_verdict,
    measure_interleaved,
    time_call,
)

TESTS = Path(__file__).resolve().parents[1]
BATCH_SIZE = 32
MEASUREMENT_SECONDS = 0.015


def read_jobs(classes: set[str], settings: Settings) -> list[dict[str, Any]]:
    files = TESTS / "shapes.jsonl", TESTS / "gpu/shapes.jsonl"
    jobs = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    jobs = [{**job, "layout": "best"} for job in jobs if job["class"] in classes]
    if settings.is_smoke_test:
        return [min(jobs, key=lambda job: math.prod(job["x"]) * math.prod(job["w"][1:]))]
    return [{**job, "x": [job["x"][0] * BATCH_SIZE, *job["x"][1:]]} for job in jobs]


def create_convd_timers(client: convd.Client, case: Case, layout: str) -> tuple[str, Timer, Timer]:
    """Returns the plan, and timers of its kernels and of a whole call from host memory."""
    options: dict[str, Any] = {}
    if case.op != "matmul":
        options = {"stride": case.stride, "dilation": case.dilation, "padding": case.padding}
        options |= {"groups": case.groups, "layout": layout}
    source = np.moveaxis(case.a, 1, -1) if layout == "nhwc" else case.a
    x, w = client.empty(source.shape, source.dtype), client.upload(case.b)
    x[...] = source
    submit = functools.partial(getattr(client.submit, case.op), **options)
    future = submit(x, w)
    y, plan = future.result(), future.report()["plan"]
    if mismatch := case.find_mismatch(np.moveaxis(y, -1, 1) if layout == "nhwc" else y):
        raise AssertionError(f"{plan} is wrong on {case.a.shape} and {case.b.shape}: {mismatch}")
    resident, out = client.upload(x), client.empty(y.shape, y.dtype)
    return (
        f"`{plan}`, {layout}",
        lambda: submit(resident, w, resident=True).report()["kernel_ns"] / 1e9,
        time_call(lambda: getattr(client, case.op)(x, w, out=out, **options)),
    )


def create_torch_timers(settings: Settings, case: Case, layout: str) -> tuple[Timer, Timer]:
    x, w = (backend_torch.to_tensor(array) for array in (case.a, case.b))
    if layout == "nhwc":
        x, w = backend_torch.to_channels_last(x), backend_torch.to_channels_last(w)
    w = w.to(settings.torch_device)
    method = backend_torch.make_matmul if case.op == "matmul" else backend_torch.make_convolution
    compute = method(case, x, w)
    captured = CapturedFunction(lambda x: compute(x, w), x, settings.torch_device)
    return captured.time_kernels, time_call(captured.run_from_host)


def compare_layers(
    client: convd.Client, settings: Settings, title: str, classes: set[str], target: float
) -> Iterator[str]:
    yield f"\n## {title}, at batch {BATCH_SIZE}\n"
    yield "| x | w | Plan | Kernels, µs | PyTorch's | Speed | From host, µs | PyTorch's | Speed |"
    yield "|---" * 9 + "|"
    kernel_ratios, host_ratios = [], []
    for job in read_jobs(classes, settings):
        case = Case(job, peer=False)
        plans, timers = [], []
        for layout in ["nchw"] if case.op == "matmul" else case.layouts:
            plan, *convd_timers = create_convd_timers(client, case, layout)
            plans.append(plan)
            timers += [*convd_timers, *create_torch_timers(settings, case, layout)]
        times = np.reshape(measure_interleaved(timers, MEASUREMENT_SECONDS), (-1, 4)) * 1e6
        kernels, host, peer_kernels, peer_host = times.min(0)
        kernel_ratios.append(peer_kernels / kernels)
        host_ratios.append(peer_host / host)
        yield (
            f"| {job['x']} | {job['w']} | {plans[times[:, 0].argmin()]} | {kernels:.0f} "
            f"| {peer_kernels:.0f} | {kernel_ratios[-1]:.2f}x | {host:.0f} | {peer_host:.0f} "
            f"| {host_ratios[-1]:.2f}x |"
        )
    for name, ratios in ("Kernels", kernel_ratios), ("Host to host", host_ratios):
        yield f"\n{name}: {format_verdict(statistics.geometric_mean(ratios), target)}."


def compare_dense_layers(client: convd.Client, settings: Settings) -> Iterator[str]:
    classes = {"dense3x3", "strided", "pointwise", "matmul"}
    return compare_layers(client, settings, "Dense float32 layers", classes, 2.5)


def compare_depthwise_layers(client: convd.Client, settings: Settings) -> Iterator[str]:
    classes = {"depthwise-large", "long-filter", "depthwise-1d", "depthwise-3d"}
    return compare_layers(client, settings, "Large-filter, 1D and 3D depthwise", classes, 2)


def compare_half_layers(client: convd.Client, settings: Settings) -> Iterator[str]:
    return compare_layers(client, settings, "float16 and bfloat16 layers", {"half"}, 0.95)
