"""The daemon's memory stays bounded when every job has a new shape."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

# Well above the capacity of the daemon's plan cache.
WARM_UP_JOB_COUNT = 10_000


def get_resident_bytes(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+) kB", status)[1]) * 1024


@pytest.mark.parametrize("count", [15_000, pytest.param(1_000_000, marks=pytest.mark.full)])
def test_distinct_shapes_keep_daemon_memory_bounded(start_daemon, count):
    """Each job has its own plan, and packs one resident filter as that plan requires."""
    daemon = start_daemon(env={"ASAN_OPTIONS": "quarantine_size_mb=1"})
    shapes = itertools.product(range(1, 10_000), range(3, 13), range(3, 13), range(1, 11))
    with daemon.connect() as client:
        w = client.upload(np.ones((4, 4, 3, 3), np.float32))
        ones = client.empty((4 * 12 * 12,), np.float32)
        ones[:] = 1

        def run_jobs(job_count):
            for height_stride, height, width, width_stride in itertools.islice(shapes, job_count):
                x = ones[: 4 * height * width].reshape(1, 4, height, width)
                y = client.conv(x, w, stride=(height_stride, width_stride))
                assert abs(y.item(0) - 36) < 1e-3

        run_jobs(WARM_UP_JOB_COUNT)
        baseline_bytes = get_resident_bytes(daemon)
        run_jobs(count)
        # A cached plan takes over 1,500 bytes, so even the short run would show 20 MiB.
        assert get_resident_bytes(daemon) - baseline_bytes < 8 << 20
