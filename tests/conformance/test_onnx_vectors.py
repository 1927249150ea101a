"""ONNX's own test vectors for Conv, ConvTranspose and MatMul, from Debian's libonnx-testdata."""

from pathlib import Path

import numpy as np
import pytest

onnx = pytest.importorskip("onnx", reason="the onnx package, which reads the vectors, is missing")

DATA_DIRECTORY = Path("/usr/share/libonnx-testdata/data")
if not DATA_DIRECTORY.is_dir():
    pytest.skip("Debian's libonnx-testdata is not installed", allow_module_level=True)


def is_single_supported_node(path):
    return [node.op_type for node in onnx.load(path).graph.node] in (
        ["Conv"],
        ["ConvTranspose"],
        ["MatMul"],
    )


MODEL_PATHS = [
    path
    for path in sorted(DATA_DIRECTORY.glob("*/*/model.onnx"))
    if any(word in path.parent.name.lower() for word in ("conv", "matmul"))
    and is_single_supported_node(path)
]


def read_tensor(path):
    return onnx.numpy_helper.to_array(onnx.load_tensor(path))


def convert_attributes(node, x, w):
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    axes = x.ndim - 2
    stride = np.array(attributes.get("strides", [1] * axes))
    dilation = np.array(attributes.get("dilations", [1] * axes))
    extent = (np.array(w.shape[2:]) - 1) * dilation + 1
    sizes = np.array(x.shape[2:])
    pads = attributes.get("pads", [0] * 2 * axes)
    options = {"stride": stride, "dilation": dilation, "groups": attributes.get("group")}
    options["padding"] = list(zip(pads[:axes], pads[axes:], strict=True))
    options["output_padding"] = attributes.get("output_padding")

    if "output_shape" in attributes:
        # In these vectors output_shape exceeds the uncropped size; the excess is output padding.
        options["output_padding"] = attributes["output_shape"] - ((sizes - 1) * stride + extent)
    elif attributes.get("auto_pad") == b"SAME_UPPER":
        options["padding"] = "same"
    elif attributes.get("auto_pad") == b"SAME_LOWER":
        totals = (-(-sizes // stride) - 1) * stride + extent - sizes
        options["padding"] = [(total - total // 2, total // 2) for total in totals]
    return options


def test_vectors_are_found():
    assert len(MODEL_PATHS) >= 45


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.parent.name)
def test_result_matches_onnx_vector(client, path):
    graph = onnx.load(path).graph
    (node,) = graph.node
    directory = path.parent / "test_data_set_0"
    values = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for index, name in enumerate([i.name for i in graph.input if i.name not in values]):
        values[name] = read_tensor(directory / f"input_{index}.pb")
    operands = [values[name] for name in node.input]

    if node.op_type == "MatMul":
        actual = client.matmul(*operands)
    else:
        operator = client.conv if node.op_type == "Conv" else client.deconv
        actual = operator(*operands, **convert_attributes(node, *operands[:2]))
    expected = read_tensor(directory / "output_0.pb")
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 1e-5 * np.linalg.norm(expected)
