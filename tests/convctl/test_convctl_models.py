"""convctl load, run, list, unload, explain, bench and tune, on models."""

import os

import convd
import numpy as np
import pytest
from convctl_runner import Convctl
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

X = make_random_array(2, 3, 6, 7)


@pytest.fixture
def private_daemon(start_daemon):
    return start_daemon(tcp=True)


@pytest.fixture
def convctl(private_daemon, tmp_path):
    save_model(make_classifier(), tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", X)
    return Convctl(tmp_path, private_daemon)


def get_model_owners(convctl):
    return {entry["name"]: entry["tenant"] for entry in convctl.run_json("list")[0]}


def test_model_can_be_loaded_run_listed_and_unloaded(convctl, tmp_path):
    convctl("load net.onnx")
    convctl("load net.onnx --name other")
    convctl("copy x.npy -o @image")
    assert set(get_model_owners(convctl)) == {"net", "other"}
    assert "net" not in convctl("tensors")
    for arguments in ("net x.npy", "@other @image", "net.onnx x.npy"):
        convctl(f"run {arguments} -o y.npy")
        assert_close(np.load(tmp_path / "y.npy"), *evaluate_model(make_classifier(), X))
        (tmp_path / "y.npy").unlink()
    assert "names a tensor" in convctl.expect_failure("unload image")
    convctl("unload net other")
    assert not get_model_owners(convctl)
    assert "net" in convctl.expect_failure("run net x.npy -o y.npy")


def test_run_writes_one_file_per_output(convctl, tmp_path):
    nodes = [make_node("Split", ["x"], ["a", "b"], num_outputs=2)]
    save_model(make_model(nodes, {"x": X.shape}, "ab"), tmp_path / "halves.onnx")
    convctl("run halves.onnx x.npy -o y.npy")
    for index in (0, 1):
        np.testing.assert_array_equal(np.load(tmp_path / f"y.{index}.npy"), X[index : index + 1])


def test_explain_reports_model_layers(convctl):
    convctl("load net.onnx")
    assert "--x" in convctl.expect_failure("explain @net")
    assert "stem: conv" in convctl("explain @net --x 1,3,8,8")
    assert "stem: conv" in convctl("bench net.onnx --x 1,3,8,8")
    assert "stem: conv" in convctl("explain net --x 1,3,8,8")
    assert 'graph named "nett"' in convctl.expect_failure("explain nett")
    assert "with a model" in convctl.expect_failure("bench net --stride 2", status=2)
    (report,) = convctl.run_json("explain net.onnx x.npy")
    times = [layer["measured_ns"] for layer in report["layers"]]
    assert report["measured_ns"] == pytest.approx(sum(times)) and sum(times) > 0


def test_every_command_takes_another_tenants_model(convctl):
    convctl("load net.onnx --tenant test --shared --warm-up 1,3,4,4")
    convctl("run test@net x.npy -o y.npy")
    assert "stem: conv" in convctl("explain test@net x.npy")
    convctl("unload test@net")
    assert not get_model_owners(convctl)


def test_failed_warm_up_keeps_previous_version(convctl, tmp_path):
    convctl("load net.onnx")
    before = convctl.run_json("list")[0]
    save_model(make_classifier(seed=1), tmp_path / "net.onnx")
    assert "warm-up run for 1,4,8,8" in convctl.expect_failure("load net.onnx --warm-up 1,4,8,8")
    assert convctl.run_json("list")[0][0]["version"] == before[0]["version"]


def test_tune_stores_a_plan_for_each_distinct_layer(convctl):
    convctl("load net.onnx")
    stem, classifier = convctl.run_json("tune net --x 1,3,8,8")
    assert stem["label"] == "stem" and classifier["job"].startswith("matmul")
    (tuned,) = (plan for plan in stem["plans"] if plan["tuned"])
    (report,) = convctl.run_json("explain net --x 1,3,8,8")
    assert tuned["plan"] in [layer["plan"] for layer in report["layers"]]
    assert "administrator" in convctl.expect_failure("tune net.onnx --x 1,3,8,8 --tenant test")


def test_tuning_a_file_applies_to_a_private_model(convctl):
    convctl("load net.onnx --precision tf32 --tenant test")
    stem, _ = convctl.run_json("tune net.onnx --x 1,3,8,8 --precision tf32")
    (tuned,) = (plan for plan in stem["plans"] if plan["tuned"])
    (report,) = convctl.run_json("explain net --x 1,3,8,8 --tenant test")
    assert tuned["plan"] in [layer["plan"] for layer in report["layers"]]
    assert "needs FILE.onnx" in convctl.expect_failure("tune net --precision tf32")


@pytest.mark.parametrize("arguments", ["net --x 1,3,8,8", "net.onnx x.npy"])
def test_bench_reports_throughput_latency_and_batches(private_daemon, convctl, arguments):
    convctl("load net.onnx")
    (report,) = convctl.run_json(f"bench {arguments} --clients 3 --duration 0.2")
    assert report["runs_per_second"] == pytest.approx(report["runs"] / report["seconds"])
    latencies = list(report["latency_ns"].values())
    assert latencies == sorted(latencies) and latencies[0] > 0
    assert sum(report["runs_by_batch_size"].values()) > 0
    with private_daemon.connect() as client:
        assert 0 < report["runs"] <= client.status()["jobs_done"]


@pytest.mark.parametrize("dtype", ["uint8", "int64", ">i8", "bool", "float64"])
def test_model_runs_on_files_and_synthetic_inputs_of_any_type(convctl, tmp_path, dtype):
    model = make_model([make_node("Transpose", ["x"], ["y"])], {"x": [2, 3]})
    element_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype).newbyteorder("="))
    for port in (*model.graph.input, *model.graph.output):
        port.type.tensor_type.elem_type = element_type
    save_model(model, tmp_path / "typed.onnx")
    x = (np.arange(6).reshape(2, 3) * 40.1).astype(dtype)
    np.save(tmp_path / "typed.npy", x)
    convctl("load typed.onnx --warm-up 2,3")
    convctl("run typed typed.npy -o y.npy")
    expected = x.T.astype(x.dtype.newbyteorder("="))
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), expected, strict=True)


def test_precision_is_part_of_the_version(convctl, tmp_path):
    (tmp_path / "list").write_text("[model listed]\nfile = net.onnx\nprecision = bf16")
    convctl("load --list list")
    convctl("load net.onnx --name reduced --precision bf16")
    convctl("load net.onnx")
    versions = {entry["name"]: entry["version"] for entry in convctl.run_json("list")[0]}
    assert versions["listed"] == versions["reduced"] != versions["net"]
    assert "tf32, f16 or bf16" in convctl.expect_failure("load net.onnx --precision f8", status=2)


def test_run_writes_output_whose_shape_depends_on_values(convctl, tmp_path):
    nodes = [make_node("Relu", ["x"], ["r"]), make_node("NonZero", ["r"], ["y"])]
    model = make_model(nodes, {"x": X.shape})
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    save_model(model, tmp_path / "positive.onnx")
    convctl("run positive.onnx x.npy -o y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), np.nonzero(X > 0))
    assert "depend on its inputs' values" in convctl.expect_failure("tune positive.onnx")


def test_help_lists_only_accepted_options(tmp_path):
    convctl = Convctl(tmp_path)
    for command, option in [
        ("run", "--report"),
        ("tune", "--solver"),
        ("matmul", "--stride"),
        ("conv", "--x-shape"),
        ("copy", "--bias"),
    ]:
        assert option not in convctl(f"{command} --help").partition("Options")[2]
        assert "has no option" in convctl.expect_failure(f"{command} {option} 1", status=2)


def test_unsupported_model_is_reported_without_daemon(tmp_path):
    save_model(make_model([make_node("LSTM", ["x"], ["y"])], {"x": [1]}), tmp_path / "m.onnx")
    assert "m.onnx: convd does not support: LSTM" in Convctl(tmp_path).expect_failure("load m.onnx")


MODEL_LIST = """\
; paths are relative to this file
[model mine]
file = ../net.onnx

[model broken]
file = absent.onnx

[model theirs] # indented
  file = ../net.onnx # version 2
  tenant = test ; from the configuration
  shared = off

[model public]
file = ../net.onnx
tenant = uid:4242
shared = Yes
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_model_list_loads_each_model_for_its_tenant(
    private_daemon, convctl, tmp_path, encoding, newline
):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/models.conf").write_text(MODEL_LIST, encoding, newline=newline)
    message = convctl.expect_failure("load --list etc/models.conf")
    assert "model broken: etc/absent.onnx" in message and "1 of 4" in message
    assert get_model_owners(convctl) == {
        "mine": f"uid:{os.getuid()}",
        "theirs": "test",
        "public": "uid:4242",
    }
    with private_daemon.connect("tcp") as tenant:
        np.testing.assert_array_equal(
            tenant.open_model("theirs")(X), tenant.open_model("public", "uid:4242")(X)
        )
        with pytest.raises(convd.Error):
            tenant.open_model("mine", f"uid:{os.getuid()}")
    with private_daemon.connect() as other, pytest.raises(convd.Error, match="shares no"):
        other.open_model("theirs", "test")
    convctl("unload theirs --tenant test")
    assert "theirs" not in get_model_owners(convctl)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("file = net.onnx", "list:1: key file must be in a [model NAME] section"),
        ("[model a]\nfile = net.onnx\nowner = test", "list:3: unknown key owner"),
        ("[model a]\nfile = net.onnx\ntenant =", "tenant has no value"),
        ("[model a]\n[model b]\nfile = net.onnx", "model 1 has no file"),
        ("[model a]\nfile = net.onnx\n[model a]\nfile = net.onnx", "model a is defined twice"),
        ("[model a]\nfile = net.onnx\nfile = other.onnx", "list:3: file is set twice"),
        ("[model a]\nfile = net.onnx\nnet.onnx", "list:3: expected [section]"),
        ("[model a]\nfile = net.onnx\nshared = maybe", "list:3: shared must be yes or no"),
        ("[model a]\nfile = " + "a" * 300, "longer than"),
        ("[model a]\rfile = net.onnx\r", "list:1: lines must end in LF or CRLF"),
        (f"[model {'a' * 60}]\nfile = net.onnx", "at most 42 bytes"),
        ("[model a]\nfile = net.onnx\ntenant = nobody", "neither in the daemon's configuration"),
    ],
)
def test_invalid_model_list_loads_nothing(convctl, tmp_path, text, expected_message):
    (tmp_path / "list").write_text(text)
    assert expected_message in convctl.expect_failure("load --list list")
    assert not get_model_owners(convctl)


def test_tenant_option_requires_administrator(private_daemon, tmp_path):
    for transport in ("tcp", "local"):
        convctl = Convctl(tmp_path, private_daemon, transport)
        for token in (private_daemon.token, "") if transport == "tcp" else (private_daemon.token,):
            convctl.env["CONVD_TOKEN"] = token
            assert "only an administrator" in convctl.expect_failure("list --tenant uid:0")
