"""Sixteen worker processes classify images with ResNet-50: on one copy in convd, and on a copy each
in ONNX Runtime and in PyTorch. Prints the total throughput and the total memory of each backend.

    pip install . timm onnx onnxruntime
    python client/examples/sixteen_workers.py

It starts a private daemon, and counts its memory. Memory is the proportional set size, so pages
that processes share count once. Each peer runs in several configurations, and its best is used.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

SHAPE = (1, 3, 224, 224)
CORE_COUNT = len(os.sched_getaffinity(0))
SPAWN = multiprocessing.get_context("spawn")

Classifier = Callable[[Any], Any]


def make_convd_classifier(url: str) -> Classifier:
    import convd

    return convd.connect(url).open_model("resnet50")


def make_onnxruntime_classifier(directory: Path, thread_count: int, spin: bool) -> Classifier:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spin)))
    session = onnxruntime.InferenceSession(directory / "resnet50.onnx", options)
    return lambda image: session.run(None, {"x": image})[0]


def make_pytorch_classifier(directory: Path, thread_count: int, prepack: bool) -> Classifier:
    import torch

    warnings.simplefilter("ignore")
    torch.set_num_threads(thread_count)
    torch.set_grad_enabled(False)
    network = torch.load(directory / "resnet50.pt", weights_only=False)
    if prepack:
        from torch.utils.mkldnn import to_mkldnn

        network = to_mkldnn(network)
        return lambda image: network(torch.from_numpy(image).to_mkldnn()).to_dense().numpy()
    layout = torch.channels_last
    network = network.to(memory_format=layout)
    return lambda image: network(torch.from_numpy(image).contiguous(memory_format=layout)).numpy()


def export_model(directory: Path) -> None:
    import timm
    import torch
    from torch.fx.experimental.optimization import fuse

    warnings.simplefilter("ignore")
    network = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    example = (torch.zeros(SHAPE),)
    # With batch norm folded, and in plain PyTorch modules, so that workers need not import timm.
    torch.save(fuse(network), directory / "resnet50.pt")
    torch.onnx.export(
        network, example, directory / "resnet50.onnx", input_names=["x"], dynamo=False
    )


def run_worker(make_classifier: Callable[[], Classifier], seed: int, pipe: Connection) -> None:
    classify = make_classifier()
    image = np.random.default_rng(seed).standard_normal(SHAPE, np.float32)
    for _ in range(3):
        scores = classify(image)
    pipe.send(np.array(scores))
    start, end = pipe.recv()
    image_count = 0.0
    while (call_start := time.monotonic()) < end:
        classify(image)
        call_end = time.monotonic()
        # Counts the fraction of the call that overlaps the measurement interval.
        image_count += max(min(call_end, end) - max(call_start, start), 0) / (call_end - call_start)
    pipe.send(image_count)
    pipe.recv()


def get_pss_bytes(pid: int | None) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("Pss:"))


class Measurement(NamedTuple):
    images_per_second: float
    memory_bytes: int
    scores: Any


def measure_workers(
    make_classifier: Callable[[], Classifier], arguments: argparse.Namespace, *extra_pids: int
) -> Measurement:
    pipes, workers = [], []
    try:
        for seed in range(arguments.workers):
            parent_end, child_end = SPAWN.Pipe()
            workers.append(
                SPAWN.Process(target=run_worker, args=(make_classifier, seed, child_end))
            )
            workers[-1].start()
            child_end.close()
            pipes.append(parent_end)
        scores = np.stack([pipe.recv() for pipe in pipes])
        start = time.monotonic() + 1
        for pipe in pipes:
            pipe.send((start, start + arguments.seconds))
        image_count = sum(pipe.recv() for pipe in pipes)
        memory_bytes = sum(map(get_pss_bytes, [*extra_pids, *(worker.pid for worker in workers)]))
        return Measurement(image_count / arguments.seconds, memory_bytes, scores)
    finally:
        for worker in workers:
            worker.terminate()
            worker.join()


@contextlib.contextmanager
def start_private_daemon(program: str) -> Iterator[tuple[str, int]]:
    with tempfile.TemporaryDirectory() as directory:
        socket = Path(directory, "convd.sock")
        command = [program, "--listen", f"ipc://{socket}", "--cache-dir", directory]
        with subprocess.Popen(command) as daemon:
            try:
                while not socket.exists() and daemon.poll() is None:
                    time.sleep(0.05)
                yield f"ipc://{socket}", daemon.pid
            finally:
                daemon.terminate()


def measure_backend(name: str, arguments: argparse.Namespace) -> Iterator[tuple[str, Measurement]]:
    directory = arguments.folder
    if name == "convd":
        import convd

        with start_private_daemon(arguments.daemon) as (url, pid):
            with convd.connect(url) as client:
                client.load_onnx(directory / "resnet50.onnx", name="resnet50")
            yield (
                "one daemon",
                measure_workers(functools.partial(make_convd_classifier, url), arguments, pid),
            )
    elif name == "onnxruntime":
        for thread_count, spin in ((1, False), (CORE_COUNT, False), (CORE_COUNT, True)):
            worker = functools.partial(make_onnxruntime_classifier, directory, thread_count, spin)
            yield (
                f"{thread_count} thread(s){', spinning' * spin}",
                measure_workers(worker, arguments),
            )
    else:
        for thread_count, prepack in ((1, True), (1, False), (CORE_COUNT, True)):
            worker = functools.partial(make_pytorch_classifier, directory, thread_count, prepack)
            variant = "prepacked" if prepack else "channels-last"
            yield f"{thread_count} thread(s), {variant}", measure_workers(worker, arguments)


def parse_arguments() -> argparse.Namespace:
    built_daemon = Path(__file__).resolve().parents[2] / "build/bin/convd"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--workers", type=int, default=16)
    add("--seconds", type=float, default=10, help="the duration of each measurement (default: 10)")
    add(
        "--peers", nargs="*", choices=["onnxruntime", "pytorch"], default=["onnxruntime", "pytorch"]
    )
    add("--daemon", default=shutil.which("convd") or str(built_daemon), help="the path of convd")
    add(
        "--folder",
        type=Path,
        default=cache / "convd/resnet50",
        help="the directory for the exported model",
    )
    arguments = parser.parse_args()
    if not shutil.which(arguments.daemon):
        parser.error(f"{arguments.daemon} is missing; build it, or name it with --daemon")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    if not (arguments.folder / "resnet50.onnx").exists():
        arguments.folder.mkdir(parents=True, exist_ok=True)
        # Importing PyTorch in this process would lower the workers' share of its pages.
        with ProcessPoolExecutor(1, SPAWN) as exporter:
            exporter.submit(export_model, arguments.folder).result()

    best: dict[str, Measurement] = {}
    for name in ("convd", *arguments.peers):
        for setting, measurement in measure_backend(name, arguments):
            speed, mebibytes = measurement.images_per_second, measurement.memory_bytes / 2**20
            print(f"{name:12}{setting:28}{speed:7.1f} images/s{mebibytes:7.0f} MiB", flush=True)
            if name not in best or speed > best[name].images_per_second:
                best[name] = measurement

    convd_result = best.pop("convd")
    for name, peer_result in best.items():
        difference = convd_result.scores - peer_result.scores
        error = np.linalg.norm(difference) / np.linalg.norm(peer_result.scores)
        if not error <= 1e-4:
            sys.exit(f"convd's scores differ from {name}'s by {error:.1e}")
        speedup = convd_result.images_per_second / peer_result.images_per_second
        memory_ratio = convd_result.memory_bytes / peer_result.memory_bytes
        print(
            f"convd: {speedup:.2f} times the throughput of {name}, "
            f"in {memory_ratio:.0%} of the memory"
        )


if __name__ == "__main__":
    main()
