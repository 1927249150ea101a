"""Measures client overhead: round trips (C, Python, HTTP), start-up, and a large tensor over TCP.

Each is timed against a baseline, on a private daemon from a build with -DCONVD_TESTS=ON.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
from daemon_process import BUILD_DIR, Daemon

sys.path.insert(0, str(BUILD_DIR / "python"))


def time_interleaved(round_count, repeat_count, *actions):
    """Times `actions` in alternation, and returns the median seconds of each."""
    times = [[] for _ in actions]
    for _ in range(round_count):
        for action, samples in zip(actions, times, strict=True):
            start = time.perf_counter()
            for _ in range(repeat_count):
                action()
            samples.append((time.perf_counter() - start) / repeat_count)
    return [statistics.median(samples) for samples in times]


def measure_c_client(daemon):
    programs = [BUILD_DIR / "bin/round_trip", BUILD_DIR / "bin/first_conv"]
    subprocess.run(programs, env=daemon.make_client_env(), check=True)


def measure_http_client(daemon):
    from http_models import publish_affine

    publish_affine(daemon)
    command = [BUILD_DIR / "bin/http_round_trip", str(daemon.http_port)]
    subprocess.run(command, env=daemon.make_client_env("tcp"), check=True)


def serve_with_pytorch(x, w, y, requests, replies):
    import torch

    torch.set_num_threads(1)
    with torch.inference_mode():
        while requests.get():
            y.copy_(torch.nn.functional.conv2d(x, w))
            replies.put(True)


def measure_python_client(daemon):
    """Compares convd with a PyTorch worker that shares its tensors and is sent only a flag."""
    import torch

    tensors = [torch.randn(s).share_memory_() for s in [(1, 4, 8, 8), (4, 4, 3, 3), (1, 4, 6, 6)]]
    context = torch.multiprocessing.get_context("spawn")
    requests, replies = context.SimpleQueue(), context.SimpleQueue()
    worker = context.Process(
        target=serve_with_pytorch, args=(*tensors, requests, replies), daemon=True
    )
    worker.start()

    def call_worker():
        requests.put(True)
        replies.get()

    x, w = (tensor.numpy().copy() for tensor in tensors[:2])
    with daemon.connect() as client:
        call_worker()
        np.testing.assert_allclose(client.conv(x, w), tensors[2].numpy(), atol=1e-4)
        torch_seconds, convd_seconds = time_interleaved(
            21, 300, call_worker, lambda: client.conv(x, w)
        )
    requests.put(False)
    worker.join()
    print(f"PyTorch worker process     {torch_seconds * 1e6:6.1f} us")
    ratio = f"{torch_seconds / convd_seconds:.2f}x as fast (target: 2x)"
    print(f"tiny job from Python       {convd_seconds * 1e6:6.1f} us  {ratio}")


def measure_session(daemon):
    """Compares a session's run of a tiny model with ONNX Runtime's, which is in this process."""
    import convd
    import onnx.parser
    import onnxruntime

    text = """<ir_version: 10, opset_import: ["": 20]>
        tiny (float[N, 2] x) => (float[N, 2] y) <float[2, 2] w = {1, -2, 3, 4}> {
            product = MatMul(x, w)
            y = Relu(product)
        }"""
    model, feed = onnx.parser.parse_model(text).SerializeToString(), {"x": np.ones((1, 2), "f")}
    os.environ.update(CONVD_URL=daemon.url, XDG_RUNTIME_DIR=str(daemon.directory))
    sessions = [module.InferenceSession(model) for module in (onnxruntime, convd)]
    runs = [functools.partial(session.run, None, feed) for session in sessions]
    np.testing.assert_array_equal(*(run() for run in runs))
    for name, seconds in zip(
        ("ONNX Runtime", "convd"), time_interleaved(21, 1000, *runs), strict=True
    ):
        print(f"{'tiny session, ' + name:26} {seconds * 1e6:6.1f} us")


def drain_socket(listener, size):
    """Receives into one small buffer, which is a plain socket's best case."""
    connection, _ = listener.accept()
    buffer, received = bytearray(1 << 20), 0
    while count := connection.recv_into(buffer):
        received += count
        if received % size == 0:
            connection.send(b"!")


@contextlib.contextmanager
def open_plain_socket(array):
    """Yields a function that sends `array` to another process over loopback TCP."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("spawn")
        sink = context.Process(target=drain_socket, args=(listener, array.nbytes), daemon=True)
        sink.start()
        with socket.create_connection(listener.getsockname()) as plain:

            def send():
                plain.sendall(array)
                plain.recv(1)

            send()
            yield send
        sink.join()


def measure_tcp_transfer(daemon):
    tensor = np.arange(1 << 28, dtype=np.int32)
    with open_plain_socket(tensor) as send, daemon.connect("tcp") as client:
        resident = client.upload(tensor)
        assert np.array_equal(resident.numpy(), tensor)
        baseline_seconds, *convd_seconds = time_interleaved(
            3, 1, send, lambda: client.upload(tensor), resident.numpy
        )
    print(f"1 GiB on a plain socket    {tensor.nbytes / baseline_seconds / 1e9:6.2f} GB/s")
    for name, seconds in zip(("upload", "download"), convd_seconds, strict=True):
        speed = f"{tensor.nbytes / seconds / 1e9:6.2f} GB/s"
        ratio = f"{baseline_seconds / seconds:.2f}x (target: 0.33x)"
        print(f"1 GiB {name + ' over TCP':20} {speed}  {ratio}")


def main():
    benchmarks = {
        "c": measure_c_client,
        "http": measure_http_client,
        "python": measure_python_client,
        "session": measure_session,
        "tcp": measure_tcp_transfer,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", choices=benchmarks, action="append", help="`python` and `session` need the peers"
    )
    with Daemon(tcp=True, http=True) as daemon:
        for name in parser.parse_args().only or benchmarks:
            benchmarks[name](daemon)


if __name__ == "__main__":
    main()
