"""InferenceSession: ONNX Runtime's interface, sharing, fork, pickling and restarts."""

import os
import pickle
import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import convd
import numpy as np
import pytest
from daemon_process import TIMEOUT_SECONDS, wait_until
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
from workloads import expect_error, run_in_child

X = make_random_array(2, 3, 8, 8)


@pytest.fixture
def use_daemon(monkeypatch, tmp_path):
    """Returns a function that directs new sessions to a daemon."""

    def set_environment(daemon, transport="local"):
        monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
        monkeypatch.setenv("CONVD_URL", daemon.get_url(transport))
        monkeypatch.setenv("CONVD_TOKEN", "" if transport == "local" else daemon.token)
        return daemon

    return set_environment


@pytest.fixture(autouse=True)
def use_shared_daemon(use_daemon, daemon):
    use_daemon(daemon)


def make_two_output_model():
    nodes = [make_node("Add", ["a", "b"], ["sum"]), make_node("Mul", ["a", "b"], ["product"])]
    return make_model(nodes, {"a": ["N", 2], "b": [None, 2]}, ["sum", "product"])


def check_session(session, seed=0):
    (actual,) = session.run(None, {"x": X})
    assert_close(actual, evaluate_model(make_classifier(seed), X)[0])


def list_session_names(client):
    return [entry["name"] for entry in client.list_names() if entry["name"].startswith("session-")]


def save_with_external_data(model, directory):
    directory.mkdir(exist_ok=True)
    (directory / "weights").unlink(missing_ok=True)
    onnx.save(model, directory / "net.onnx", save_as_external_data=True, location="weights")
    return directory / "net.onnx"


def test_run_selects_and_orders_outputs(use_daemon, daemon, transport):
    use_daemon(daemon, transport)
    session = convd.InferenceSession(make_two_output_model().SerializeToString())
    feed = {"b": np.float32([[3, 4]]), "a": [[1, 2]]}
    for names in (None, []):
        np.testing.assert_array_equal(session.run(names, feed), [[[4, 6]], [[3, 8]]])
    outputs = session.run(["product", "sum", "product"], feed)
    np.testing.assert_array_equal(outputs, [[[3, 8]], [[4, 6]], [[3, 8]]])
    assert type(outputs) is list and outputs[0] is not outputs[2]
    assert all(y.flags.owndata and y.flags.writeable and y.flags.c_contiguous for y in outputs)


def test_invalid_runs_are_rejected():
    session, a = convd.InferenceSession(make_two_output_model()), np.ones((1, 2), np.float32)
    with pytest.raises(ValueError, match=r"lacks \['b'\]"):
        session.run(None, {"a": a})
    with expect_error("invalid_argument", match="no output 'total'"):
        session.run(["total"], {"a": a, "b": a})
    with expect_error("invalid_argument", match=r"no input \['c'\]; it has \['a', 'b'\]"):
        session.run(None, {"a": a, "b": a, "c": a})
    with expect_error("invalid_argument", match="f64|float64"):
        session.run(None, {"a": a, "b": np.ones((1, 2))})
    with expect_error("cancelled"):
        session.run(None, {"a": a, "b": a}, convd.RunOptions(terminate=True))


def test_session_describes_model():
    model = make_two_output_model()
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("sum", onnx.TensorProto.FLOAT, ["N", 2])
    )
    model.producer_name, model.domain, model.model_version = "maker", "org.example", 300
    model.doc_string, model.graph.doc_string = "modèle", "graph text"
    onnx.helper.set_model_props(model, {"names": "{0: 'cat'}", "empty": ""})
    session = convd.InferenceSession(model)
    assert session.get_inputs() == [
        convd.NodeArg("a", "tensor(float)", ["N", 2]),
        convd.NodeArg("b", "tensor(float)", [None, 2]),
    ]
    assert session.get_outputs()[0] == convd.NodeArg("sum", "tensor(float)", ["N", 2])
    assert session.get_modelmeta() == convd.ModelMetadata(
        "maker", "test", "org.example", "modèle", "graph text", 300,
        {"names": "{0: 'cat'}", "empty": ""},
    )  # fmt: skip
    assert session.get_providers() == convd.get_available_providers()
    assert session.get_providers()[-1] == "CPUExecutionProvider"


def test_session_agrees_with_onnx_runtime():
    onnxruntime = pytest.importorskip("onnxruntime")
    text = """<ir_version: 10, opset_import: ["": 20], producer_name: "maker">
        typed (int64[N, 2] ids, bool[N, ?] mask, uint8 step) => (double[N, 2] y, uint8 same) {
            selected = Where(mask, ids, ids)
            y = Cast<to = 11>(selected)
            same = Identity(step)
        }"""
    model = pytest.importorskip("onnx.parser").parse_model(text).SerializeToString()
    feed = {"ids": [[1, -2]], "mask": np.array([[True, False]]), "step": np.array(7, np.uint8)}

    def read_attributes(value, names=None):
        names = names or [name for name in dir(value) if name[0] != "_"]
        return {name: getattr(value, name) for name in names}

    def describe_session(module):
        session = module.InferenceSession(model)
        descriptions = [*session.get_inputs(), *session.get_outputs(), session.get_modelmeta()]
        outputs = [(y.dtype, y.tolist()) for y in session.run(None, feed)]
        return list(map(read_attributes, descriptions)), outputs

    assert describe_session(convd) == describe_session(onnxruntime)
    for name in ("SessionOptions", "RunOptions"):
        expected = read_attributes(getattr(onnxruntime, name)())
        expected = {key: getattr(v, "value", v) for key, v in expected.items() if not callable(v)}
        assert read_attributes(getattr(convd, name)(), expected) == expected


@pytest.mark.parametrize("count", [0, 3, 100_000])
def test_output_shape_depends_on_values(use_daemon, daemon, client, transport, count):
    use_daemon(daemon, transport)
    model = make_model([make_node("NonZero", ["x"], ["y"])], {"x": ["N", 2]})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    x = np.zeros((100_000, 2), np.float32)
    x[:count, 1] = 1
    loaded = client.load_onnx(model)
    outputs = [loaded(x), loaded.submit(x).result(), loaded.run({"x": x})["y"]]
    outputs += [
        loaded(x, resident=True).numpy(),
        *convd.InferenceSession(model).run(None, {"x": x}),
    ]
    for y in outputs:
        np.testing.assert_array_equal(y, np.array(x.nonzero()), strict=True)


def test_options_are_accepted_or_rejected():
    options = convd.SessionOptions()
    options.graph_optimization_level = convd.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"]
    check_session(convd.InferenceSession(make_classifier(), options, providers))

    with pytest.raises(AttributeError):
        options.intra_op_threads = 1
    with pytest.raises(ValueError, match="providers has 'cuda'"):
        convd.InferenceSession(make_classifier(), providers=["cuda"])
    with expect_error("unsupported"):
        options.add_initializer("w", None)
    for name, value in [("enable_profiling", True), ("optimized_model_filepath", "out.onnx")]:
        with expect_error("unsupported", match=name):
            convd.InferenceSession(make_classifier(), convd.SessionOptions(**{name: value}))


def test_invalid_sources_are_rejected(tmp_path):
    with expect_error("not_found", match="missing.onnx"):
        convd.InferenceSession(tmp_path / "missing.onnx")
    os.mkfifo(tmp_path / "pipe")
    with expect_error("invalid_argument", match="not a regular file"):
        convd.InferenceSession(tmp_path / "pipe")
    for content in (b"", b"<html>", make_classifier().SerializeToString()[:-100]):
        with expect_error("invalid_argument", match="not an ONNX model"):
            convd.InferenceSession(content)
    with pytest.raises(TypeError, match="expected a path"):
        convd.InferenceSession(3)


def test_io_binding_and_run_async():
    session, a = convd.InferenceSession(make_two_output_model()), np.float32([[1, 2]])
    product = convd.OrtValue.ortvalue_from_shape_and_type([1, 2], np.float32, "cuda")
    binding = session.io_binding()
    binding.bind_cpu_input("a", a)
    binding.bind_ortvalue_input("b", convd.OrtValue.ortvalue_from_numpy(a + 2))
    binding.bind_ortvalue_output("product", product)
    binding.bind_output("sum")
    session.run_with_iobinding(binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu(), [[[3, 8]], [[4, 6]]])
    np.testing.assert_array_equal(product.numpy(), [[3, 8]])
    with expect_error("unsupported"):
        binding.bind_output("sum", buffer_ptr=a.ctypes.data)

    calls = queue.Queue()
    session.run_async(["sum"], {"a": a, "b": a}, lambda *call: calls.put(call), "tag")
    outputs, *rest = calls.get(timeout=TIMEOUT_SECONDS)
    assert outputs[0].tolist() == [[2, 4]] and rest == ["tag", ""]
    session.run_async(None, {"a": a}, lambda *call: calls.put(call), None)
    assert "lacks" in calls.get(timeout=TIMEOUT_SECONDS)[2]


def test_sessions_share_model_until_last_is_dropped(
    use_daemon, start_daemon, tmp_path, monkeypatch
):
    client = use_daemon(start_daemon()).connect()
    first = convd.InferenceSession(save_model(make_classifier(), tmp_path / "net.onnx"))
    with monkeypatch.context() as patch:
        patch.delattr(convd._native, "load_onnx")
        second = convd.InferenceSession(make_classifier())
    other = convd.InferenceSession(make_classifier(1))
    assert len(list_session_names(client)) == 2
    del first, other
    assert len(list_session_names(client)) == 1
    check_session(second)
    del second
    assert list_session_names(client) == []
    wait_until(lambda: client.status()["client_bytes"] == 0)


def test_identity_includes_external_data_and_precision(tmp_path, local_client):
    paths = [save_with_external_data(make_classifier(i), tmp_path / str(i)) for i in range(2)]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    sessions = list(map(convd.InferenceSession, paths))
    for seed, session in enumerate(sessions):
        check_session(session, seed)
    initial_names = set(list_session_names(local_client))
    sessions.append(convd.InferenceSession(paths[0], precision="bf16"))
    assert len(set(list_session_names(local_client)) - initial_names) == 1
    with expect_error("invalid_argument", "unsupported", match="external"):
        convd.InferenceSession(paths[0].read_bytes())


def test_other_tenant_can_neither_see_nor_substitute_model(use_daemon, start_daemon):
    daemon = use_daemon(start_daemon(tcp=True))
    session = convd.InferenceSession(make_classifier())
    with daemon.connect() as owner, daemon.connect("tcp") as other:
        (entry,) = owner.list_names()
        assert other.list_names() == []
        with expect_error("not_found"):
            other.open_model(entry["name"], entry["tenant"])
        del session
        other.load_onnx(make_classifier(1), entry["name"], shared=True)
        check_session(convd.InferenceSession(make_classifier()))


def test_file_that_changes_during_import_is_not_published(tmp_path, monkeypatch):
    path, load_onnx = save_model(make_classifier(2), tmp_path / "net.onnx"), convd._native.load_onnx

    def replace_and_load(*arguments):
        save_model(make_classifier(3), path)
        return load_onnx(*arguments)

    with monkeypatch.context() as patch, expect_error("not_found", match="has changed"):
        patch.setattr(convd._native, "load_onnx", replace_and_load)
        convd.InferenceSession(path)
    check_session(convd.InferenceSession(make_classifier(2)), 2)


def test_session_survives_fork_and_pickling(use_daemon, daemon, transport, tmp_path, monkeypatch):
    use_daemon(daemon, transport)
    monkeypatch.chdir(tmp_path)
    save_model(make_classifier(4), tmp_path / "net.onnx")
    sessions = [convd.InferenceSession("net.onnx")]
    pickled = pickle.dumps(sessions[0])
    assert daemon.token.encode() not in pickled
    monkeypatch.chdir("/")
    with run_in_child(lambda: check_session(sessions[0], 4)):
        sessions.clear()
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).get_inputs()[0].name)"
    env = daemon.make_client_env(transport)
    assert (
        subprocess.check_output([sys.executable, "-c", program], input=pickled, env=env) == b"x\n"
    )
    check_session(pickle.loads(pickled), 4)


def test_forked_child_keeps_model_shared(use_daemon, start_daemon):
    client = use_daemon(start_daemon()).connect()
    sessions = [convd.InferenceSession(make_classifier(5))]
    with run_in_child(lambda: check_session(sessions[0], 5)):
        sessions.clear()
        assert len(list_session_names(client)) == 1
    wait_until(lambda: list_session_names(client) == [])


def test_session_survives_restart(use_daemon, start_daemon, transport, tmp_path):
    daemon = use_daemon(start_daemon(tcp=transport == "tcp"), transport)
    session = convd.InferenceSession(make_classifier())
    outdated = convd.InferenceSession(save_model(make_classifier(1), tmp_path / "net.onnx"))
    save_model(make_classifier(2), tmp_path / "net.onnx")
    daemon.stop()
    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(check_session, session) for _ in range(4)]
        daemon.start()
    assert [run.exception() for run in runs] == [None] * 4
    with expect_error("not_found", match="has changed"):
        outdated.run(None, {"x": X})


def test_configured_daemon_is_not_started(monkeypatch, tmp_path):
    monkeypatch.setenv("CONVD_URL", f"ipc://{tmp_path}"[:90] + "/absent")
    with expect_error("unavailable"):
        convd.InferenceSession(make_classifier())
    assert not list(tmp_path.rglob("convd.log"))
