"""The importer rejects unsupported, malformed and malicious ONNX files."""

import gzip
import os
import random
import zipfile

import convd
import numpy as np
import pytest
from onnx_builder import (
    assert_close,
    evaluate_model,
    make_classifier,
    make_model,
    make_node,
    make_random_array,
    onnx,
    save_model,
)


@pytest.fixture
def get_load_error(local_client, tmp_path):
    def load(model, code="invalid_argument"):
        path = tmp_path / "model.onnx"
        if model is not None:
            path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        with pytest.raises(convd.Error) as caught:
            local_client.load_onnx(path)
        assert caught.value.code == code, caught.value
        return str(caught.value)

    return load


def test_error_lists_every_unsupported_feature_with_a_node(get_load_error):
    nodes = [
        make_node("LSTM", ["x"], ["a"], name="encoder"),
        make_node("LSTM", ["a"], ["b"]),
        make_node("Pad", ["b", "pads"], ["c"], mode="mirror"),
        make_node("Fancy\x1b[2J", ["c"], ["d"], domain="com.example"),
        make_node("Attention", ["x"] * 3, ["e"], domain="com.microsoft"),
        make_node("Relu", ["e"], ["f"], novelty=1),
        make_node("Sin", ["f"], ["g"], novelty=1),
        make_node("Cast", ["g"], ["h"], to=onnx.TensorProto.STRING),
        make_node("Add", ["h", "unsigned"], ["i"]),
        make_node("MatMul", ["pads", "pads"], ["j"]),
        make_node("NonZeroPadded", ["x"], ["k"]),
        make_node("Dropout", ["x", "", "yes"], ["l"]),
        make_node("SequenceConstruct", ["x"], ["y"]),
    ]
    constants = {"pads": [1, 1], "unsigned": np.uint32(1), "yes": True}
    model = make_model(nodes, {"x": [2]}, constants=constants)
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("text", onnx.TensorProto.STRING, [1])
    )
    model.graph.output[0].type.sequence_type.SetInParent()
    assert get_load_error(model, "unsupported").split("support: ")[1].split("; ") == [
        'inputs of STRING at "text"',
        'LSTM at "encoder" and 1 more',
        'Pad with mode=mirror at "c"',
        'com.example.Fancy?[2J at "d"',
        'com.microsoft.Attention at "e"',
        'Relu with the attribute novelty at "f"',
        'Sin with the attribute novelty at "g"',
        'Cast with to=STRING at "h"',
        'constants of UINT32 at "unsigned"',
        'MatMul on INT64 at "j"',
        'NonZeroPadded at "k"',
        'Dropout in training mode (export the model after eval()) at "l"',
        'SequenceConstruct at "y"',
        'outputs that are sequences at "y"',
    ]


def test_obsolete_operator_is_reported(get_load_error):
    model = make_model([make_node("Tile", ["x"] * 3, ["y"])], {"x": [1]}, opset=5)
    assert "Tile in opset 5" in get_load_error(model, "unsupported")


def test_wrong_output_type_is_rejected(get_load_error):
    model = make_model([make_node("Shape", ["x"], ["y"])], {"x": [1]})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert '"y" is declared as FLOAT, but is INT64' in get_load_error(model)


def test_unknown_opset_is_rejected(get_load_error):
    model = make_model([make_node("Relu", ["x"], ["y"])], {"x": [3]}, opset=30)
    assert "opset 30, but convd supports opsets up to 29" in get_load_error(model, "unsupported")


def test_shape_error_fails_load_and_keeps_named_model(local_client, tmp_path):
    local_client.load_onnx(save_model(make_classifier(), tmp_path / "good.onnx"), "kept")
    nodes = [make_node("Conv", ["x", "w"], ["y"], name="stem")]
    invalid_model = make_model(
        nodes, {"x": [1, 3, 8, 8]}, constants={"w": make_random_array(4, 5, 3, 3)}
    )
    with pytest.raises(convd.Error, match="stem"):
        local_client.load_onnx(save_model(invalid_model, tmp_path / "bad.onnx"), "kept")
    assert local_client.open_model("kept")(make_random_array(1, 3, 4, 4)).shape == (1, 5)
    local_client.delete("kept")


@pytest.mark.parametrize(
    ("nodes", "expected_message"),
    [
        ([make_node("Relu", ["y"], ["y"])], "depends on itself"),
        ([make_node("Relu", ["z"], ["y"])], "not defined"),
        ([make_node("Relu", ["x"], ["y"])] * 2, "defined twice"),
        ([make_node("Conv", ["x", ""], ["y"])], "number of inputs"),
        ([make_node("Conv", ["x", "x"], ["y"], group=0)], "invalid group"),
        ([make_node("Softmax", ["x"], ["y"], axis=1.0)], "invalid axis"),
        ([make_node("Softmax", ["x"], ["y"], axis=2**32)], "invalid axis"),
    ],
)
def test_malformed_graph_is_rejected(get_load_error, nodes, expected_message):
    assert expected_message in get_load_error(make_model(nodes, {"x": [1, 1, 1]}))


@pytest.mark.parametrize("dims", [[2**62, 4], [-1], [2**39], [81, 3, 3, 3]])
def test_tensor_shape_that_mismatches_data_is_rejected(get_load_error, dims):
    model = make_classifier()
    model.graph.initializer[0].dims[:] = dims
    assert 'tensor "w"' in get_load_error(model)


def test_error_identifies_other_file_formats(get_load_error, tmp_path):
    assert "No such file" in get_load_error(None, "not_found")
    assert "empty" in get_load_error(b"")
    assert "git lfs pull" in get_load_error(
        b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"
    )
    assert "gzip" in get_load_error(gzip.compress(make_classifier().SerializeToString()))
    assert "HTML" in get_load_error(b"<!DOCTYPE html><title>404</title>")
    with zipfile.ZipFile(tmp_path / "model.onnx", "w") as archive:
        archive.writestr("data.pkl", "")
    assert "PyTorch checkpoint" in get_load_error(None)
    (tmp_path / "model.onnx").unlink()
    os.mkfifo(tmp_path / "model.onnx")
    assert "not a regular file" in get_load_error(None)


def test_truncated_file_is_rejected(get_load_error):
    serialized = make_classifier().SerializeToString()
    for size in [*range(1, len(serialized), 97), *range(len(serialized) - 12, len(serialized))]:
        assert "truncated" in get_load_error(serialized[:size])


def test_corrupted_file_is_rejected_or_runs(local_client, tmp_path):
    model = make_classifier()
    serialized, rng = model.SerializeToString(), random.Random(0)
    for _ in range(300):
        corrupted = bytearray(serialized)
        for _ in range(rng.randint(1, 3)):
            corrupted[rng.randrange(-150, 300)] = rng.randrange(256)
        (tmp_path / "model.onnx").write_bytes(corrupted)
        try:
            local_client.load_onnx(tmp_path / "model.onnx")(make_random_array(1, 3, 4, 4))
        except convd.Error as error:
            assert error.code in ("invalid_argument", "unsupported"), error


def test_import_memory_is_bounded_by_file_size(get_load_error):
    many_nodes = b"\x0a\x00" * (1 << 21)
    assert "too complex" in get_load_error(b"\x08\x08\x3a\x80\x80\x80\x02" + many_nodes)

    nodes = []
    for i in range(400):
        nodes += [make_node("Conv", ["x", "w"], [f"c{i}"])]
        nodes += [make_node("BatchNormalization", [f"c{i}", *"ssss"], [f"y{i}"])]
    constants = {"w": make_random_array(512, 512, 1), "s": np.ones(512, "f")}
    assert "far more memory" in get_load_error(
        make_model(nodes, {"x": [1, 512, 1]}, ["y0"], constants)
    )

    chain = [make_node("Relu", [f"v{i}"], [f"v{i + 1}"]) for i in range(32768)]
    assert "32768 nodes" in get_load_error(
        make_model(chain, {"v0": [1]}, ["v32768"]), "unsupported"
    )


@pytest.fixture
def save_external_model(tmp_path):
    """Writes copies of a weight, and returns a function that saves a model that refers to one."""
    directory = tmp_path / "model"
    (directory / "weights").mkdir(parents=True)
    data = b"skip" + make_classifier().graph.initializer[0].raw_data
    for path in (tmp_path / "outside", directory / "inside", directory / "weights/deeper"):
        path.write_bytes(data)
    (directory / "short").write_bytes(data[:-1])
    (directory / "link").symlink_to(tmp_path / "outside")
    (directory / "up").symlink_to(tmp_path)
    os.mkfifo(directory / "pipe")

    def save_with_location(location, offset="4"):
        model = make_classifier()
        tensor = model.graph.initializer[0]
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=location.format(tmp_path))
        tensor.external_data.add(key="offset", value=offset)
        return save_model(model, directory / "model.onnx")

    return save_with_location


@pytest.mark.parametrize("location", ["inside", "./inside", "weights/deeper"])
def test_external_data_is_read_from_model_directory(
    local_client, save_external_model, location, monkeypatch
):
    path, x = save_external_model(location), make_random_array(1, 3, 5, 5)
    assert_close(local_client.load_onnx(path)(x), *evaluate_model(make_classifier(), x))
    monkeypatch.chdir(path.parent)
    local_client.load_onnx(path.name)


@pytest.mark.parametrize(
    ("location", "offset", "expected_message"),
    [
        ("../outside", "4", "within the model's directory"),
        ("weights/../../outside", "4", "within the model's directory"),
        ("{}/outside", "4", "within the model's directory"),
        ("link", "4", "within the model's directory"),
        ("up/outside", "4", "within the model's directory"),
        ("pipe", "0", "not a regular file"),
        ("absent", "4", "No such file"),
        ("short", "4", "truncated"),
        ("inside", str(2**63), "truncated"),
        ("inside", "-4", "invalid location, offset"),
    ],
)
def test_invalid_external_data_is_rejected(
    local_client, save_external_model, location, offset, expected_message
):
    with pytest.raises(convd.Error, match=expected_message):
        local_client.load_onnx(save_external_model(location, offset))
