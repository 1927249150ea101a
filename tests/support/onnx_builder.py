"""Builds small ONNX models for tests."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx", reason="the onnx package is missing")
make_node = onnx.helper.make_node


def make_model(nodes, inputs, outputs=("y",), constants=None, opset=20):
    """Returns a model. `inputs` maps names to shapes, and `constants` maps names to arrays.

    The inputs are float32, and the outputs declare no type.
    """
    tensors = [onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in (constants or {}).items()]
    graph = onnx.helper.make_graph(
        nodes,
        "test",
        [
            onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
            for name, shape in inputs.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        tensors,
    )
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])


def save_model(model, path):
    path.write_bytes(model.SerializeToString())
    return path


def make_random_array(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def make_batch_norm_constants(channels):
    """Returns the scale, bias, mean and variance of a BatchNormalization node."""
    values = {
        name: make_random_array(channels, seed=seed)
        for seed, name in enumerate(("g", "b", "m", "v"))
    }
    return {**values, "v": values["v"] ** 2 + np.float32(0.1)}


def make_classifier(seed=0):
    """Returns a model with the input shape [N, 3, H, W] and the output shape [N, 5]."""
    nodes = [
        make_node("Conv", ["x", "w"], ["c"], pads=[1, 1, 1, 1], name="stem"),
        make_node("BatchNormalization", ["c", *make_batch_norm_constants(80)], ["n"]),
        make_node("Relu", ["n"], ["r"]),
        make_node("GlobalAveragePool", ["r"], ["p"]),
        make_node("Flatten", ["p"], ["f"]),
        make_node("Gemm", ["f", "fc"], ["y"], transB=1),
    ]
    constants = {
        "w": make_random_array(80, 3, 3, 3, seed=seed),
        "fc": make_random_array(5, 80),
        **make_batch_norm_constants(80),
    }
    return make_model(nodes, {"x": ["N", 3, "H", "W"]}, constants=constants)


def evaluate_model(model, *inputs):
    """Returns the outputs that ONNX's reference implementation computes."""
    from onnx.reference import ReferenceEvaluator

    names = [value_info.name for value_info in model.graph.input]
    return ReferenceEvaluator(model).run(None, dict(zip(names, inputs, strict=True)))


def assert_close(actual, expected, bound=1e-5):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= bound * np.linalg.norm(expected)
