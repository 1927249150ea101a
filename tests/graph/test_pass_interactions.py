"""Checks graphs in which several lowerings or passes apply to the same values."""

import convd
import numpy as np
import pytest
from daemon_process import Daemon
from operator_cases import OperatorCase


@pytest.fixture(scope="module")
def client():
    with Daemon() as daemon, daemon.connect() as connected_client:
        yield connected_client


@pytest.fixture
def case(client):
    return OperatorCase(client)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_rotary_embedding_rejects_positions_that_are_not_indices(case, dtype):
    x, table = case.make_array([1, 1, 2, 4]), case.make_array([3, 2])
    positions = case.add_input(np.ones([1, 2], dtype))
    y = case.graph.operator("RotaryEmbedding", case.add_input(x), table, table, positions)
    with pytest.raises(convd.Error, match=f"input 3 is {np.dtype(dtype)}, but must be int64"):
        case.run(y)


def test_attention_over_many_broadcast_keys_has_few_stages(case):
    x = case.add_input(case.make_array([1, 1, 1, 1]))
    keys = case.graph.node("expand", x, [1, 1, 1 << 30, 1])
    assert "attention" not in case.list_operations(case.graph.operator("Attention", x, keys, keys))


def test_total_number_of_attention_keys_is_limited(case):
    y = x = case.add_input(case.make_array([1, 1, 1, 1]))
    keys = case.graph.node("expand", x, [1, 1, 1 << 22, 1])
    for _ in range(65):
        y = case.graph.operator("Attention", y, keys, keys)
    with pytest.raises(convd.Error, match="256 MiB in total"):
        case.list_operations(y)


def test_derived_constant_follows_the_options_of_each_run(case):
    image, weights = case.make_array([1, 32, 32, 32]), case.make_array([32, 32, 3, 3])
    constant = case.graph.node("conv", image, weights)
    y = case.graph.node("multiply", case.add_input(np.ones([1], np.float32)), constant)
    expected = case.load(y)(*case.arrays, direct=True)
    model = case.load(y)
    model(*case.arrays)  # caches the result of a fast algorithm
    np.testing.assert_array_equal(model(*case.arrays, direct=True), expected)


def test_blocked_dequantization_of_constants_is_not_in_the_run(case):
    weights, scales = case.make_array([2048, 2], np.int8), case.make_array([64, 2])
    w = case.graph.operator("DequantizeLinear", weights, scales, axis=0, block_size=32)
    x = case.make_array([1, 2048])
    y = case.graph.node("matmul", case.add_input(x, [0, 1]), w)
    expected = weights * scales.repeat(32, 0).astype(np.float64)
    case.check(y, x @ expected, np.float32, abs(x) @ abs(expected))
    assert case.list_operations(y) == ["matmul"]


def test_matmul_of_dequantized_operands_accepts_numbers_as_zero_points(case):
    a, b = case.make_array([2, 3], np.int8), case.make_array([3, 4], np.int8)
    operands = [case.graph.operator("DequantizeLinear", case.add_input(x), 0.5, 1) for x in (a, b)]
    case.check(case.graph.node("matmul", *operands), (a - 1.0) @ (b - 1.0) / 4, np.float32)


def test_concat_converts_integer_numbers_that_a_run_computes(case):
    indices = case.graph.node("expand", [1], [2000])
    numbers = case.graph.node("add", case.graph.node("gather", [3, 5], indices, axis=0), 1)
    x = case.make_array([4])
    y = case.graph.node("concat", numbers, case.add_input(x), axis=0)
    case.check(y, np.concatenate([np.full(2000, 6), x]), np.float32)


def test_layer_norm_of_no_rows_accepts_a_scale_of_no_rows(case):
    x = np.zeros([0, 1024], np.float16)
    case.check(case.graph.operator("LayerNormalization", case.add_input(x), x), x)


def test_index_error_names_its_node_after_many_layers(case):
    x = case.add_input(np.zeros([1], np.float32))
    # Only the shape of the concatenation is read, so its copies are deleted before planning.
    copies = case.graph.node("concat", *[x, case.graph.node("tanh", x)] * 33000, axis=0)
    x = case.graph.node(
        "expand", x, case.graph.node("minimum", case.graph.node("shape", copies), 1)
    )
    y = case.graph.node("gather", x, case.add_input(np.int64([7])), axis=0, name="lookup")
    with pytest.raises(convd.Error, match='"lookup": index is 7, but the axis has size 1'):
        case.run(y)


def test_integer_division_of_constants_by_zero_gives_zero(case):
    size = case.graph.node("shape", case.add_input(np.zeros([3], np.float32)))
    quotient = case.graph.node("divide", size, 0)
    case.check(case.graph.node("cast", quotient, dtype=np.int32), np.int32([0]))


def test_numbers_keep_their_precision_with_float64_operands(case):
    x = case.make_array([5], np.float64)
    node = case.add_input(x)
    case.check(case.graph.node("multiply", node, 0.1), x * 0.1)
    case.check(case.graph.node("pad", node, [1, 0], 1e-60), np.append(1e-60, x))
    powers = case.run(case.graph.operator("Pow", case.graph.operator("Abs", node), 0.1))
    np.testing.assert_allclose(powers, abs(x) ** 0.1, rtol=1e-14)


def test_einsum_of_int8_gives_int8(case):
    x = case.make_array([4, 3], np.int8)
    node = case.add_input(x)
    case.check(case.graph.operator("Einsum", node, node, equation="ik,jk"), x @ x.T)
