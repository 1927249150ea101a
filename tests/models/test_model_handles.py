"""Model handles: loading, running, naming, and reopening after a restart."""

import threading

import convd
import numpy as np
import pytest
from daemon_process import wait_until
from onnx_builder import (
    assert_close,
    evaluate_model,
    make_classifier,
    make_model,
    make_node,
    make_random_array,
    save_model,
)

X = make_random_array(2, 3, 6, 7)


@pytest.fixture
def model_path(tmp_path):
    return save_model(make_classifier(), tmp_path / "classifier.onnx")


def test_input_shapes_may_change_between_runs(client, model_path):
    model = client.load_onnx(model_path)
    assert model.inputs == [("x", (-1, 3, -1, -1))] and model.outputs == ["y"]
    for batch in (*range(1, 11), 1):
        x = make_random_array(batch, 3, 3 + batch % 3, 4)
        assert_close(model(x), *evaluate_model(make_classifier(), x))


def test_model_run_accepts_job_options(client, model_path):
    model = client.load_onnx(model_path)
    y = model(X)
    out = np.zeros((5, 2), np.float32).T
    assert model(X, out=out, priority=1) is out
    assert_close(out, y)
    assert_close(model(np.asfortranarray(X)), y)
    assert_close(model(client.upload(X), resident=True).numpy(), y)
    futures = [model.submit(X) for _ in range(4)]
    model.free()
    for future in futures:
        np.testing.assert_array_equal(future.result(), y)
    with pytest.raises(convd.Error, match="freed"):
        model(X)


@pytest.mark.parametrize(
    ("inputs", "options", "expected_message"),
    [
        ([], {}, "no input"),
        ([X, X], {}, "input"),
        ([X[:, :2]], {}, "2"),
        ([X.astype(np.float16)], {}, "input is float16, but must be float32"),
        ([X], {"stride": 2}, "no operator, geometry"),
        ([X], {"out": np.zeros((2, 4), "f")}, r"\[2, 4\].*\[2, 5\]"),
    ],
)
def test_invalid_run_is_rejected(local_client, model_path, inputs, options, expected_message):
    with pytest.raises(convd.Error, match=expected_message) as caught:
        local_client.load_onnx(model_path)(*inputs, **options)
    assert caught.value.code == "invalid_argument"


def test_model_supports_several_inputs_and_outputs(client, tmp_path):
    nodes = [
        make_node("Sum", list("abcd"), ["y"]),
        make_node("ReduceMean", ["a"], ["z"], keepdims=0),
    ]
    shapes = dict.fromkeys("abcd", (600, 600))
    model = client.load_onnx(save_model(make_model(nodes, shapes, "zy"), tmp_path / "m.onnx"))
    inputs = [1 + make_random_array(600, 600, seed=seed) for seed in range(4)]
    for z, y in (model(*inputs), model.submit(*inputs).result()):
        assert_close(y, sum(inputs))
        assert_close(z, inputs[0].mean())


def test_graph_built_in_python_matches_operators(client):
    w, bias = make_random_array(90, 3, 3, 3), make_random_array(90)
    graph = convd.Graph()
    y = graph.node("conv", graph.input((-1, 3, -1, -1)), client.upload(w), bias, padding=1)
    y = graph.node("activation", y, activation=("clamp", 0, 2))
    y = graph.node("max_pool", y, window=(2, 1), stride=(2, 1))
    y = graph.node("mean", graph.node("multiply", y, 0.5), [-1])
    expected = (
        client.conv(X, w, bias, padding=1).clip(0, 2).reshape(2, 90, 3, 2, 7).max(3).mean(-1) / 2
    )
    assert_close(client.load_graph(graph, y)(X), expected)

    with pytest.raises(convd.Error, match="'lstm', which is none of"):
        graph.node("lstm", y)
    with pytest.raises(convd.Error, match="another graph"):
        convd.Graph().node("tanh", y)
    with pytest.raises(TypeError, match="colour"):
        client.load_graph(graph, graph.node("tanh", y, colour=1))


def test_explain_reports_fused_timed_layers(local_client, model_path):
    layers = local_client.load_onnx(model_path).explain(X)
    (stem,) = (layer for layer in layers if layer["name"] == "stem" and layer["multiply_adds"])
    assert "relu" in stem["operation"] and stem["measured_ns"] > 0


def test_named_model_outlives_client_and_is_freed_after_delete(start_daemon, model_path):
    daemon = start_daemon()
    with daemon.connect() as loader:
        y = loader.load_onnx(model_path, "net")(X)
        loader.upload(X, "image")
    with daemon.connect() as worker:
        model = worker.open_model("net")
        with pytest.raises(convd.Error, match="names a model"):
            worker.open("net")
        with pytest.raises(convd.Error, match="names a tensor"):
            worker.open_model("image")
        worker.delete("net")
        worker.delete("image")
        np.testing.assert_array_equal(model(X), y)
    with daemon.connect() as observer:
        wait_until(lambda: observer.status()["client_bytes"] < 2048, "the model to be freed")


def test_named_model_is_reopened_after_restart(start_daemon, model_path, transport):
    daemon = start_daemon(tcp=True)
    worker = daemon.connect(transport, reconnect_timeout=60)
    named, unnamed = worker.load_onnx(model_path, "net"), worker.load_onnx(model_path)
    y = named(X)
    daemon.stop()
    daemon.start()

    # The worker's request arrives before the name is loaded again.
    loader = threading.Timer(0.2, lambda: daemon.connect(transport).load_onnx(model_path, "net"))
    loader.start()
    np.testing.assert_array_equal(named(X), y)
    loader.join()
    with pytest.raises(convd.Error, match="load it again") as caught:
        unnamed(X)
    assert caught.value.code == "client_lost"


def test_model_not_reloaded_after_restart_is_not_found(start_daemon, model_path):
    daemon = start_daemon()
    model = daemon.connect(reconnect_timeout=0.1).load_onnx(model_path, "net")
    daemon.stop()
    daemon.start()
    with pytest.raises(convd.Error) as caught:
        model(X)
    assert caught.value.code == "not_found"
