"""Tokens, leases, resends and the relay."""

import contextlib
import os
import random
import struct

import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS, wait_until
from raw_client import (
    MIB,
    REQ_GREETING,
    RequestError,
    decode_array,
    get_relay_pid,
    is_sanitized,
    make_copy_job,
    make_inline_operand,
    make_long_running_job,
    make_ones_operand,
    open_socket,
    pb,
    read_until_closed,
    wait_for_status,
)

SHORT_LEASE = "[daemon]\nlease_seconds = 1\n"


def test_every_call_requires_valid_token(daemon, connect_raw):
    calls = [field.name for field in pb.Request.DESCRIPTOR.oneofs_by_name["call"].fields]
    for token in ["", daemon.token[:-1], daemon.token + "0", daemon.token.upper(), "x" * 5000]:
        client = connect_raw(daemon, "tcp", token=token)
        for call in calls:
            with pytest.raises(RequestError, match="unauthenticated"):
                client.call(**{call: {}})
    with pytest.raises(RequestError, match="unauthenticated"):
        connect_raw(daemon, token="0" * 32).assert_serving()
    assert daemon.token[:-1] not in daemon.read_log()


def test_remote_client_gets_no_local_privileges(start_daemon, connect_raw):
    daemon = start_daemon(tcp=True, tenant=f"user = {os.geteuid()}")
    assert connect_raw(daemon).get_status()["administrator"]
    remote = connect_raw(daemon, "tcp")
    assert not remote.get_status()["administrator"]
    with pytest.raises(RequestError, match="local connection"):
        remote.call(create_arena={"bytes": 4096, "shared": True})


def test_request_without_client_key_keeps_no_state(start_daemon, connect_raw):
    daemon = start_daemon(tcp=True)
    client = connect_raw(daemon, "tcp", client=b"")
    assert (client.run(make_copy_job(make_ones_operand(MIB))) == 1).all()
    with pytest.raises(RequestError, match="client key"):
        client.upload([1])
    wait_for_status(connect_raw(daemon), clients=1, client_bytes=0)


def test_resent_request_runs_once(start_daemon, connect_raw):
    daemon, key = start_daemon(tcp=True), os.urandom(16)
    clients = [connect_raw(daemon, "tcp", client=key) for _ in range(3)]
    upload = {"id": 1, "run": make_copy_job(make_inline_operand([1]), resident=True)}
    assert len({client.call(**upload).results[0].out.tensor for client in clients}) == 1
    for client in clients:
        client.call(id=2, submit=make_copy_job(make_ones_operand(5000), id=7))
    for client in clients:
        [result] = client.call(id=3, wait={"timeout_ms": -1}).results
        assert decode_array(result.out).sum() == 5000
    with pytest.raises(RequestError, match="request 1 came after 3"):
        clients[0].call(**upload)
    assert clients[0].get_status()["jobs_done"] == 2


def test_resent_request_attaches_to_running_job(start_daemon, connect_raw):
    daemon, key = start_daemon(tcp=True), os.urandom(16)
    original, reconnected, other_lane = (connect_raw(daemon, "tcp", client=key) for _ in range(3))
    original.send(id=1, run=make_long_running_job(id=7))
    wait_for_status(other_lane, jobs_unfinished=1)
    original.close()
    reconnected.send(id=1, run=make_long_running_job(id=7))
    other_lane.call(lane=1, id=1, cancel={"job": 7})
    with pytest.raises(RequestError, match="cancelled"):
        reconnected.receive()
    wait_for_status(other_lane, jobs_unfinished=0, jobs_failed=1)


def test_lease_expires_only_for_silent_client(start_daemon, connect_raw):
    daemon = start_daemon(tcp=True, config=SHORT_LEASE)
    silent, waiting, observer = (
        connect_raw(daemon, "tcp"),
        connect_raw(daemon, "tcp"),
        connect_raw(daemon),
    )
    waiting.send(run=make_long_running_job(id=1))
    wait_for_status(observer, jobs_unfinished=1)
    instance = silent.call(submit=make_long_running_job(id=1, resident=True)).instance
    wait_for_status(observer, jobs_failed=1)
    with pytest.raises(RequestError, match="client_lost"):
        silent.call(instance=instance)
    assert observer.get_status()["jobs_unfinished"] == 1
    connect_raw(daemon, "tcp", client=waiting.identity["client"]).call(goodbye={})
    wait_for_status(observer, clients=1, client_bytes=0)


def test_stale_handle_is_invalid_after_restart(start_daemon, connect_raw):
    daemon, key = start_daemon(tcp=True), os.urandom(16)
    client = connect_raw(daemon, "tcp", client=key)
    instance, stale_handle = client.call(hello={}).instance, client.upload([1])
    assert daemon.stop() == 0
    client = connect_raw(daemon.start(), "tcp", client=key)
    client.upload([2])
    with pytest.raises(RequestError, match="client_lost: the daemon has restarted"):
        client.call(instance=instance, run=make_copy_job({"tensor": stale_handle}))
    with pytest.raises(RequestError, match="not_found"):
        client.download(stale_handle)


@pytest.mark.parametrize("exceeded_limit", ["memory", "connections"])
def test_relay_over_its_limits_is_replaced(start_daemon, exceeded_limit):
    config = "[daemon]\nrelay_memory = 128M\nrelay_connections = 64"
    daemon = start_daemon(tcp=True, config=config)
    if exceeded_limit == "memory" and is_sanitized(daemon.pid):
        pytest.skip("a sanitized relay has no hard cap on memory")
    first_pid = get_relay_pid(daemon)
    partial_message = REQ_GREETING + struct.pack(">Q", 4 * MIB) + bytes(MIB)
    with daemon.connect("tcp", reconnect_timeout=TIMEOUT_SECONDS) as client:
        tensor = client.upload(np.ones(3, np.float32))
        with contextlib.ExitStack() as peers:
            with contextlib.suppress(ConnectionError):
                for _ in range(50 if exceeded_limit == "memory" else 100):
                    peer = peers.enter_context(open_socket(daemon, "tcp"))
                    peer.sendall(partial_message if exceeded_limit == "memory" else b"")
            wait_until(lambda: get_relay_pid(daemon) != first_pid, "a new relay")
        assert tensor.numpy().tolist() == [1, 1, 1]


def test_malformed_tcp_data_does_not_affect_other_clients(daemon, connect_raw):
    rng, client = random.Random(3), connect_raw(daemon, "tcp")
    for data in [rng.randbytes(100), REQ_GREETING + struct.pack(">Q", 1 << 60)]:
        with open_socket(daemon, "tcp") as peer:
            peer.sendall(data)
            read_until_closed(peer)
    for size in [0, 1, 3, 4, 40, 400]:
        with open_socket(daemon, "tcp") as peer:
            peer.sendall(REQ_GREETING + struct.pack(">Q", size) + bytes(size))
    for _ in range(50):
        with pytest.raises(RequestError, match=r"protocol|unauthenticated"):
            client.call(rng.randbytes(rng.randrange(200)))
    client.assert_serving()


@pytest.mark.usefixtures("raised_descriptor_limit")
def test_daemon_serves_with_5000_idle_connections(start_daemon, connect_raw):
    daemon = start_daemon(tcp=True)
    with contextlib.ExitStack() as peers:
        for _ in range(100):
            # Connects in batches, because libnanomsg's listen backlog is short.
            for peer in [peers.enter_context(open_socket(daemon, "tcp")) for _ in range(50)]:
                assert peer.recv(8)
        connect_raw(daemon).assert_serving()
        connect_raw(daemon, "tcp").assert_serving()
