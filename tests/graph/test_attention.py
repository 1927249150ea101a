"""Fused attention, as an operator and as a pattern of nodes, against a float64 reference."""

import convd
import ml_dtypes
import numpy as np
import pytest
from daemon_process import Daemon
from raw_client import NEEDS_EMULATOR

LOWEST = float(np.finfo(np.float32).min)


@pytest.fixture(scope="module", params=["cpu", pytest.param("emulator", marks=NEEDS_EMULATOR)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def client(device):
    with Daemon(devices=[device]) as daemon, daemon.connect() as connected_client:
        yield connected_client


@pytest.fixture(autouse=True)
def _ignore_invalid_values():
    with np.errstate(all="ignore"):
        yield


def make_arrays(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def compute_scores(q, k, scale=None):
    return q.astype(float) @ k.astype(float).swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)


def compute_softmax(scores):
    exponentials = np.exp(scores - scores.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def compute_probabilities(scores, bias):
    """Follows the operator, which gives a fully masked query zeros."""
    is_fully_masked = np.isneginf(np.broadcast_to(bias, scores.shape).max(-1, keepdims=True))
    return np.where(is_fully_masked, 0, compute_softmax(scores + bias))


def make_band(query_count, key_count, offset=0, left=np.inf, right=0):
    distance = np.arange(key_count) - np.arange(query_count)[:, None] - offset
    return np.where((distance >= -left) & (distance <= right), 0, -np.inf)


def assert_product(actual, probabilities, v, tolerance=1e-5):
    """Checks each output against the sum of its terms' magnitudes, and NaN exactly."""
    expected = probabilities @ v.astype(float)
    assert actual.shape == expected.shape
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    bound = tolerance * (probabilities @ abs(v.astype(float)))
    assert not (abs(actual.astype(float) - expected) > bound).any()


def run_graph(client, build, *arrays):
    """Returns the outputs of `build(graph, *inputs)`, and the operations of its layers."""
    graph = convd.Graph()
    inputs = [x if x is None else graph.input(x.shape, dtype=x.dtype) for x in arrays]
    model = client.load_graph(graph, build(graph, *inputs))
    arrays = [x for x in arrays if x is not None]
    layers = model.explain(*arrays, timed=False)
    return model(*arrays), [layer["operation"] for layer in layers]


def run_operator(client, *arrays, name="Attention", **attributes):
    return run_graph(client, lambda g, *inputs: g.operator(name, *inputs, **attributes), *arrays)[0]


@pytest.mark.parametrize(
    ("query_count", "key_count", "head_size", "value_size"),
    [
        (1, 1, 1, 1),
        (1, 300, 8, 3),
        (7, 5, 3, 17),
        (70, 131, 33, 65),
        (17, 9, 300, 130),
        (5, 4500, 4, 4),  # several stages on the CPU
        (3, 4, 1025, 2),  # too wide to fuse
        (0, 4, 2, 2),
    ],
)
def test_operator_matches_reference(client, query_count, key_count, head_size, value_size):
    q, k, v, mask = make_arrays(
        (1, 2, query_count, head_size),
        (1, 2, key_count, head_size),
        (1, 2, key_count, value_size),
        (query_count, key_count),
    )
    scores = compute_scores(q, k)
    assert_product(run_operator(client, q, k, v), compute_softmax(scores), v)
    assert_product(run_operator(client, q, k, v, mask), compute_softmax(scores + mask), v)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 3, 2), (3, 2, 0, 1)])
def test_operands_may_have_any_strides(client, order):
    arrays = make_arrays((2, 3, 19, 10), (2, 3, 21, 10), (2, 3, 21, 9), (2, 3, 19, 21))
    inverse = np.argsort(order).tolist()
    actual, operations = run_graph(
        client,
        lambda g, *inputs: g.operator(
            "Attention", *(g.node("transpose", x, inverse) for x in inputs)
        ),
        *(np.ascontiguousarray(x.transpose(order)) for x in arrays),
    )
    q, k, v, mask = arrays
    assert operations[0] == "attention"
    assert_product(actual, compute_softmax(compute_scores(q, k) + mask), v)


@pytest.mark.parametrize(("dtype", "bound"), [(np.float16, 2**-11), (ml_dtypes.bfloat16, 2**-8)])
def test_half_result_is_rounded_once(client, dtype, bound):
    shapes = [(1, 2, 20, 12), (1, 2, 150, 12), (1, 2, 150, 12), (20, 150)]
    q, k, v, mask = (x.astype(dtype) for x in make_arrays(*shapes))
    actual = run_operator(client, q, k, v, mask)
    assert actual.dtype == dtype
    probabilities = compute_softmax(compute_scores(q, k) + mask.astype(float))
    assert_product(actual, probabilities, v, bound + 1e-5)


def test_long_sum_of_equal_terms_keeps_the_bound(client, device):
    key_count = 300_000 if device == "cpu" else 10_000
    q, k = np.ones((1, 1, 2, 1), np.float32), np.zeros((1, 1, key_count, 1), np.float32)
    k[..., 0, :] = 0.3
    v = np.full_like(k, 0.1)
    assert_product(run_operator(client, q, k, v), compute_softmax(compute_scores(q, k)), v)


@pytest.mark.parametrize(
    ("attributes", "band"),
    [
        ({"is_causal": 1}, {}),
        ({"is_causal": 1, "left_window_size": 20}, {"left": 20}),
        ({"left_window_size": 0, "right_window_size": 3}, {"left": 0, "right": 3}),
    ],
)
def test_grouped_heads_with_cache_and_band(client, attributes, band):
    q, k, v, past_k, past_v = make_arrays(
        (1, 140, 4 * 4), (1, 140, 2 * 4), (1, 140, 2 * 3), (1, 2, 30, 4), (1, 2, 30, 3)
    )
    attributes = {"q_num_heads": 4, "kv_num_heads": 2, "outputs": 3, **attributes}
    y, present_k, present_v = run_operator(client, q, k, v, None, past_k, past_v, **attributes)

    def split_heads(x, count):
        return x.reshape(1, 140, count, -1).swapaxes(1, 2)

    np.testing.assert_array_equal(present_k, np.concatenate([past_k, split_heads(k, 2)], 2))
    np.testing.assert_array_equal(present_v, np.concatenate([past_v, split_heads(v, 2)], 2))
    scores = compute_scores(split_heads(q, 4), present_k.repeat(2, 1))
    probabilities = compute_softmax(scores + make_band(140, 170, 30, **band))
    assert_product(split_heads(y, 4), probabilities, present_v.repeat(2, 1))


@pytest.mark.parametrize("mode", range(4))
def test_key_lengths_soft_cap_and_score_output(client, mode):
    q, k, v, noise = make_arrays((2, 2, 5, 4), (2, 1, 9, 4), (2, 1, 9, 4), (5, 8))
    mask, lengths = noise > -1, np.array([3, 8])
    attributes = {"is_causal": 1, "softcap": 1.5, "scale": 0.7, "qk_matmul_output_mode": mode}
    y, _, _, actual = run_operator(
        client, q, k, v, mask, None, None, lengths, outputs=4, **attributes
    )
    bias = np.where(np.pad(mask, [(0, 0), (0, 1)]), 0, -np.inf)
    bias = bias + np.stack([make_band(5, 9, length - 5) for length in lengths])[:, None]
    scores = compute_scores(q, k, 0.7)
    capped = 1.5 * np.tanh(scores / 1.5)
    stages = [scores, capped, capped + bias, compute_probabilities(capped, bias)]
    assert not y[0, :, :2].any()
    assert_product(y, stages[3], v)
    np.testing.assert_allclose(actual, stages[mode], atol=1e-5)


@pytest.mark.parametrize("key_count", [300, 2100])
@pytest.mark.parametrize("operand", range(3))
def test_nan_behind_a_causal_mask_propagates(client, operand, key_count):
    arrays = make_arrays((1, 2, 6, 4), (1, 2, key_count, 4), (1, 2, key_count, 4))
    arrays[operand][0, 1, -1, 2] = np.nan
    q, k, v = arrays
    actual = run_operator(client, q, k, v, is_causal=1)
    assert np.isnan(actual[0, 1]).any()
    assert_product(actual, compute_softmax(compute_scores(q, k) + make_band(6, key_count)), v)


@pytest.mark.parametrize(
    ("shapes", "attributes", "message"),
    [
        ([(2, 4)] * 3, {}, "Q has 2 axes, but needs 3 or 4"),
        ([(1, 2, 6)] * 3, {"q_num_heads": 4}, "q_num_heads is 4, but must be a positive divisor"),
        ([(1, 3, 2, 2), *[(1, 2, 2, 2)] * 2], {}, "Q has 3 heads, but needs a multiple of the 2"),
        ([*[(1, 1, 2, 2)] * 2, (1, 1, 3, 2)], {}, "V has shape"),
        ([*[(1, 1, 2, 2)] * 3, (3, 2)], {}, "must be broadcastable"),
        ([(1, 1, 2, 2)] * 5, {}, "past_key and past_value must be given together"),
        ([(1, 1, 2, 2)] * 3, {"left_window_size": -2}, "left_window_size is -2"),
    ],
)
def test_invalid_operator_is_rejected(local_client, shapes, attributes, message):
    with pytest.raises(convd.Error, match=message):
        run_operator(local_client, *make_arrays(*shapes), **attributes)


def add_scores(g, q, k):
    return g.node("matmul", q, g.node("transpose", k, [0, 1, 3, 2]))


def add_output(g, scores, v, has_guard=False):
    probabilities = g.node("softmax", scores, axis=-1)
    if has_guard:
        probabilities = g.node("where", g.operator("IsNaN", probabilities), 0.0, probabilities)
    return g.node("matmul", probabilities, v)


def assert_fused(operations):
    assert operations.count("attention") == 1
    assert "softmax" not in operations


def test_exported_pattern_with_interleaved_heads_copies_nothing(client):
    def build(g, *inputs):
        q, k, v = (g.node("transpose", x, [0, 2, 1, 3]) for x in inputs)
        k = g.node("transpose", g.node("reshape", k, [6, 9, 4]), [0, 2, 1])
        k = g.node("multiply", g.node("reshape", k, [2, 3, 4, 9]), 0.5)
        scores = g.node("divide", g.node("matmul", g.node("multiply", 0.25, q), k), 0.5)
        y = g.node("transpose", add_output(g, scores, v), [0, 2, 1, 3])
        return g.node("reshape", y, [2, 9, 12])

    arrays = make_arrays(*[(2, 9, 3, 4)] * 3)
    actual, operations = run_graph(client, build, *arrays)
    assert operations in (["attention"], ["attention", "copy"])
    q, k, v = (x.swapaxes(1, 2) for x in arrays)
    probabilities = compute_softmax(compute_scores(q, k, 0.25))
    assert_product(actual.reshape(2, 9, 3, 4).swapaxes(1, 2), probabilities, v)


def test_pattern_with_flattened_softmax_and_half_casts(client):
    def build(g, q, k, v):
        scores = g.node("cast", add_scores(g, q, k), dtype="float32")
        rows = g.node("softmax", g.node("flatten", scores, axis=3), axis=1)
        probabilities = g.node("reshape", rows, g.node("shape", scores))
        return g.node("matmul", g.node("cast", probabilities, dtype="float16"), v)

    q, k, v = (x.astype(np.float16) for x in make_arrays(*[(2, 2, 9, 4)] * 3))
    actual, operations = run_graph(client, build, q, k, v)
    assert_fused(operations)
    assert_product(actual, compute_softmax(compute_scores(q, k, 1)), v, 2**-11 + 1e-5)


def test_expanded_mask_keeps_its_shape_in_a_concatenation(client):
    def build(g, x):
        mask = g.node("subtract", 1.0, g.node("expand", x, [40, 50]))
        return g.node("concat", mask, g.node("multiply", mask, 2.0), axis=0)

    (x,) = make_arrays((50,))
    expected = np.stack([1 - x, (1 - x) * 2]).repeat(40, 0)
    np.testing.assert_array_equal(run_graph(client, build, x)[0], expected)


def test_pattern_with_bias_and_window_mask(client):
    def build(g, q, k, v, bias, mask):
        scores = g.node("reshape", g.node("add", add_scores(g, q, k), bias), [3, 2, 2, 9, 9])
        return add_output(g, g.node("reshape", g.node("add", mask, scores), [6, 2, 9, 9]), v)

    q, k, v, bias, mask = arrays = make_arrays(*[(6, 2, 9, 4)] * 3, (2, 9, 9), (2, 1, 9, 9))
    actual, operations = run_graph(client, build, *arrays)
    assert_fused(operations)
    scores = compute_scores(q, k, 1) + bias + np.tile(mask, (3, 1, 1, 1))
    assert_product(actual, compute_softmax(scores), v)


@pytest.mark.parametrize("has_guard", [False, True])
@pytest.mark.parametrize("masked_score", [-np.inf, LOWEST])
@pytest.mark.parametrize("form", ["add", "where", "inverted_where"])
def test_pattern_keeps_fully_masked_rows_and_nan(client, form, masked_score, has_guard):
    def build(g, q, k, v, is_masked):
        scores = add_scores(g, q, k)
        if form == "add":
            scores = g.node("add", scores, g.node("where", is_masked, masked_score, 0.0))
        elif form == "where":
            scores = g.node("where", is_masked, masked_score, scores)
        else:
            scores = g.node("where", g.operator("Not", is_masked), scores, masked_score)
        return add_output(g, scores, v, has_guard)

    q, k, v, noise = make_arrays(*[(1, 3, 10, 4)] * 3, (10, 10))
    is_masked = noise > 0.5
    is_masked[2] = True
    k[0, 1, 3, 0] = v[0, 2, 5, 1] = np.nan
    actual, operations = run_graph(client, build, q, k, v, is_masked)
    assert_fused(operations)
    scores = compute_scores(q, k, 1)
    scores = np.where(is_masked, masked_score + (scores if form == "add" else 0), scores)
    probabilities = compute_softmax(scores)
    assert_product(actual, np.nan_to_num(probabilities) if has_guard else probabilities, v)


@pytest.mark.parametrize("variant", ["axis", "late_scale", "vector_scale", "regrouped_rows"])
def test_similar_patterns_are_not_fused(client, variant):
    def build(g, q, k, v, mask):
        scores = add_scores(g, q, k)
        if variant == "axis":
            return g.node("matmul", g.node("softmax", scores, axis=2), v)
        if variant == "late_scale":
            return add_output(g, g.node("multiply", g.node("add", scores, mask), 0.5), v)
        if variant == "vector_scale":
            return add_output(g, g.node("multiply", scores, mask), v)
        rows = g.node("softmax", g.node("reshape", scores, [1, 2, 4, 16]), axis=-1)
        return g.node("matmul", g.node("reshape", rows, [1, 2, 8, 8]), v)

    q, k, v, mask = arrays = make_arrays(*[(1, 2, 8, 4)] * 3, (8,))
    actual, operations = run_graph(client, build, *arrays)
    assert "attention" not in operations
    scores = compute_scores(q, k, 1)
    probabilities = {
        "axis": compute_softmax(scores.swapaxes(2, 3)).swapaxes(2, 3),
        "late_scale": compute_softmax((scores + mask) * 0.5),
        "vector_scale": compute_softmax(scores * mask),
        "regrouped_rows": compute_softmax(scores.reshape(1, 2, 4, 16)).reshape(scores.shape),
    }[variant]
    assert_product(actual, probabilities, v)


def test_memory_is_linear_with_an_expanded_padding_mask(start_daemon):
    """The scores would take 256 MiB, and so would the mask."""
    length = 8192

    def build(g, q, k, v, is_token):
        mask = g.node("expand", g.node("reshape", is_token, [1, 1, 1, -1]), [1, 1, length, length])
        positions = g.node("reshape", g.operator("Range", 0, length, 1), [1, 1, -1, 1])
        mask = g.operator("And", g.operator("GreaterOrEqual", positions, 0), mask)
        scores = g.node("add", add_scores(g, q, k), g.node("where", mask, 0.0, LOWEST))
        return add_output(g, scores, v, has_guard=True)

    q, k, v = make_arrays(*[(1, 1, length, 2)] * 3)
    with start_daemon(tcp=True, tenant="memory = 32M", devices=["cpu"]).connect(
        "tcp"
    ) as limited_client:
        actual, _ = run_graph(limited_client, build, q, k, v, np.arange(length) < 5000)
    scores = compute_scores(q[:, :, ::100], k[:, :, :5000], 1)
    assert_product(actual[:, :, ::100], compute_softmax(scores), v[:, :, :5000])


def test_concurrent_runs_do_not_mix(client):
    graph = convd.Graph()
    x, mask = graph.input((1, 2, 9, 4)), make_arrays((9, 9))[0]
    model = client.load_graph(graph, graph.operator("Attention", x, x, x, mask))
    inputs = make_arrays(*[(1, 2, 9, 4)] * 12)
    inputs[3][:] = np.nan
    for _ in range(5):
        for x, future in [(x, model.submit(x)) for x in inputs]:
            assert_product(future.result(), compute_softmax(compute_scores(x, x) + mask), x)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("length", [4, 6])
def test_rotary_embedding(client, interleaved, length):
    x, cosines, sines = make_arrays((2, 5, 3, 6), (7, length // 2), (7, length // 2))
    positions = np.random.default_rng(0).integers(0, 7, (2, 5))
    first = slice(0, length, 2) if interleaved else slice(0, length // 2)
    second = slice(1, length, 2) if interleaved else slice(length // 2, length)
    pairs = (x[..., first] + 1j * x[..., second]) * (cosines + 1j * sines)[positions][:, :, None]
    expected = x.copy()
    expected[..., first], expected[..., second] = pairs.real, pairs.imag
    settings = {"interleaved": interleaved, "rotary_embedding_dim": length, "num_heads": 3}
    for convert in (lambda y: y.reshape(2, 5, 18), lambda y: y.swapaxes(1, 2)):
        actual = run_operator(
            client, convert(x), cosines, sines, positions, name="RotaryEmbedding", **settings
        )
        np.testing.assert_allclose(actual, convert(expected), atol=1e-5)


def test_causal_convolution_continues_from_its_state(client):
    x, weight, bias = make_arrays((2, 3, 10), (3, 1, 3), (3,))
    settings = {"name": "CausalConvWithState", "outputs": 2, "dilation": 2, "activation": "silu"}
    first, state = run_operator(client, x[..., :3], weight, bias, **settings)
    second, _ = run_operator(client, x[..., 3:], weight, bias, state, **settings)
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), (4, 0)])
    sums = sum(weight[:, :, i] * padded[..., 2 * i :][..., :10] for i in range(3)) + bias[:, None]
    actual = np.concatenate([first, second], 2)
    np.testing.assert_allclose(actual, sums / (1 + np.exp(-sums)), atol=1e-5)
