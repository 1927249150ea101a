"""No local peer can monopolize or block the daemon's event loop."""

import contextlib
import json
import socket
import struct

import pytest
from daemon_process import TIMEOUT_SECONDS, suspend_daemon, wait_until
from raw_client import count_descriptors, create_memfd, make_copy_job, make_inline_operand


@pytest.fixture
def lingering_socket():
    """Provides a socket with unsent data, whose last close() blocks until the test ends."""
    with socket.socket() as sender, socket.create_server(("127.0.0.1", 0)) as listener:
        sender.connect(listener.getsockname())
        sender.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                sender.send(bytes(1 << 20))
        sender.setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 2 * TIMEOUT_SECONDS)
        )
        yield sender


@pytest.mark.parametrize("scenario", ["alone", "second", "unread"])
def test_blocking_close_does_not_delay_other_clients(
    start_daemon, connect_raw, lingering_socket, scenario
):
    daemon = start_daemon()
    other_client = connect_raw(daemon)
    other_client.assert_serving()
    before = count_descriptors(daemon.pid)
    peer = connect_raw(daemon)
    with suspend_daemon(daemon), create_memfd(4096) as file:
        if scenario == "unread":
            # The daemon disconnects at the first byte, and reads at most 64 KiB at a time.
            peer.socket.settimeout(None)
            peer.socket.sendall(bytes(70_000))
        peer.send(
            descriptors=[file.fileno()] * (scenario == "second") + [lingering_socket.fileno()]
        )
        lingering_socket.close()
        peer.close()
    wait_until(lambda: count_descriptors(daemon.pid) <= before, "descriptors to close")
    other_client.assert_serving()


def test_many_connections_of_one_tenant_do_not_delay_another(start_daemon, connect_raw):
    daemon = start_daemon()
    tenant_clients = [connect_raw(daemon) for _ in range(400)]
    other = connect_raw(daemon, token=daemon.token)
    for client in (other, *tenant_clients):
        client.assert_serving()
    before = other.get_status()["jobs_done"]
    with suspend_daemon(daemon):
        for client in tenant_clients:
            client.send(run=make_copy_job(make_inline_operand([1])))
        other.send(status={})
    assert json.loads(other.receive().status_json)["jobs_done"] - before < len(tenant_clients) / 2
    for client in tenant_clients[::2]:
        client.close()
    assert all(client.receive().results for client in tenant_clients[1::2])
