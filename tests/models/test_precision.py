"""Checks `precision`, half-precision files, and ONNX Runtime's quantized operators."""

import convd
import ml_dtypes
import numpy as np
import pytest
from daemon_process import Daemon
from onnx_builder import evaluate_model, make_model, make_node, make_random_array, onnx
from raw_client import NEEDS_EMULATOR

X = make_random_array(2, 16, 6, 6)


def make_block():
    """Returns three convolutions with a residual, followed by a softmax."""
    nodes = [
        make_node("Conv", ["x", "w0", "b"], ["c0"], pads=[1, 1, 1, 1]),
        make_node("Relu", ["c0"], ["r0"]),
        make_node("Conv", ["r0", "w1", "b"], ["c1"]),
        make_node("Tanh", ["c1"], ["r1"]),
        make_node("Conv", ["r1", "w1"], ["c2"]),
        make_node("Add", ["c2", "x"], ["s"]),
        make_node("Softmax", ["s"], ["y"], axis=1),
    ]
    constants = {
        "w0": make_random_array(16, 16, 3, 3) / 12,
        "w1": make_random_array(16, 16, 1, 1) / 4,
        "b": make_random_array(16),
    }
    return make_model(nodes, {"x": ["N", 16, 6, 6]}, constants=constants)


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@NEEDS_EMULATOR
def test_precision_rounds_only_the_operands_of_products():
    model = make_block()
    (expected,) = evaluate_model(model, X)
    error_ranges = {None: (0, 1e-5), "tf32": (0, 2e-3), "f16": (1e-5, 2e-3), "bf16": (1e-3, 2e-2)}
    with Daemon(devices=["emulator"]) as daemon, daemon.connect() as client:
        versions = set()
        for precision, (low, high) in error_ranges.items():
            loaded = client.load_onnx(model, precision=precision)
            versions.add(loaded.version)
            actual = loaded(X)
            assert actual.dtype == np.float32
            assert low <= compute_relative_error(actual, expected) < high, precision
            np.testing.assert_allclose(actual.sum(1), 1, atol=1e-6)
            casts = [layer for layer in loaded.explain(X) if layer["operation"] == "cast"]
            assert len(casts) == (precision in ("f16", "bf16")), "only the input needs one"
    assert len(versions) == len(error_ranges)


def test_cpu_keeps_float32_since_float16_is_no_faster(start_daemon):
    with start_daemon(devices=["cpu"]).connect() as client:
        exact, allowed = (client.load_onnx(make_block(), precision=p) for p in (None, "f16"))
        np.testing.assert_array_equal(allowed(X), exact(X))


def test_unknown_precision_is_rejected(local_client):
    with pytest.raises(convd.Error, match=r"precision.*tf32"):
        local_client.load_onnx(make_block(), precision="int4")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_file_rounds_only_at_casts_and_outputs(local_client, dtype):
    onnx_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    nodes = [
        make_node("Cast", ["x"], ["h"], to=onnx_type),
        make_node("Add", ["h", "large"], ["sum"]),
        make_node("Transpose", ["sum"], ["moved"]),
        make_node("Sub", ["moved", "large"], ["y"]),
    ]
    model = make_model(nodes, {"x": [2, 2]}, constants={"large": np.array(4096, dtype)})
    model.graph.output[0].type.tensor_type.elem_type = onnx_type
    x = np.float32([[0.5, 1.0001], [1.5, -1]])
    np.testing.assert_array_equal(local_client.load_onnx(model)(x), x.T.astype(dtype), strict=True)


def compute_softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


A, B, OUT = ["a", "scale", "zero"], ["b", "scale", "zero"], ["out_scale", "zero"]
QUANTIZED_OPERATORS = {
    "QLinearAdd": ([*A, *B, *OUT], {}, np.add),
    "QLinearMul": ([*A, *B, *OUT], {}, np.multiply),
    "QLinearSigmoid": ([*A, *OUT], {}, lambda a, b: 1 / (1 + np.exp(-a))),
    "QLinearLeakyRelu": ([*A, *OUT], {"alpha": 0.3}, lambda a, b: np.maximum(a, 0.3 * a)),
    "QLinearSoftmax": ([*A, *OUT], {"axis": -1, "opset": 13}, lambda a, b: compute_softmax(a)),
    "QLinearConcat": ([*OUT, *A, *B], {"axis": 1}, lambda a, b: np.concatenate([a, b], 1)),
    "QLinearWhere": (["mask", *A, *B, *OUT], {}, lambda a, b: np.where([1, 0, 0, 1], a, b)),
    "QLinearGlobalAveragePool": ([*A, *OUT], {}, lambda a, b: a.mean(2, keepdims=True)),
    "QLinearAveragePool": (
        [*A, *OUT],
        {"kernel_shape": [2]},
        lambda a, b: (a[..., 1:] + a[..., :-1]) / 2,
    ),
    "QGemm": (
        [*A, *B, "bias", *OUT],
        {"transB": 1, "alpha": 0.25},
        lambda a, b: 0.25 * (a @ b.T + np.array([100, -2000, 3000]) * 0.01**2),
    ),
}


@pytest.mark.parametrize("name", QUANTIZED_OPERATORS)
def test_quantized_operator_rounds_its_real_result(local_client, name):
    inputs, attributes, compute = QUANTIZED_OPERATORS[name]
    shape = (3, 4) if name == "QGemm" else (2, 3, 4)
    a, b = np.random.default_rng(0).integers(0, 256, (2, *shape), np.uint8)
    constants = {"b": b, "scale": np.float32(0.01), "out_scale": np.float32(0.007)}
    constants |= {"zero": np.uint8(120), "bias": np.int32([100, -2000, 3000])}
    constants["mask"] = np.array([1, 0, 0, 1], bool)
    node = make_node(name, inputs, ["y"], domain="com.microsoft", **attributes)
    model = make_model([node], {"a": shape}, constants=constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    expected = np.clip(compute((a - 120.0) * 0.01, (b - 120.0) * 0.01) / 0.007 + 120, 0, 255)
    np.testing.assert_allclose(local_client.load_onnx(model)(a), expected, atol=0.501)
