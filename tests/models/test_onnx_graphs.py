"""Compares graphs that the importer rewrites with ONNX's reference implementation."""

import numpy as np
import pytest
from onnx_builder import (
    assert_close,
    evaluate_model,
    make_batch_norm_constants,
    make_model,
    make_node,
    make_random_array,
    save_model,
)


@pytest.fixture
def check_graph(local_client, tmp_path):
    def run(nodes, shapes, constants=None, outputs=("y",), opset=20):
        model = make_model(nodes, {"x": [None] * len(shapes[0])}, outputs, constants, opset)
        loaded = local_client.load_onnx(save_model(model, tmp_path / "model.onnx"))
        for shape in shapes:
            x = make_random_array(*shape)
            actual = loaded(x) if len(outputs) > 1 else [loaded(x)]
            for output, expected in zip(actual, evaluate_model(model, x), strict=True):
                assert_close(output, expected)
        return [layer["operation"] for layer in loaded.explain(x, timed=False)]

    return run


BATCH_NORM = make_node(
    "BatchNormalization", ["c", *make_batch_norm_constants(1)], ["y"], epsilon=0.01
)


@pytest.mark.parametrize("bias", [[], ["bias"]])
@pytest.mark.parametrize(
    ("operator", "w", "groups"),
    [("Conv", (6, 2, 3, 3), 2), ("Conv", (6, 4, 3), 1), ("ConvTranspose", (4, 6, 2, 2), 1)],
)
def test_batch_norm_is_folded(check_graph, operator, w, groups, bias):
    nodes = [make_node(operator, ["x", "w", *bias], ["c"], group=groups), BATCH_NORM]
    constants = {
        "w": make_random_array(*w),
        "bias": make_random_array(6),
        **make_batch_norm_constants(6),
    }
    operations = check_graph(nodes, [(2, 4, 5, 6)[: len(w)]], constants)
    assert not any("mul" in operation for operation in operations)


def test_batch_norm_after_grouped_deconvolution_matches_reference(local_client, tmp_path):
    x, w, norm_constants = (
        make_random_array(2, 4, 5, 6),
        make_random_array(4, 3, 2, 2),
        make_batch_norm_constants(6),
    )
    nodes = [make_node("ConvTranspose", ["x", "w"], ["c"], group=2), BATCH_NORM]
    model = make_model(nodes, {"x": x.shape}, constants={"w": w, **norm_constants})
    c = local_client.deconv(x, w, groups=2)
    (expected,) = evaluate_model(
        make_model([BATCH_NORM], {"c": c.shape}, constants=norm_constants), c
    )
    assert_close(local_client.load_onnx(save_model(model, tmp_path / "m.onnx"))(x), expected)


def test_batch_norm_folding_preserves_other_consumers(check_graph):
    nodes = [
        make_node("Conv", ["x", "w"], ["plain"]),
        make_node("Identity", ["plain"], ["c"]),
        BATCH_NORM,
        make_node("Conv", ["x", "w"], ["again"]),
    ]
    constants = {"w": make_random_array(6, 4, 1, 1), **make_batch_norm_constants(6)}
    check_graph(nodes, [(1, 4, 3, 3)], constants, ["y", "plain", "again"])


@pytest.mark.parametrize("shape", [(3, 20), (3, 20, 20), (2, 20, 3, 20), (1, 20, 2, 3, 4)])
def test_unfolded_batch_norm_matches_reference_at_each_rank(check_graph, shape):
    check_graph(
        [make_node("Relu", ["x"], ["c"]), BATCH_NORM], [shape], make_batch_norm_constants(20)
    )


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_matches_reference(check_graph, approximate):
    check_graph([make_node("Gelu", ["x"], ["y"], approximate=approximate)], [(3, 50)])


@pytest.mark.parametrize("exponent", [0.5, 2, 3])
def test_pow_matches_reference(check_graph, exponent):
    nodes = [make_node("Abs", ["x"], ["a"]), make_node("Pow", ["a", "e"], ["y"])]
    check_graph(nodes, [(7,)], {"e": np.full((1, 1), exponent, "f")})


def test_shape_arithmetic_follows_input_shape(check_graph):
    nodes = [
        make_node("Shape", ["x"], ["shape"]),
        make_node("Gather", ["shape", "zero"], ["n"]),
        make_node("Unsqueeze", ["n", "front"], ["ns"]),
        make_node("Shape", ["x"], ["image"], start=-2),
        make_node("Cast", ["image"], ["real"], to=1),
        make_node("Mul", ["real", "factor"], ["scaled"]),
        make_node("Floor", ["scaled"], ["floored"]),
        make_node("Cast", ["floored"], ["size"], to=7),
        make_node("Concat", ["ns", "channels", "size"], ["sizes"], axis=0),
        make_node("Resize", ["x", "", "", "sizes"], ["large"], mode="linear"),
        make_node("Concat", ["ns", "rest"], ["flat"], axis=0),
        make_node("Reshape", ["large", "flat"], ["y"]),
    ]
    constants = {"zero": 0, "front": [0], "factor": np.float32(1.5), "channels": [2], "rest": [-1]}
    check_graph(nodes, [(1, 2, 5, 7), (3, 2, 4, 4), (1, 2, 5, 7)], constants)


def make_strided_view(inner):
    """Returns the graph that torch.export writes for as_strided, with an input [N, 70]."""
    nodes = [
        make_node("Shape", ["x"], ["ns"], end=1),
        make_node("Squeeze", ["ns"], ["n"]),
        make_node("Range", ["zero", "n", "one"], ["rows"]),
        make_node("Mul", ["rows", "width"], ["starts"]),
        make_node("Unsqueeze", ["starts", "axes"], ["outer"]),
        make_node("Add", ["outer", "inner"], ["indices"]),
        make_node("Reshape", ["x", "all"], ["flat"]),
        make_node("Gather", ["flat", "indices"], ["y"]),
    ]
    constants = {"zero": 0, "one": 1, "width": 70, "axes": [1, -1], "all": [-1]}
    return nodes, [(1, 70), (3, 70)], {**constants, "inner": inner.reshape(70, 1)}


@pytest.mark.parametrize("inner", [np.arange(70), np.arange(70)[::-1], np.zeros(70, int)])
def test_strided_view_matches_reference(check_graph, inner):
    check_graph(*make_strided_view(inner))


@pytest.mark.parametrize("mode", ["NOTSET", "SAME_UPPER"])
def test_deconvolution_is_cropped_to_output_shape(local_client, tmp_path, mode):
    x, w, bias = make_random_array(1, 2, 4, 4), make_random_array(2, 3, 3, 3), make_random_array(3)
    options = {"strides": [2, 2], "output_shape": [8, 6], "auto_pad": mode}
    nodes = [make_node("ConvTranspose", ["x", "w", "bias"], ["y"], **options)]
    model = make_model(nodes, {"x": x.shape}, constants={"w": w, "bias": bias})
    padding = [(0, 1), (1, 2)] if mode == "SAME_UPPER" else [(1, 0), (2, 1)]
    expected = local_client.deconv(x, w, bias, stride=2, padding=padding)
    assert_close(local_client.load_onnx(save_model(model, tmp_path / "m.onnx"))(x), expected)
