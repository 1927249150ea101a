"""Usage: killed_clients.py COUNT. Starts COUNT busy clients, and kills each at a random time."""

import os
import random
import signal
import sys
import time

import convd
import numpy as np

CONCURRENT_CLIENT_COUNT = 10


def run_client():
    client = convd.connect()
    x = client.empty((1, 16, 32, 32))
    x[...] = 1
    while True:
        w = client.upload(np.ones((16, 16, 3, 3), np.float32))
        futures = [client.submit.conv(x, w, resident=True, solver="naive") for _ in range(4)]
        client.conv(futures[0].result(), w)


def kill_client_during_job():
    """Other clients' jobs may all complete before their leases end, but this one's cannot."""
    pid = os.fork()
    if pid == 0:
        ones = np.broadcast_to(np.float32(1), (3000, 2048))
        client = convd.connect()
        future = client.submit.matmul(ones, ones.T, resident=True, solver="naive")
        assert not future.done()
        os.kill(os.getpid(), signal.SIGKILL)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL


def main():
    kill_client_during_job()
    rng = random.Random(0)
    for _ in range(int(sys.argv[1]) // CONCURRENT_CLIENT_COUNT):
        pids = [os.fork() or run_client() for _ in range(CONCURRENT_CLIENT_COUNT)]
        rng.shuffle(pids)
        for pid in pids:
            time.sleep(rng.uniform(0, 0.01))
            os.kill(pid, signal.SIGKILL)
        statuses = [os.waitpid(pid, 0)[1] for pid in pids]
        assert set(statuses) == {signal.SIGKILL}, "a client failed before it was killed"


if __name__ == "__main__":
    main()
