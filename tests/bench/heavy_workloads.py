"""Valid workloads that stress other tenants, for the `isolation` benchmark in daemon_load.py.

Each factory takes a function that connects to the daemon, and returns a Workload.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import convd
import numpy as np


@dataclasses.dataclass
class Workload:
    run: Callable[..., object]  # called in a loop
    accepts_deadline: bool = False


def create_operand(*shape, nan_interval=None):
    values = np.resize(np.random.default_rng(0).standard_normal(10007, np.float32), shape)
    if nan_interval:
        values.flat[::nan_interval] = np.nan
    return values


def create_convolution(connect, x_shape, w_shape, nan_interval=None, **options):
    client = connect()
    x = client.upload(create_operand(*x_shape, nan_interval=nan_interval))
    w = client.upload(create_operand(*w_shape))
    return Workload(functools.partial(client.conv, x, w, resident=True, **options), True)


def create_long_softmax(connect):
    client, graph = connect(), convd.Graph()
    model = client.load_graph(graph, graph.node("softmax", graph.input((1, 1 << 26)), axis=1))
    x = client.upload(create_operand(1, 1 << 26))
    return Workload(functools.partial(model, x, resident=True), True)


def create_large_arenas(connect):
    """Has the daemon map, fill and unmap 1 GiB of shared memory."""

    def run():
        with connect() as client:
            out = client.empty((1 << 14, 1 << 14))
            client.matmul(create_operand(1 << 14, 1), create_operand(1, 1 << 14), out=out)

    return Workload(run)


def create_sparse_reads(connect):
    """Runs a job with few operations, each of which touches a new page."""

    def run():
        with connect() as client:
            x = client.empty((8192, 1 << 13))[:, :1]
            client.matmul(x, create_operand(1, 1))

    return Workload(run)


def create_new_shapes(connect):
    """Has the daemon plan a different large problem for every request."""
    client, paddings = connect(), itertools.count()
    operands = [
        (client.upload(create_operand(*x_shape)), client.upload(create_operand(*w_shape)))
        for x_shape, w_shape in [
            ((1, 1, 1 << 22), (1, 1, 1 << 19)),
            ((2, 8, 64, 64, 64), (8, 8, 15, 15, 15)),
            ((1, 64, 256, 256), (64, 64, 31, 31)),
        ]
    ]

    def run():
        for x, w in operands:
            padding = [(0, next(paddings) % 4096)] + [(0, 0)] * (len(x.shape) - 3)
            client.submit.conv(x, w, padding=padding, resident=True).cancel()

    return Workload(run)


def create_model_loader(connect):
    """Loads a model with 216 MiB of weights, and runs it once."""
    client, graph = connect(), convd.Graph()
    y, x = graph.input((1, 512, 14, 14)), create_operand(1, 512, 14, 14)
    for _ in range(24):
        y = graph.node("conv", y, create_operand(512, 512, 3, 3), padding=1)
    return Workload(lambda: client.load_graph(graph, y)(x))


def create_deep_models(connect):
    """Loads a model of 8,000 nodes, runs it on several shapes, and frees it."""
    client, graph = connect(), convd.Graph()
    y = graph.input((-1, -1))
    for _ in range(8000):
        y = graph.node("matmul", y, y)

    def run():
        model = client.load_graph(graph, y)
        for size in range(1, 5):
            model(np.zeros((size, size), np.float32))

    return Workload(run)


def create_full_queue(connect, priorities=(0,), client_count=1):
    """Submits 4,000 long jobs, and disconnects."""

    def run():
        clients = [connect() for _ in range(client_count)]
        futures, priority_cycle = [], itertools.cycle(priorities)
        for client in clients:
            x, w = (client.upload(create_operand(*shape)) for shape in [(64, 4096), (4096, 1024)])
            futures += [
                client.submit.matmul(
                    x, w, solver="naive", resident=True, priority=next(priority_cycle)
                )
                for _ in range(4000 // client_count)
            ]
        for client in clients:
            client.close()

    return Workload(run)


def create_remote_transfers(connect):
    client, x = connect("tcp"), create_operand(1 << 26)
    return Workload(lambda: client.upload(x).numpy())


def bind_convolution(x_shape, w_shape, **options):
    return functools.partial(create_convolution, x_shape=x_shape, w_shape=w_shape, **options)


WORKLOADS = {
    "dense-layer": bind_convolution((64, 128, 56, 56), (128, 128, 3, 3)),
    "large-filter": bind_convolution((1, 1, 128, 128, 128), (1, 1, 31, 31, 31)),
    "long-direct-filter": bind_convolution((1, 1, 1 << 21), (1, 1, 1 << 18), direct=True),
    "fft-with-nan": bind_convolution((1, 64, 256, 256), (64, 64, 31, 31), nan_interval=97),
    "long-softmax": create_long_softmax,
    "large-results": bind_convolution((1, 1, 1024, 1024), (512, 1, 1, 1)),
    "large-arenas": create_large_arenas,
    "sparse-reads": create_sparse_reads,
    "new-shapes": create_new_shapes,
    "large-models": create_model_loader,
    "deep-models": create_deep_models,
    "full-queue": create_full_queue,
    "many-flows": functools.partial(create_full_queue, priorities=range(-100, 100), client_count=5),
    "remote-transfers": create_remote_transfers,
}
