"""A TCP proxy that injects delays, truncation and data loss."""

import contextlib
import random
import select
import socket
import struct
import threading
import time


class FaultyProxy:
    """Forwards loopback connections to `port`, from the loopback address `source`.

    Each chunk is delayed by up to `delay` seconds. With probability `reset_probability`, it is
    truncated and its connection is reset. `drop_next_reply` discards one reply chunk and keeps the
    connection open. While `is_down` is set, all connections are reset.
    """

    def __init__(self, port, delay=0.0, reset_probability=0.0, source="127.0.0.1"):
        self.port, self.delay, self.reset_probability, self.source = (
            port,
            delay,
            reset_probability,
            source,
        )
        self.reset_count = 0
        self.drop_next_reply = False
        self.is_down = False
        self._random = random.Random(0)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.url = f"tcp://{self.address}"
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                thread = threading.Thread(target=self._forward, args=(self._listener.accept()[0],))
                thread.start()
                self._threads.append(thread)

    def _forward(self, client):
        with (
            client,
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.port), None, (self.source, 0)) as daemon,
        ):
            for endpoint in (client, daemon):
                endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            while not self.is_down:
                for source in select.select([client, daemon], [], [], 0.02)[0]:
                    if not self._forward_chunk(
                        source, daemon if source is client else client, source is daemon
                    ):
                        return

    def _forward_chunk(self, source, destination, is_reply):
        data = source.recv(1 << 20)
        time.sleep(self._random.uniform(0, self.delay))
        if is_reply and self.drop_next_reply:
            self.drop_next_reply = False
        elif self._random.random() < self.reset_probability:
            self.reset_count += 1
            destination.sendall(data[: self._random.randint(0, len(data))])
            return False
        else:
            destination.sendall(data)
        return bool(data)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.is_down = True
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._listener.close()
