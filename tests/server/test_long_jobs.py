"""Jobs without natural small work units are still split into short tasks, and stay correct."""

import time

import convd
import numpy as np
import pytest
from graph_builder import GraphBuilder

TOKENS = {"heavy": "h" * 32, "light": "l" * 32}
# Far above the duration of one task. Each of these jobs takes several times as long.
MAX_DELAY_SECONDS = 0.5


def make_large_filter():
    return np.ones((1, 1, 128, 128, 128), np.float32), np.ones((1, 1, 31, 31, 31), np.float32), {}


def make_long_direct_filter():
    x, w = np.ones((1, 1, 2_000_000), np.float32), np.ones((1, 1, 200_000), np.float32)
    return x, w, {"direct": True}


def make_fft_with_nan():
    x = np.ones((1, 1, 4_000_000), np.float32)
    x.flat[::97] = np.nan
    return x, np.ones((1, 1, 60_000), np.float32), {"solver": "fft"}


@pytest.mark.parametrize(
    "make_job", [make_large_filter, make_long_direct_filter, make_fft_with_nan]
)
def test_long_job_neither_blocks_tenant_nor_misses_deadline(start_daemon, make_job):
    config = "".join(f"[tenant {name}]\ntoken = {token}\n" for name, token in TOKENS.items())
    daemon = start_daemon("--threads", "2", config=config, devices=["cpu"])
    x, w, options = make_job()
    small_x, small_w = np.ones((1, 32, 32, 32), np.float32), np.ones((32, 32, 3, 3), np.float32)
    with (
        daemon.connect(token=TOKENS["heavy"]) as heavy,
        daemon.connect(token=TOKENS["light"]) as light,
    ):
        deadline = 0.2
        future = heavy.submit.conv(x, w, deadline=deadline, **options)
        start = time.monotonic()
        while not future.done():
            light.conv(small_x, small_w)
            assert time.monotonic() - start < deadline + MAX_DELAY_SECONDS
        with pytest.raises(convd.Error) as raised:
            future.result()
        assert raised.value.code == "deadline_exceeded"


def test_long_naive_sums_are_correct_across_batches(start_daemon):
    rng = np.random.default_rng(0)
    a, b = np.broadcast_to(rng.integers(-3, 4, (2, 46, 1)).astype(np.float32), (2, 46, 130_000))
    with start_daemon(devices=["cpu"]).connect() as client:
        product = client.matmul(a, b.T, solver="naive")
    np.testing.assert_array_equal(product, 130_000 * np.outer(a[:, 0], b[:, 0]))


@pytest.fixture
def builder(daemon, connect_raw):
    return GraphBuilder(connect_raw(daemon))


def test_row_operators_are_correct_on_split_rows(builder):
    x = builder.input(2, 140_001)
    # Scales the softmax outputs so that their errors are visible at the check's tolerance.
    softmax = builder.binary("multiply", builder.softmax(x, 1), 1e4)
    builder.check(
        softmax,
        builder.layer_norm(x, 1, (140_001,)),
        builder.binary("multiply", builder.mean(x, [1]), 1e3),
    )


@pytest.mark.parametrize("kind", ["max_pool", "average_pool"])
@pytest.mark.parametrize(("shape", "size"), [((1, 3, 70_003), 70_000), ((2, 3, 203, 202), 200)])
def test_pooling_is_correct_on_split_windows(builder, kind, shape, size):
    pooled = builder.pool(builder.input(*shape), kind, size, stride=3, pad=2)
    builder.check(builder.binary("multiply", pooled, 1e2))
