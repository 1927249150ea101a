"""Runs a convolution on convd with only pynng and the code that protoc generates from convd.proto.

From the repository's root:

    pip install pynng protobuf
    protoc --python_out=/tmp -I proto convd.proto
    PYTHONPATH=/tmp python client/examples/stock_pynng.py ipc://$XDG_RUNTIME_DIR/convd.sock
    CONVD_TOKEN=... PYTHONPATH=/tmp python client/examples/stock_pynng.py tcp://127.0.0.1:7410

A URL such as tls+tcp://convd.example.com:7411?ca=ca.pem connects with TLS.
"""

import os
import struct
import sys
from collections.abc import Sequence
from urllib.parse import urlsplit

import convd_pb2 as proto  # type: ignore[import-not-found]
import pynng  # type: ignore[import-untyped]

TIMEOUT_MS = 30_000
SYSTEM_CA_FILE = "/etc/ssl/certs/ca-certificates.crt"


def make_operand(values: Sequence[float], shape: Sequence[int]) -> proto.Operand:
    data = struct.pack(f"<{len(values)}f", *values)
    return proto.Operand(dtype=proto.DTYPE_F32, shape=shape, data=data)


def connect_socket(socket: pynng.Req0, url: str) -> None:
    url, _, ca_file = url.partition("?ca=")
    if url.startswith("tls+tcp://"):
        socket.tls_config = pynng.TLSConfig(
            pynng.TLSConfig.MODE_CLIENT,
            server_name=urlsplit(url).hostname,
            ca_files=ca_file or SYSTEM_CA_FILE,
            auth_mode=pynng.TLSConfig.AUTH_MODE_REQUIRED,
        )
    socket.dial(url, block=True)


def main(url: str) -> None:
    job = proto.Job(
        operation=proto.OPERATION_CONV,
        a=make_operand(range(16), [1, 1, 4, 4]),
        b=make_operand(range(1, 10), [1, 1, 3, 3]),
    )
    request = proto.Request(
        version=proto.PROTOCOL_VERSION, token=os.environ.get("CONVD_TOKEN"), run=job
    )
    with pynng.Req0(recv_max_size=proto.MAX_MESSAGE_BYTES, recv_timeout=TIMEOUT_MS) as socket:
        connect_socket(socket, url)
        socket.send(request.SerializeToString())
        reply = proto.Reply.FromString(socket.recv())
    if reply.error != proto.ERROR_OK:
        sys.exit(f"{url}: {reply.message}")

    y = reply.results[0].out
    for row in struct.iter_unpack(f"<{y.shape[-1]}f", y.data):
        print(*(f"{value:g}" for value in row))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} ipc:///path | tcp://host:port | tls+tcp://host:port")
    main(sys.argv[1])
