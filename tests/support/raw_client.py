"""A protocol client on a plain socket, for requests that libconvd never sends."""

import fcntl
import importlib
import itertools
import json
import mmap
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from daemon_process import BUILD_DIR, ROOT, TIMEOUT_SECONDS, wait_until

with tempfile.TemporaryDirectory() as _directory:
    subprocess.run(
        ["protoc", f"--python_out={_directory}", "-I", ROOT / "proto", "convd.proto"], check=True
    )
    sys.path.append(_directory)
    pb = importlib.import_module("convd_pb2")
    sys.path.remove(_directory)

REQ_GREETING, REP_GREETING = b"\0SP\0\0\x30\0\0", b"\0SP\0\0\x31\0\0"
MIB = 1 << 20
NEEDS_EMULATOR = pytest.mark.skipif(
    not list(BUILD_DIR.glob("lib/*emulator*.so")), reason="the build has no emulator"
)
long_job_term_count = 1 << 21


class RequestError(Exception):
    """An error reply, formatted as "code: message"."""

    def __init__(self, reply):
        self.code = get_error_code(reply)
        super().__init__(f"{self.code}: {reply.message}")


def get_error_code(reply):
    return pb.ErrorCode.Name(reply.error).removeprefix("ERROR_").lower()


def open_socket(daemon, transport="local"):
    peer = socket.socket(socket.AF_UNIX if transport == "local" else socket.AF_INET)
    try:
        peer.connect(
            str(daemon.socket_path) if transport == "local" else ("127.0.0.1", daemon.port)
        )
    except OSError:
        peer.close()
        raise
    peer.settimeout(TIMEOUT_SECONDS)
    return peer


def read_until_closed(peer):
    try:
        while peer.recv(MIB):
            pass
    except ConnectionResetError:
        pass


class RawClient:
    """One connection. Over TCP, `identity` defaults to the daemon's token and a random client
    key."""

    def __init__(self, daemon, transport="local", **identity):
        self.type_byte = b"\1" if transport == "local" else b""
        if transport == "tcp":
            identity = {"token": daemon.token, "client": os.urandom(16), **identity}
        self.identity = {"version": pb.PROTOCOL_VERSION, **identity}
        self.route_ids = itertools.count(1)
        self.socket = open_socket(daemon, transport)
        self.socket.sendall(REQ_GREETING)
        assert self.read(8) == REP_GREETING

    def read(self, size):
        data = bytearray()
        while len(data) < size:
            if not (part := self.socket.recv(size - len(data))):
                raise ConnectionResetError("the daemon closed the connection")
            data += part
        return bytes(data)

    def encode_frame(self, message=None, **fields):
        if message is None:
            message = pb.Request(**{**self.identity, **fields}).SerializeToString()
        route = 1 << 31 | next(self.route_ids)
        return self.type_byte + struct.pack(">QI", 4 + len(message), route) + message

    def send(self, message=None, descriptors=(), **fields):
        frame = self.encode_frame(message, **fields)
        sent_bytes = socket.send_fds(self.socket, [frame], descriptors) if descriptors else 0
        if sent_bytes < len(frame):
            self.socket.sendall(frame[sent_bytes:])

    def receive(self):
        assert self.read(len(self.type_byte)) == self.type_byte
        size, _ = struct.unpack(">QI", self.read(12))
        reply = pb.Reply.FromString(self.read(size - 4))
        if reply.error:
            raise RequestError(reply)
        return reply

    def call(self, message=None, **fields):
        self.send(message, **fields)
        return self.receive()

    def get_status(self):
        return json.loads(self.call(status={}).status_json)

    def run(self, job, **fields):
        return decode_array(self.call(run=job, **fields).results[0].out)

    def copy_to_tensor(self, operand, **fields):
        """Copies `operand` to a new resident tensor, and returns its handle."""
        job = make_copy_job(operand, resident=True, **fields)
        return self.call(run=job).results[0].out.tensor

    def upload(self, array):
        return self.copy_to_tensor(make_inline_operand(array))

    def download(self, tensor):
        return self.run(make_copy_job({"tensor": tensor}))

    def collect(self, *jobs):
        """Waits for `jobs`, and returns their results by id, in order of completion."""
        results = {}
        while len(results) < len(jobs):
            for result in self.call(wait={"timeout_ms": -1}).results:
                assert result.job in jobs and result.job not in results
                results[result.job] = result
        return results

    def create_shared_arena(self, size):
        """Returns the handle of a new shared arena of `size` bytes, and a float32 view of it."""
        with create_memfd(size) as file:
            request = {"bytes": size, "shared": True}
            handle = self.call(create_arena=request, descriptors=[file.fileno()]).arena
            return handle, np.frombuffer(mmap.mmap(file.fileno(), size), np.float32)

    def assert_serving(self):
        assert self.run(
            make_matmul_job(make_inline_operand([[1, 2]]), make_inline_operand([[3], [4]]))
        ).tolist() == [[11]]

    def close(self):
        self.socket.close()


def create_memfd(size, seals=fcntl.F_SEAL_SHRINK):
    descriptor = os.memfd_create("arena", os.MFD_ALLOW_SEALING)
    os.ftruncate(descriptor, size)
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, seals)
    return os.fdopen(descriptor, "r+b")


def make_inline_operand(values):
    array = np.asarray(values, np.float32)
    return {"dtype": pb.DTYPE_F32, "shape": array.shape, "data": array.tobytes()}


def make_arena_operand(arena, shape, offset=0, **fields):
    return {"dtype": pb.DTYPE_F32, "shape": shape, "arena": arena, "offset": offset, **fields}


def make_ones_operand(*shape):
    """Returns an operand of ones that has `shape` and only four bytes of data."""
    return {**make_inline_operand([1]), "shape": shape, "strides": [0] * len(shape)}


def decode_array(operand):
    return np.frombuffer(operand.data, np.float32).reshape(operand.shape)


def make_copy_job(a, **fields):
    return {"operation": pb.OPERATION_COPY, "a": a, **fields}


def make_matmul_job(a, b, **fields):
    return {"operation": pb.OPERATION_MATMUL, "a": a, "b": b, **fields}


def make_slow_job(output_size=16, term_count=4096, **fields):
    """Returns a job too long for the event loop thread. Every output equals `term_count`."""
    return make_matmul_job(
        make_ones_operand(output_size, term_count),
        make_ones_operand(term_count, output_size),
        options={"plan": "naive"},
        **fields,
    )


def make_long_running_job(**fields):
    """Returns a job that outlasts any test, runs in short tasks and has 1 MiB of output."""
    return make_slow_job(512, long_job_term_count, **fields)


def read_process_status(pid, field):
    """Returns a numeric field of /proc/`pid`/status, such as VmRSS in KiB."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def count_descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def get_relay_pid(daemon):
    children = Path(f"/proc/{daemon.pid}/task/{daemon.pid}/children")
    return int(wait_until(lambda: children.read_text().split(), "the relay")[0])


def is_sanitized(pid):
    """Detects a sanitizer, which retains freed memory and so invalidates memory checks."""
    return read_process_status(pid, "VmSize") > 1 << 32


def wait_for_status(client, **expected):
    wait_until(lambda: expected.items() <= client.get_status().items(), f"a status with {expected}")


def reload_config(daemon, text):
    """Rewrites and reloads the configuration, and returns the resulting log output."""
    log_offset = len(daemon.read_log())
    daemon.config_path.write_text(text)
    daemon.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: "configuration" in (log := daemon.read_log()[log_offset:]) and log)
