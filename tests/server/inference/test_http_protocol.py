"""Tests the Open Inference Protocol's documents, encodings and errors."""

import json
import urllib.parse

import ml_dtypes
import numpy as np
import pytest
from http_client import DTYPES, JSON_SIZE_HEADER, encode_request
from http_models import publish_affine, publish_graph

X = np.arange(6, dtype=np.float32).reshape(2, 3)
INFER_PATH = "/v2/models/affine/infer"


def make_extreme_values(dtype):
    """Returns an odd number of values, so that the next binary input is misaligned."""
    if dtype is np.bool_:
        return np.array([True, False, True])
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return np.array([limits.min, limits.min + 1, 0, limits.max - 1, limits.max], dtype)
    limits = ml_dtypes.finfo(dtype)
    finite = [limits.min, -limits.smallest_normal, limits.smallest_subnormal, limits.max, 1 / 3]
    return np.array([*finite, -0.0, np.nan, np.inf, -np.inf], dtype)


def make_json_body(data, datatype="FP32", shape=(1,)):
    """Returns a request to the model `datatype`, with the text `data` as it is."""
    tensor = {"data": "?", "name": f"x_{datatype}", "datatype": datatype, "shape": shape}
    return json.dumps({"inputs": [tensor]}).replace('"?"', data)


def test_metadata_describes_server_and_models(http_daemon, http_client):
    version = http_daemon.affine_version
    assert "binary_tensor_data" in http_client.get("/v2").document["extensions"]
    port = {"datatype": "FP32", "shape": [-1, 3]}
    for path in ("affine", "affine/versions/1", f"affine/versions/{version}"):
        assert http_client.get(f"/v2/models/{path}").document == {
            "name": "affine",
            "versions": [version],
            "platform": "onnx_onnxv1",
            "inputs": [{"name": "x", **port}],
            "outputs": [{"name": "product", **port}, {"name": "sum", **port}],
        }
        assert http_client.get(f"/v2/models/{path}/ready").status == 200
        assert http_client.infer(path, {"x": X}).document["model_version"] == version
    index = http_client.post("/v2/repository/index").document
    assert {"name": "affine", "version": version, "state": "READY"} in index


def test_config_omits_only_a_batch_axis(http_client):
    config = http_client.get("/v2/models/affine/config").document
    assert config["max_batch_size"] > 0
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "dims": [3]}]
    config = http_client.get("/v2/models/INT64/versions/1/config").document
    assert config["max_batch_size"] == 0
    assert config["output"] == [{"name": "y_INT64", "data_type": "TYPE_INT64", "dims": [-1]}]


@pytest.mark.parametrize("binary", [False, True])
def test_every_type_round_trips_exactly(http_client, binary):
    inputs = {f"x_{name}": make_extreme_values(DTYPES[name]) for name in reversed(DTYPES)}
    outputs = http_client.infer("identity", inputs, binary).outputs
    assert len(outputs) == len(DTYPES)
    for name in DTYPES:
        assert outputs[f"y_{name}"].tobytes() == inputs[f"x_{name}"].tobytes(), name


@pytest.mark.parametrize(
    ("datatype", "text", "expected"),
    [
        # Each is just above a tie, which rounding in two steps would resolve downwards.
        ("FP16", "1.000488281250001", 1 + 2**-10),
        ("BF16", "1.003906250000001", 1 + 2**-7),
        ("FP32", "1.00000005960464477539062500001", 1 + 2**-23),
        ("FP32", '"-Infinity"', -np.inf),
        ("FP32", " \n2E+1\t", 20),
        ("BOOL", "1", True),
    ],
)
def test_json_element_is_rounded_once(http_client, datatype, text, expected):
    body = make_json_body(f"[{text}]", datatype)
    response = http_client.post(f"/v2/models/{datatype}/infer", body)
    assert response.outputs[f"y_{datatype}"].tolist() == [expected]


@pytest.mark.parametrize(
    ("binary", "row_count"), [(False, 0), (True, 0), (False, 20000), (True, 1 << 20)]
)
def test_empty_and_large_tensors(http_client, binary, row_count):
    x = np.random.default_rng(0).standard_normal((row_count, 3), np.float32)
    outputs = http_client.infer("affine", {"x": x}, binary).outputs
    assert np.array_equal(outputs["product"], x * 2) and np.array_equal(outputs["sum"], x + 2)


def test_requested_outputs_keep_their_order_and_encoding(http_client):
    requested = [{"name": "sum"}, {"name": "product", "parameters": {"binary_data": False}}]
    response = http_client.infer("affine", {"x": X}, outputs=requested, id='"data":["é\\')
    assert response.document["id"] == '"data":["é\\'
    assert ["data" in tensor for tensor in response.document["outputs"]] == [False, True]
    assert list(response.outputs) == ["sum", "product"]
    assert np.array_equal(response.outputs["sum"], X + 2)
    assert list(http_client.infer("affine", {"x": X}, outputs=requested[1:]).outputs) == ["product"]


def test_raw_binary_body_determines_the_shape(http_client):
    response = http_client.post(INFER_PATH, X.tobytes(), {JSON_SIZE_HEADER: 0})
    assert np.array_equal(response.outputs["sum"], X + 2)


def test_chunked_body(http_client):
    x = np.arange(30000, dtype=np.float32).reshape(-1, 3)
    body, headers = encode_request({"x": x})
    chunks = (body[start : start + 999] for start in range(0, len(body), 999))
    assert np.array_equal(http_client.post(INFER_PATH, chunks, headers).outputs["sum"], x + 2)


def test_names_stay_text(http_daemon, http_client):
    name = 'team/"é" 100%\\'
    publish_affine(http_daemon, name)
    response = http_client.infer(urllib.parse.quote(name), {"x": X})
    assert response.document["model_name"] == name
    assert "???" in http_client.get("/v2/models/%ff%0d%0a").document["error"]


def test_scalar_input_and_undeclared_output(http_daemon, http_client):
    nodes = [{"kind": "NODE_INPUT", "name": "x"}, {"kind": "NODE_ADD", "inputs": [0, 0]}]
    publish_graph(http_daemon, "scalar", nodes, {"y": 1})
    assert (
        http_client.infer("scalar", {"x": np.array(4, np.float32)}, False).outputs["y"].tolist()
        == 8
    )
    assert http_client.get("/v2/models/scalar").document["outputs"][0]["shape"] == [-1]


@pytest.mark.parametrize("binary", [False, True])
def test_output_shape_may_depend_on_values(http_daemon, http_client, binary):
    nodes = [
        {"kind": "NODE_INPUT", "name": "x", "shape": [-1, 3]},
        {
            "kind": "NODE_OPERATOR",
            "operator_name": "NonZeroPadded",
            "opset": 13,
            "inputs": [0],
            "parts": 2,
        },
        {"kind": "NODE_EXTRA_OUTPUT", "inputs": [1]},
        {"kind": "NODE_NUMBERS", "numbers": [0], "shape": [1], "whole": True},
        {"kind": "NODE_NUMBERS", "numbers": [1], "shape": [1], "whole": True},
        {"kind": "NODE_SLICE", "inputs": [1, 3, 2, 4]},
    ]
    publish_graph(http_daemon, "nonzero", nodes, {"indices": 5})
    # The last output of a binary request exceeds what a reply of the native protocol holds.
    for x in (X, X > 3, X * 0, np.ones((100000 if binary else 100, 3))):
        response = http_client.infer("nonzero", {"x": x.astype(np.float32)}, binary)
        assert np.array_equal(response.outputs["indices"], np.nonzero(x))


def make_request(**changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]} | changes
    return {"inputs": [tensor]}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ([], "JSON object"),
        ({}, "inputs must be an array"),
        ({"inputs": []}, 'inputs lacks "x"'),
        ({"inputs": [3]}, "object with a name"),
        ({"inputs": make_request()["inputs"] * 2}, 'inputs has "x" twice'),
        (make_request(name="z"), 'no input "z"'),
        (make_request(datatype="FP64"), 'input "x": datatype is FP64, but the model expects FP32'),
        (make_request(shape=[-1, 3]), 'input "x": shape must be'),
        (make_request(shape=[1.5, 2]), 'input "x": shape must be'),
        (make_request(shape=[1] * 9), 'input "x": shape must be'),
        (make_request(shape=[1 << 30] * 3), 'input "x": shape'),
        (make_request(shape=[1 << 30, 3]), "data has fewer elements than the 3221225472"),
        (make_request(shape=[3, 1]), "[3, 1]"),
        (make_request(data=[1, 2, 3, 4]), "data has 4 elements, but shape [1, 3] has 3"),
        (make_request(data="\xff0 9"), "data must be an array"),
        (make_request(parameters={"binary_data_size": 12}), "cannot both be set"),
        (make_request(parameters={"shared_memory_region": "r"}), "shared_memory_region"),
        (make_request() | {"outputs": [{"name": "z"}]}, 'no output "z"'),
        (make_request() | {"outputs": [{"name": "sum"}] * 2}, 'outputs has "sum" twice'),
        (
            make_request() | {"outputs": [{"name": "sum", "parameters": {"classification": 2}}]},
            'output "sum": parameter classification',
        ),
        (make_request() | {"id": "i" * 1025}, "id must be"),
        (make_request() | {"parameters": {"timeout": -1}}, "timeout"),
        (make_request() | {"parameters": {"binary_data_output": 1}}, "binary_data_output"),
        (make_request() | {"padding": [0] * 100000}, "over 262144 bytes of JSON"),
    ],
)
def test_invalid_request_names_the_field(http_client, document, message):
    response = http_client.post(INFER_PATH, json.dumps(document))
    assert response.status == 400 and message in response.document["error"]
    assert np.array_equal(http_client.infer("affine", {"x": X}).outputs["sum"], X + 2)


@pytest.mark.parametrize(
    ("datatype", "data", "message"),
    [
        ("INT64", "[9223372036854775808]", "element 0 is 9223372036854775808"),
        ("INT32", "[1.5]", "an integer from -2147483648 to 2147483647"),
        ("UINT8", "[-1]", "an integer from 0 to 255"),
        ("BOOL", "[2]", "true or false"),
        ("FP16", "[65520]", "within its range"),
        ("FP64", "[1e999]", "within its range"),
        ("FP32", "[0x10]", "element 0 is 0x10"),
        ("FP32", "[null]", "element 0 is null"),
        ("FP32", "[1,]", "comma"),
        ("FP32", "[,1]", "comma"),
        ("FP32", "[1 2]", "comma"),
        ("FP32", "[[[1]", "does not end"),
        ("FP32", "[1]]", "not valid JSON"),
        ("FP32", '{"a":' * 40, "nested"),
    ],
)
def test_invalid_data_is_rejected(http_client, datatype, data, message):
    response = http_client.post(f"/v2/models/{datatype}/infer", make_json_body(data, datatype))
    assert response.status == 400 and message in response.document["error"]


def test_disagreeing_sizes_are_rejected(http_client):
    body, headers = encode_request({"x": X})
    json_size = headers[JSON_SIZE_HEADER]
    for sent_body, sent_size, message in [
        (body[:-1], json_size, "binary_data_size is 24, but 23 bytes"),
        (body + b"!", json_size, "1 bytes beyond"),
        (body.replace(b": 24", b": 20"), json_size, "shape [2, 3] of FP32 has 24 bytes"),
        (body, len(body) + 1, JSON_SIZE_HEADER),
        (iter([body]), len(body) + 1, JSON_SIZE_HEADER),
        (body, "many", JSON_SIZE_HEADER),
        (body, json_size + 1, JSON_SIZE_HEADER),
        (body, json_size - 1, "incomplete"),
        (bytes(13), 0, "13 bytes do not determine"),
        (b"", 0, "incomplete"),
    ]:
        response = http_client.post(INFER_PATH, sent_body, {JSON_SIZE_HEADER: sent_size})
        assert response.status == 400 and message in response.document["error"]


def test_unknown_paths_methods_and_encodings(http_client):
    for path in (
        "/",
        "/v2/models/",
        "/v2/models/missing/ready",
        "/v2/models/affine/versions/2",
        "/v2/models/" + "n" * 256,
    ):
        assert http_client.get(path).status == 404, path
    response = http_client.get(INFER_PATH)
    assert (response.status, response.headers["Allow"]) == (405, "POST")
    assert http_client.post(INFER_PATH, b"{}", {"Content-Encoding": "gzip"}).status == 415
