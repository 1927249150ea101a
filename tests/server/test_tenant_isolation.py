"""A misbehaving client cannot affect other clients."""

import contextlib
import fcntl
import os
import resource
import socket
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS, wait_until
from raw_client import (
    MIB,
    REQ_GREETING,
    RequestError,
    count_descriptors,
    create_memfd,
    decode_array,
    is_sanitized,
    make_arena_operand,
    make_copy_job,
    make_inline_operand,
    make_long_running_job,
    make_matmul_job,
    make_ones_operand,
    open_socket,
    read_process_status,
    read_until_closed,
    wait_for_status,
)


@pytest.fixture
def limited_daemon(start_daemon, connect_raw):
    """Provides a daemon whose tenant "test" has 64 MiB, and checks its peak memory and leaks."""
    daemon = start_daemon("--threads", "2", tenant="memory = 64M")
    other_client = connect_raw(daemon)
    other_client.assert_serving()
    descriptors, peak_kib = count_descriptors(daemon.pid), read_process_status(daemon.pid, "VmHWM")
    with contextlib.ExitStack() as connections:

        def connect():
            client = connect_raw(daemon, token=daemon.token)
            connections.callback(client.close)
            client.call(hello={})
            return client

        daemon.connect_limited_client = connect
        yield daemon
        other_client.assert_serving()
    wait_for_status(other_client, clients=1, client_bytes=0)
    wait_until(lambda: count_descriptors(daemon.pid) == descriptors, "descriptors to close")
    assert (
        is_sanitized(daemon.pid) or read_process_status(daemon.pid, "VmHWM") < peak_kib + 160 * 1024
    )


def test_clients_that_stop_reading_use_bounded_memory(limited_daemon):
    for _ in range(64):
        client = limited_daemon.connect_limited_client()
        client.socket.setblocking(False)
        with contextlib.suppress(OSError):
            client.socket.send(client.encode_frame(run=make_copy_job(make_ones_operand(MIB))))
    client = limited_daemon.connect_limited_client()
    client.socket.settimeout(0.3)
    with pytest.raises(OSError):
        for _ in range(100_000):
            client.send(status={})


def test_partial_frames_count_against_quota(limited_daemon):
    for _ in range(100):
        client = limited_daemon.connect_limited_client()
        client.socket.sendall(client.encode_frame(bytes(4 * MIB))[: 3 * MIB])
    with pytest.raises(RequestError, match="quota_exceeded"):
        client.receive()


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        REQ_GREETING + b"\2" + bytes(12),
        REQ_GREETING + b"\1" + struct.pack(">Q", 2) + bytes(4),
        REQ_GREETING + b"\1" + struct.pack(">Q", 400) + bytes(400),
    ],
    ids=["greeting", "type byte", "no route", "unterminated route"],
)
def test_invalid_framing_closes_connection(daemon, connect_raw, data):
    with open_socket(daemon) as peer:
        peer.sendall(data)
        read_until_closed(peer)
    connect_raw(daemon).assert_serving()


def test_peer_without_greeting_is_dropped_but_idle_client_is_not(limited_daemon, connect_raw):
    idle_client = connect_raw(limited_daemon)
    with open_socket(limited_daemon) as peer:
        read_until_closed(peer)
    idle_client.assert_serving()
    idle_client.close()


def test_invalid_memfd_is_rejected(limited_daemon, tmp_path):
    client = limited_daemon.connect_limited_client()
    (tmp_path / "file").write_bytes(bytes(4096))
    for file, expected_message in [
        (create_memfd(4096, seals=0), "sealed"),
        (create_memfd(4095), "its memfd has only 4095"),
        (create_memfd(4096, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_WRITE), "cannot map"),
        ((tmp_path / "file").open("r+b"), "must be a memfd"),
        (socket.socket(), "must be a memfd"),
    ]:
        with file, pytest.raises(RequestError, match=f"invalid_argument: .*{expected_message}"):
            client.call(create_arena={"bytes": 4096, "shared": True}, descriptors=[file.fileno()])
    with create_memfd(4096) as file:
        client.call(hello={}, descriptors=[file.fileno()] * 200)
    with pytest.raises(RequestError, match="no descriptor"):
        client.call(create_arena={"bytes": 4096, "shared": True})


def test_job_survives_rewrite_and_release_of_its_arena(limited_daemon):
    client, rng = limited_daemon.connect_limited_client(), np.random.default_rng(0)
    arena, memory = client.create_shared_arena(8 * MIB)
    job = {
        "a": make_arena_operand(arena, [4, 32, 64, 64]),
        "b": make_arena_operand(arena, [32, 32, 3, 3], 2 * MIB),
        "out": make_arena_operand(arena, [4, 32, 62, 62], 4 * MIB),
    }
    random_bits = rng.integers(0, 1 << 32, memory.size, np.uint32).view(np.float32)
    for number in range(1, 5):
        client.call(submit={**job, "id": number})
        memory[:] = np.roll(random_bits, number)
    client.call(release=[arena])
    memory[:] = random_bits
    assert not any(result.error for result in client.collect(1, 2, 3, 4).values())


def test_handles_of_other_clients_are_not_found(daemon, connect_raw):
    key = os.urandom(16)
    owner = connect_raw(daemon, token=daemon.token, client=key)
    tensor, arena = owner.upload([5]), owner.create_shared_arena(4096)[0]
    owner.call(submit=make_long_running_job(id=1))
    same_tenant, same_key = connect_raw(daemon, token=daemon.token), connect_raw(daemon, client=key)
    for foreign_client in (same_tenant, same_key, connect_raw(daemon, "tcp", client=key)):
        foreign_client.call(release=[tensor, arena])
        for request in [
            {"run": make_copy_job({"tensor": tensor})},
            {"run": make_copy_job(make_arena_operand(arena, [1]))},
            {"read": {"arena": arena, "bytes": 4}},
            {"publish": {"tensor": tensor, "name": "foreign"}},
            {"cancel": {"job": 1}},
        ]:
            with pytest.raises(RequestError, match="not_found"):
                foreign_client.call(**request)
    for mistyped_operand in ({"tensor": arena}, make_arena_operand(tensor, [1])):
        with pytest.raises(RequestError, match="not_found"):
            owner.run(make_copy_job(mistyped_operand))
    assert owner.download(tensor).tolist() == [5]


def test_oversized_requests_are_rejected(limited_daemon):
    client = limited_daemon.connect_limited_client()
    for request, code in [
        ({"run": make_copy_job(make_ones_operand(1 << 58), resident=True)}, "invalid_argument"),
        (
            {"run": make_copy_job(make_ones_operand(1 << 32, 1 << 32), resident=True)},
            "invalid_argument",
        ),
        ({"run": make_copy_job(make_ones_operand(1 << 39), resident=True)}, "quota_exceeded"),
        (
            {
                "run": make_matmul_job(
                    make_ones_operand(1 << 18, 2), make_ones_operand(2, 1 << 18), resident=True
                )
            },
            "quota_exceeded",
        ),
        ({"create_arena": {"bytes": 1 << 60}}, "quota_exceeded"),
        ({"create_arena": {"bytes": (1 << 64) - 1}}, "quota_exceeded"),
    ]:
        with pytest.raises(RequestError, match=code):
            client.call(**request)
    client.socket.sendall(b"\1" + struct.pack(">QI", 1 << 60, 1 << 31))
    with pytest.raises(RequestError, match="protocol"):
        client.receive()


def test_one_tenant_cannot_exhaust_descriptors(start_daemon, connect_raw_as):
    daemon = start_daemon(
        config="[daemon]\nsocket_mode = 0666", wrapper=["prlimit", "--nofile=256:256"]
    )
    with pytest.raises(ConnectionError):
        for _ in range(256):
            connect_raw_as(61001, daemon)
    connect_raw_as(61002, daemon).create_shared_arena(4096)


def test_daemon_recovers_from_descriptor_exhaustion(start_daemon, connect_raw):
    daemon = start_daemon()
    established = connect_raw(daemon)
    established.assert_serving()
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (64, 64))
    extra_clients = []
    with pytest.raises(ConnectionError):
        for _ in range(64):
            extra_clients.append(connect_raw(daemon))
    established.assert_serving()
    with pytest.raises(RequestError, match="descriptor limit"):
        established.create_shared_arena(4096)
    for client in extra_clients:
        client.close()
    wait_until(lambda: count_descriptors(daemon.pid) < 40)
    connect_raw(daemon).create_shared_arena(4096)


def test_reused_memory_leaks_no_data_between_tenants(start_daemon, connect_raw):
    """One tenant leaves NaN in every pool; any sum that read it would propagate the NaN."""
    daemon = start_daemon()
    writer, reader = connect_raw(daemon), connect_raw(daemon, token=daemon.token)

    def make_jobs(value):
        def make_full_operand(*shape):
            return make_inline_operand(np.full(shape, value))

        x, w = make_full_operand(2, 17, 13, 13), make_full_operand(19, 17, 3, 3)
        gradient = {"operation": 1, "a": make_full_operand(2, 19, 3, 3), "b": w, "stride": [5]}
        return [
            {"a": x, "b": w, "pad_before": [4], "pad_after": [4]},
            {"a": x, "b": make_full_operand(17, 1, 3, 3), "groups": 17},
            {**gradient, "target_shape": [2, 17, 17, 17]},
            make_matmul_job(make_full_operand(33, 7), make_full_operand(7, 35)),
            make_matmul_job(make_full_operand(33, 0), make_full_operand(0, 35)),
        ]

    for nan_job, zero_job in zip(make_jobs(np.nan), make_jobs(0), strict=True):
        shape = writer.run(nan_job).shape
        nan_tensor = writer.upload(np.full(shape, np.nan))
        writer.call(release=[nan_tensor])
        assert not reader.run(zero_job).any()
        assert not reader.download(
            reader.call(run={**zero_job, "resident": True}).results[0].out.tensor
        ).any()

    for size in (100, MIB):
        arena = writer.call(create_arena={"bytes": size}).arena
        writer.call(write={"arena": arena, "data": b"\xff" * size})
        writer.call(release=[arena])
        arena = reader.call(create_arena={"bytes": size}).arena
        assert reader.call(read={"arena": arena, "bytes": size}).data == bytes(size)


@pytest.mark.usefixtures("raised_descriptor_limit")
def test_1000_concurrent_clients_get_correct_results(start_daemon, connect_raw):
    daemon = start_daemon()
    clients = [connect_raw(daemon) for _ in range(1000)]
    for number, client in enumerate(clients):
        a = {**make_ones_operand(8, 256), "data": np.float32(number).tobytes()}
        client.send(run=make_matmul_job(a, make_ones_operand(256, 16), options={"plan": "naive"}))
    for number, client in enumerate(clients):
        assert (decode_array(client.receive().results[0].out) == 256 * number).all()
    assert clients[0].get_status()["clients"] == 1000


def test_killed_clients_leak_no_resources(start_daemon, connect_raw, transport, pytestconfig):
    daemon = start_daemon("--threads", "2", tcp=True, config="[daemon]\nlease_seconds = 1")
    other_client = connect_raw(daemon)

    def kill_clients(count):
        command = [sys.executable, Path(__file__).with_name("killed_clients.py"), str(count)]
        with subprocess.Popen(command, env=daemon.make_client_env(transport)) as process:
            wait_until(
                lambda: other_client.assert_serving() or process.poll() is not None, timeout=600
            )
        assert process.wait(TIMEOUT_SECONDS) == 0
        wait_for_status(other_client, clients=1, client_bytes=0, jobs_unfinished=0)

    other_client.assert_serving()
    descriptors, resident = (
        count_descriptors(daemon.pid),
        read_process_status(daemon.pid, "RssAnon"),
    )
    kill_clients(1000 if pytestconfig.getoption("--full") else 40)
    assert other_client.get_status()["jobs_failed"] > 0, (
        "no client was killed in the middle of a job"
    )
    assert all(device["used_bytes"] == 0 for device in other_client.get_status()["devices"])
    assert "memfd" not in Path(f"/proc/{daemon.pid}/maps").read_text()
    wait_until(lambda: count_descriptors(daemon.pid) == descriptors, "descriptors to close")
    # Each thread touches its scratch memory for the first time.
    wait_until(
        lambda: (
            is_sanitized(daemon.pid)
            or read_process_status(daemon.pid, "RssAnon") < resident + 12 * 1024
        ),
        "memory to return",
    )
