"""One client process of the soak test: `soak_clients.py ROLE SECONDS SEED`.

It connects with $CONVD_URL and $CONVD_TOKEN, checks every result, and prints the count of each
operation as JSON.
"""

import collections
import contextlib
import json
import os
import random
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import convd
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "support"))
from daemon_process import TIMEOUT_SECONDS
from reference import compute_operator

THREAD_COUNT = 64


class Convolution:
    """Operands and their reference result. Each use scales them to make its result unique."""

    def __init__(self, rng, x_shape, w_shape):
        self.x, self.w = (rng.standard_normal(shape, np.float32) for shape in (x_shape, w_shape))
        self.expected = compute_operator("conv", self.x, self.w).astype(np.float32)
        self.tolerance = 1e-4 * np.abs(self.expected).max()

    def check(self, actual, scale):
        assert actual.shape == self.expected.shape
        assert np.abs(actual / np.float32(scale) - self.expected).max() <= self.tolerance


@contextlib.contextmanager
def allow_errors(*codes):
    try:
        yield
    except convd.Error as error:
        if error.code not in codes:
            raise


class Operations:
    """Each method named run_* takes a client and a scale."""

    def __init__(self, seed):
        rng, self.random = np.random.default_rng(seed), random.Random(seed)
        self.small = Convolution(rng, (1, 3, 8, 8), (4, 3, 3, 3))
        self.medium = Convolution(rng, (1, 256, 8, 8), (256, 256, 3, 3))
        self.large = Convolution(rng, (1, 2, 1 << 20), (3, 2, 3))

    def run_small(self, client, scale):
        self.small.check(client.conv(self.small.x * scale, self.small.w), scale)

    def run_large(self, client, scale):
        self.large.check(client.conv(self.large.x * scale, self.large.w), scale)

    def run_resident(self, client, scale):
        w = client.upload(self.medium.w * scale)
        for _ in ("packs the filter", "finds it packed"):
            self.medium.check(client.conv(self.medium.x, w, resident=True).numpy(), scale)

    def run_futures(self, client, scale):
        w = client.upload(self.medium.w)
        futures = [client.submit.conv(self.medium.x * scale, w) for _ in range(8)]
        for future in futures[::3]:
            future.cancel()
        for index, future in enumerate(futures):
            with allow_errors(*["cancelled"] * (index % 3 == 0)):
                self.medium.check(future.result(), scale)

    def run_model(self, client, scale):
        graph = convd.Graph()
        y = graph.node("conv", graph.input((-1, 256, 8, 8)), self.medium.w * scale)
        model = client.load_graph(graph, y)
        for batch_size in (1, self.random.randint(1, 4)):
            self.medium.check(model(np.repeat(self.medium.x, batch_size, 0))[-1:], scale)

    def run_deadline(self, client, scale):
        deadline = self.random.uniform(0.001, 0.02)
        with allow_errors("deadline_exceeded"):
            x, w = self.medium.x * scale, self.medium.w
            self.medium.check(client.conv(x, w, solver="naive", deadline=deadline), scale)

    def run_timeout(self, _client, scale):
        timeout = self.random.uniform(0.005, 0.05)
        with allow_errors("timeout"), convd.connect(timeout=timeout) as client:
            self.run_large(client, scale)

    def run_until(self, client, end_time, names):
        """Runs each of `names` once, then random ones until `end_time`. Returns their counts."""
        counts, remaining = collections.Counter(), list(names)
        while remaining or time.monotonic() < end_time:
            name = remaining.pop() if remaining else self.random.choice(names)
            getattr(self, f"run_{name}")(client, self.random.uniform(1, 100))
            counts[name] += 1
        return counts


MIXED_OPERATIONS = ["large", "resident", "futures", "model", "deadline", "timeout"] + ["small"] * 6


def run_mixed(operations, end_time):
    with convd.connect(timeout=TIMEOUT_SECONDS) as client:
        return operations.run_until(client, end_time, MIXED_OPERATIONS)


def run_threaded(operations, end_time):
    """Fills the relay's queues in both directions, with small requests between large ones."""
    with convd.connect(timeout=TIMEOUT_SECONDS) as client, ThreadPoolExecutor(THREAD_COUNT) as pool:
        names = [["large"]] + [["small"]] * (THREAD_COUNT - 1)
        counts = pool.map(lambda names: operations.run_until(client, end_time, names), names)
        return sum(counts, collections.Counter())


def run_killed(operations, end_time):
    """Starts one client after another, and kills each at a random moment."""
    counts = collections.Counter()
    while not counts or time.monotonic() < end_time:
        delay = operations.random.uniform(0.01, 0.6)
        if not (pid := os.fork()):
            try:
                run_mixed(operations, end_time + TIMEOUT_SECONDS)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        time.sleep(delay)
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL, "a client failed before it was killed"
        counts["killed"] += 1
    return counts


def main():
    role, seconds, seed = sys.argv[1:]
    run_role = {"mixed": run_mixed, "threaded": run_threaded, "killed": run_killed}[role]
    operations = Operations(int(seed))
    print(json.dumps(run_role(operations, time.monotonic() + float(seconds))))


if __name__ == "__main__":
    main()
