"""Models whose inputs and outputs are not float32."""

import convd
import numpy as np
import pytest
from raw_client import NEEDS_EMULATOR

DTYPES = ["uint8", "int8", "int16", "int32", "int64", "bool", "float16", "float32", "float64"]


def load_transposes(client):
    graph = convd.Graph()
    outputs = [
        graph.node("transpose", graph.input([-1, 3], f"x_{dtype}", dtype), name=dtype)
        for dtype in DTYPES
    ]
    return client.load_graph(graph, outputs)


def make_inputs(row_count, seed=0):
    values = np.random.default_rng(seed).integers(0, 100, (row_count, 3))
    return [(values % 2 if dtype == "bool" else values).astype(dtype) for dtype in DTYPES]


def assert_transposed(outputs, inputs):
    for y, x in zip(outputs, inputs, strict=True):
        np.testing.assert_array_equal(np.asarray(y), x.T, strict=True)


# Over TCP, 30,001 rows put some operands in the messages and the others in an arena.
@pytest.mark.parametrize("row_count", [0, 5, 30001])
def test_every_type_passes_through_a_model(client, row_count):
    model, inputs = load_transposes(client), make_inputs(row_count)
    assert_transposed(model(*inputs), inputs)
    assert_transposed(model.submit(*inputs).result(), inputs)
    feeds = {f"x_{x.dtype}": client.upload(x) for x in inputs}
    assert_transposed([y.numpy() for y in model.run(feeds, resident=True).values()], inputs)


@NEEDS_EMULATOR
def test_typed_runs_are_batched_on_a_gpu(start_daemon):
    daemon = start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "large_card=1"})
    with daemon.connect() as client:
        model, batches = load_transposes(client), [make_inputs(5, seed) for seed in range(8)]
        for _ in range(5):
            for inputs, future in [(inputs, model.submit(*inputs)) for inputs in batches]:
                assert_transposed(future.result(), inputs)
        assert client.status()["jobs_merged"] > 0
        assert {layer["name"] for layer in model.explain(*batches[0])} == set(DTYPES)


def test_outputs_keep_their_types(local_client):
    model, inputs = load_transposes(local_client), make_inputs(2)
    with pytest.raises(convd.Error, match="outputs are uint8 and int8"):
        model(*inputs, out=np.zeros(6 * len(DTYPES), np.uint8))
    feeds = {f"x_{x.dtype}": x for x in inputs}
    with pytest.raises(convd.Error, match=r"is int32 \[3, 2\], but the model gives int64 \[3, 2\]"):
        model.run(feeds, {"int64": np.zeros((3, 2), np.int32)})


def test_model_without_inputs(client):
    graph = convd.Graph()
    model = client.load_graph(graph, graph.node("transpose", np.int32([[1, 2]])))
    np.testing.assert_array_equal(model(), np.int32([[1], [2]]), strict=True)
    assert model.submit().result().tolist() == [[1], [2]]
    assert len(model.explain()) == 1
