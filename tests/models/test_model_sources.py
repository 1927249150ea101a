"""Models from bytes and ModelProto, their pickles, and every element type from Python."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
from convd._types import DTYPE_NAMES, as_dtype
from onnx_builder import (
    assert_close,
    evaluate_model,
    make_classifier,
    make_model,
    make_node,
    make_random_array,
    onnx,
)
from workloads import expect_error

X = make_random_array(1, 3, 8, 8)


class DLPackView:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_load_onnx_takes_bytes_and_model_proto(local_client):
    proto = make_classifier()
    models = list(map(local_client.load_onnx, [proto, proto.SerializeToString()]))
    assert models[0].version == models[1].version
    assert_close(models[1](X), evaluate_model(proto, X)[0])
    narrow = local_client.load_onnx(proto, precision="bf16")
    assert narrow.version != models[0].version and narrow(X).dtype == np.float32
    assert_close(narrow(X), models[0](X), 0.02)
    with expect_error("invalid_argument", match='precision is "f8"'):
        local_client.load_onnx(proto, precision="f8")


def test_named_model_is_pickled_without_token(start_daemon, transport):
    daemon = start_daemon(tcp=transport == "tcp")
    client = daemon.connect(transport)
    pinned = client.load_onnx(make_classifier(), "net")
    pickles = [pickle.dumps(model) for model in (pinned, client.open_model("net", follow=True))]
    assert daemon.token.encode() not in pickles[0]
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).version, end='')"
    env = {**daemon.make_client_env(transport), "CONVD_URL": ""}
    output = subprocess.check_output([sys.executable, "-c", program], input=pickles[0], env=env)
    assert output.decode() == pinned.version
    daemon.connect(transport).close()  # The earlier connection with this token stays usable.
    np.testing.assert_array_equal(pickle.loads(pickles[0])(X), pinned(X))

    newest = client.load_onnx(make_classifier(1), "net")
    assert pickle.loads(pickles[1]).version == newest.version
    with expect_error("not_found", match="was pickled"):
        pickle.loads(pickles[0])
    with pytest.raises(TypeError, match="has no name"):
        pickle.dumps(client.load_onnx(make_classifier()))
    client.close()
    if transport == "tcp":
        with expect_error("unauthenticated", match="CONVD_TOKEN"):
            pickle.loads(pickles[1])


@pytest.mark.parametrize("dtype", list(map(as_dtype, DTYPE_NAMES)), ids=str)
def test_every_type_passes_through_model(client, dtype):
    proto = make_model([make_node("Transpose", ["x"], ["y"])], {"x": ["N", 3]})
    for port in (proto.graph.input[0], proto.graph.output[0]):
        port.type.tensor_type.elem_type = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    model = client.load_onnx(proto)
    assert model.inputs[0].dtype == model.output_ports[0].dtype == dtype
    x = np.array([[0, 1, 2**62 + 1], [-1, 0, 200]]).astype("i2" if dtype.itemsize == 2 else "i8")
    x = x.astype(dtype)
    shared, out = client.empty(x.shape, dtype), client.empty((3, 2), dtype)
    shared[...] = x
    operands = [x, np.asfortranarray(x), shared, client.upload(x)]
    operands += [DLPackView(x)] if dtype.name != "bfloat16" else []
    results = [model(operand) for operand in operands] + [model.submit(x).result()]
    results += [model(x, out=out), model(x, resident=True).numpy(), client.upload(x.T).numpy()]
    for y in results:
        assert y.dtype == dtype and y.tolist() == x.T.tolist()
