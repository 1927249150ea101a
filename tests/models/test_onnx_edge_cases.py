"""Signed zeros, non-finite values, ties and non-float constants in ONNX models."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from onnx_builder import (
    assert_close,
    evaluate_model,
    make_model,
    make_node,
    make_random_array,
    onnx,
    save_model,
)

FLOAT, INT32, INT64, DOUBLE = map(
    onnx.TensorProto.DataType.Value, ["FLOAT", "INT32", "INT64", "DOUBLE"]
)
SPECIAL_VALUES = np.float32([0, -0.0, 2, -3, np.inf, -np.inf, np.nan])


@pytest.fixture
def run_nodes(local_client, tmp_path):
    def run(nodes, x, opset=20, **constants):
        model = make_model(nodes, {"x": x.shape}, constants=constants, opset=opset)
        return local_client.load_onnx(save_model(model, tmp_path / "model.onnx"))(x)

    return run


@pytest.fixture
def fold_constants(run_nodes):
    """Returns the value "z" that `nodes` compute, cast to float32."""
    return lambda nodes, **constants: run_nodes(
        [*nodes, make_node("Cast", ["z"], ["y"], to=FLOAT)], np.zeros(1, np.float32), **constants
    )


def assert_identical(actual, expected):
    """Also compares the signs of zeros."""
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


def test_abs_of_zero_is_positive(run_nodes, fold_constants):
    x = np.tile(SPECIAL_VALUES, 20)
    assert_identical(run_nodes([make_node("Abs", ["x"], ["y"])], x), np.abs(x))
    folded = fold_constants([make_node("Abs", ["c"], ["z"])], c=SPECIAL_VALUES)
    assert_identical(folded, np.abs(SPECIAL_VALUES))


def test_square_root_by_pow_of_negative_zero_is_positive(run_nodes):
    y = run_nodes([make_node("Pow", ["x", "e"], ["y"])], np.float32([-0.0, 4]), e=np.float32(0.5))
    assert_identical(y, np.float32([0, 2]))


def test_square_root_by_pow_matches_c_pow_on_special_values(run_nodes, fold_constants):
    largest, half = np.finfo(np.float32).max, np.float32(0.5)
    x = np.float32([-np.inf, -largest, -3, -1e-30, -0.0, 0, 4, 2.0**126, np.inf, np.nan])
    expected = np.float32([np.inf, np.nan, np.nan, np.nan, 0, 0, 2, 2.0**63, np.inf, np.nan])
    y = run_nodes([make_node("Pow", ["x", "e"], ["y"])], np.tile(x, 20), e=half)
    assert_identical(y, np.tile(expected, 20))
    assert_identical(fold_constants([make_node("Pow", ["c", "e"], ["z"])], c=x, e=half), expected)


def test_prelu_applies_its_slope_only_below_zero(run_nodes):
    x, slope = np.meshgrid(SPECIAL_VALUES, SPECIAL_VALUES)
    with np.errstate(invalid="ignore"):
        expected = np.where(x < 0, x * slope, x)
    assert_identical(
        run_nodes([make_node("PRelu", ["x", "s"], ["y"])], x, s=slope[:, :1]), expected
    )


ROUNDINGS = {
    "round_prefer_floor": lambda coordinate: math.ceil(coordinate - Fraction(1, 2)),
    "round_prefer_ceil": lambda coordinate: math.floor(coordinate + Fraction(1, 2)),
    "floor": math.floor,
    "ceil": math.ceil,
}


@pytest.mark.parametrize("mode", ROUNDINGS)
@pytest.mark.parametrize("coordinates", ["half_pixel", "asymmetric"])
def test_nearest_resize_rounds_ties_exactly(run_nodes, mode, coordinates):
    offset = Fraction(coordinates == "half_pixel", 2)
    sizes = [(20, 26), (20, 6), (20, 22), (28, 34), (36, 22), (14, 46), (30, 10)]
    for (width, new_width), by_scale in itertools.product(sizes, (False, True)):
        scale = Fraction(new_width, width)
        inputs = ["x", "", "s"] if by_scale else ["x", "", "", "s"]
        resize = make_node(
            "Resize", inputs, ["y"], nearest_mode=mode, coordinate_transformation_mode=coordinates
        )
        target = np.float32([1, 1, scale]) if by_scale else np.array([1, 1, new_width])
        y = run_nodes([resize], np.arange(width, dtype=np.float32)[None, None], s=target)
        expected = [ROUNDINGS[mode]((i + offset) / scale - offset) for i in range(new_width)]
        assert y[0, 0].tolist() == np.clip(expected, 0, width - 1).tolist(), (scale, by_scale)


def test_gemm_with_zero_beta_ignores_c(run_nodes):
    x, b = make_random_array(2, 3), make_random_array(3, 2)
    gemm = make_node("Gemm", ["x", "b", "c"], ["y"], beta=0.0)
    assert_close(run_nodes([gemm], x, b=b, c=np.float32([np.nan, np.inf])), x @ b)


@pytest.mark.parametrize("shape", [(3,), (3, 4), (3, 3, 3), (2, 5, 3, 4)])
def test_gemm_transposes_only_the_last_two_axes(run_nodes, shape):
    x, b, c = make_random_array(*shape), make_random_array(5, 3), make_random_array(5)
    gemm = make_node("Gemm", ["x", "b", "c"], ["y"], transA=1, transB=1)
    expected = (x.swapaxes(-1, -2) if x.ndim > 1 else x) @ b.T + c
    assert_close(run_nodes([gemm], x, opset=29, b=b, c=c), expected)


@pytest.mark.parametrize("is_noop", [0, 1])
def test_mean_over_computed_empty_axes(run_nodes, is_noop):
    x = 1 + make_random_array(3, 4)
    nodes = [
        make_node("Shape", ["x"], ["axes"], start=2),
        make_node("ReduceMean", ["x", "axes"], ["y"], noop_with_empty_axes=is_noop),
    ]
    assert_close(run_nodes(nodes, x), x if is_noop else x.mean(keepdims=True))


@pytest.mark.parametrize("attributes", [{}, {"axis": 0}, {"axis": 2}, {"axis": -1}])
def test_softmax_before_opset_13_spans_trailing_axes(run_nodes, attributes):
    x = make_random_array(2, 3, 4, 5)
    axes = tuple(range(attributes.get("axis", 1) % 4, 4))
    y = run_nodes([make_node("Softmax", ["x"], ["y"], **attributes)], x, opset=11)
    assert_close(y, np.exp(x) / np.exp(x).sum(axes, keepdims=True))


def make_cast(source, target, to):
    return make_node("Cast", [source], [target], to=to)


@pytest.mark.parametrize(
    ("nodes", "constants"),
    [
        (
            [make_node("Pad", ["a", "b"], ["p"]), make_node("Div", ["p", "c"], ["z"])],
            {"a": [7, 9], "b": [1, 0], "c": 2},
        ),
        ([make_node("Neg", ["a"], ["z"])], {"a": [0, 1]}),
        ([make_node("Expand", ["a", "b"], ["z"])], {"a": 2**24 + 1, "b": [100]}),
        ([make_node("Div", ["a", "b"], ["z"])], {"a": [-1, -7], "b": 2}),
        (
            [make_cast("a", "f", FLOAT), make_node("Sub", ["f", "b"], ["z"])],
            {"a": [2**24 + 1], "b": np.float32(2**24)},
        ),
        (
            [make_cast("a", "f", FLOAT), make_node("Sub", ["f", "b"], ["z"])],
            {"a": [0.1], "b": np.float32(0.1)},
        ),
        (
            [
                make_cast("a", "d", DOUBLE),
                make_cast("d", "i", INT64),
                make_node("Sub", ["i", "b"], ["z"]),
            ],
            {"a": [2**24 + 1], "b": 2**24},
        ),
        ([make_cast("a", "z", INT32)], {"a": [5, -5, 2**31, -(2**31), -(2**31) - 1, 2**40 + 3]}),
        ([make_node("Neg", ["a"], ["z"])], {"a": [2**60, -(2**62)]}),
        ([make_node("Sub", ["a", "b"], ["z"])], {"a": [1 + 1e-9], "b": 1.0}),
        ([make_node("Sub", ["a", "b"], ["z"])], {"a": [2**60 + 1], "b": 2**60}),
        ([make_node("Equal", ["a", "b"], ["z"])], {"a": [2**60 + 1], "b": 2**60}),
        ([make_node("Pow", ["a", "b"], ["z"])], {"a": [5], "b": np.float32(0.5)}),
        ([make_cast("a", "z", INT32)], {"a": [2**63 - 1]}),
        (
            [make_node("Expand", ["a", "b"], ["e"]), make_node("Div", ["e", "c"], ["z"])],
            {"a": 7, "b": [5000], "c": 2},
        ),
    ],
)
def test_constants_follow_their_type(fold_constants, nodes, constants):
    (expected,) = evaluate_model(
        make_model([*nodes, make_cast("z", "y", FLOAT)], {}, constants=constants)
    )
    assert_identical(fold_constants(nodes, **constants), expected)


def test_output_type_is_inferred(run_nodes):
    y = run_nodes([make_node("Shape", ["x"], ["y"])], make_random_array(3))
    assert y.dtype == np.int64 and y.tolist() == [3]
