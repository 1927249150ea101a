"""Runs Triton's own clients, unchanged, against the HTTP endpoint."""

import csv
import importlib.util
import json
import os
import shutil
import sys

import numpy as np
import pytest
from daemon_process import find_free_port
from doc_examples import get_command_output, read_code_blocks
from http_client import DTYPES
from onnx_builder import assert_close, evaluate_model, make_classifier, save_model

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("tritonclient"), reason="the tritonclient package is missing"
)


@pytest.fixture
def triton():
    return importlib.import_module("tritonclient.http")


@pytest.fixture
def triton_client(triton, http_daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{http_daemon.http_port}") as client:
        yield client


@pytest.fixture
def headers(http_daemon):
    return {"Authorization": f"Bearer {http_daemon.token}"}


def test_tritonclient_reads_metadata(triton, triton_client, headers):
    assert triton_client.is_server_live() and triton_client.is_server_ready()
    assert triton_client.is_model_ready("affine", headers=headers)
    assert not triton_client.is_model_ready("missing", headers=headers)
    assert triton_client.get_server_metadata(headers)["name"] == "convd"
    assert triton_client.get_model_metadata("affine", "1", headers)["inputs"][0]["name"] == "x"
    assert triton_client.get_model_config("affine", headers=headers)["input"][0]["dims"] == [3]
    assert "affine" in [
        model["name"] for model in triton_client.get_model_repository_index(headers)
    ]
    with pytest.raises(triton.InferenceServerException, match=r"\[401\].*Authorization"):
        triton_client.get_server_metadata()


@pytest.mark.parametrize("binary", [False, True])
def test_tritonclient_sends_every_type(triton, triton_client, headers, binary):
    arrays, inputs, outputs = {}, [], []
    for name, dtype in DTYPES.items():
        is_real = "F" in name
        arrays[name] = np.array([0.1, np.nan, -np.inf] if is_real else [0, 1, 100], dtype)
        tensor = triton.InferInput(f"x_{name}", [3], name)
        inputs.append(tensor.set_data_from_numpy(arrays[name], binary or name == "BF16"))
        outputs.append(triton.InferRequestedOutput(f"y_{name}", binary or name == "BF16"))
    result = triton_client.infer("identity", inputs, outputs=outputs, headers=headers)
    for name, array in arrays.items():
        assert result.as_numpy(f"y_{name}").tobytes() == array.tobytes(), name
    with pytest.raises(triton.InferenceServerException, match='inputs lacks "x_FP32"'):
        triton_client.infer("identity", inputs[1:], headers=headers)


def test_documented_examples_serve_an_onnx_model(start_daemon, build_dir, tmp_path):
    port = str(find_free_port())
    config = read_code_blocks("http.md", "ini")[0]
    daemon = start_daemon("--listen", f"http://127.0.0.1:{port}", config=config)
    model = make_classifier()
    save_model(model, tmp_path / "classifier.onnx")
    env = daemon.make_client_env()
    env["PATH"] = f"{build_dir}/bin:{env['PATH']}"
    env["no_proxy"] = "127.0.0.1"
    script = read_code_blocks("http.md", "sh")[0].replace(":8000", f":{port}")
    output = get_command_output("sh", "-ec", script, env=env, cwd=tmp_path)
    (tensor,) = json.loads(output[output.index('{"model_name"') :])["outputs"]
    (expected,) = evaluate_model(model, np.arange(1, 4, dtype=np.float32).reshape(1, 3, 1, 1))
    assert_close(np.reshape(tensor["data"], tensor["shape"]), expected)

    program = read_code_blocks("http.md", "python")[0].replace(":8000", f":{port}")
    env["CONVD_TOKEN"] = config.split()[-1]
    output = get_command_output(sys.executable, "-c", program + "print(*y.ravel())", env=env)
    (expected,) = evaluate_model(model, np.ones((1, 3, 32, 32), np.float32))
    assert_close(np.array([output.split()], float), expected, 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("tensor_format", ["binary", "json"])
def test_perf_analyzer_measures_a_model(http_daemon, tmp_path, tensor_format):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    if not (program := shutil.which("perf_analyzer", path=path)):
        pytest.skip("needs the perf-analyzer package, which needs glibc 2.38")
    command = [program, "-m", "affine", "-b", "4", "-u", f"127.0.0.1:{http_daemon.http_port}"]
    command += ["-H", f"Authorization:Bearer {http_daemon.token}", "-f", tmp_path / "report.csv"]
    command += ["--input-tensor-format", tensor_format, "--output-tensor-format", tensor_format]
    get_command_output(*command, "--concurrency-range", "1:2", "-p", "300", "-s", "999")
    with (tmp_path / "report.csv").open() as report:
        rates = [float(row["Inferences/Second"]) for row in csv.DictReader(report)]
    assert len(rates) == 2 and min(rates) > 0
