"""The examples in docs/models.md, sessions.md and pytorch.md, and that of sixteen workers."""

import importlib.util
import sys

import numpy as np
import pytest
from daemon_process import ROOT
from doc_examples import get_command_output, read_code_blocks
from onnx_builder import make_classifier, make_random_array, save_model


@pytest.fixture
def run_example(start_daemon, build_dir, tmp_path):
    save_model(make_classifier(), tmp_path / "net.onnx")
    np.save(tmp_path / "x.npy", make_random_array(1, 3, 8, 8))
    env = start_daemon(config=f"[tenant alice]\ntoken = {'a1' * 16}").make_client_env()
    env["PATH"] = f"{build_dir}/bin:{env['PATH']}"
    return lambda *command: get_command_output(*command, env=env, cwd=tmp_path)


def require_modules(*modules):
    missing = [module for module in modules if not importlib.util.find_spec(module)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def test_shell_examples_run(run_example):
    assert "classifier" in run_example("sh", "-ec", *read_code_blocks("models.md", "sh"))


def test_model_list_example_loads(run_example, tmp_path):
    (example,) = read_code_blocks("serving.md", "ini")
    section = example[example.index("[model") :].replace("models/resnet50.onnx", "net.onnx")
    (tmp_path / "list").write_text(section.replace("224", "6"))
    assert "alice" in run_example("sh", "-ec", "convctl load --list list; convctl list")


def test_python_examples_run(run_example):
    run_example(sys.executable, "-c", "\n".join(read_code_blocks("models.md", "python")))


def test_session_example_prints_documented_output(run_example, tmp_path):
    (source,) = read_code_blocks("sessions.md", "python")
    output = run_example("env", f"XDG_RUNTIME_DIR={tmp_path}", sys.executable, "-c", source)
    assert f"# {output}" in source


@require_modules("torch", "onnxscript")
def test_pytorch_examples_run(run_example):
    run_example(sys.executable, "-c", "\n".join(read_code_blocks("pytorch.md", "python")))


def test_c_example_prints_expected_output(run_example, build_dir, tmp_path):
    (tmp_path / "model.c").write_text(*read_code_blocks("models.md", "c"))
    paths = [f"-I{build_dir}/include", f"-L{build_dir}/lib", f"-Wl,-rpath,{build_dir}/lib"]
    run_example("cc", "-Wall", "-Werror", "model.c", *paths, "-lconvd_onnx", "-lconvd")
    assert run_example("./a.out") == "5 scores\n"


@pytest.mark.full
@require_modules("timm", "onnxruntime")
def test_sixteen_workers_example_reports_throughput(run_example, tmp_path):
    example = ROOT / "client/examples/sixteen_workers.py"
    output = run_example(
        sys.executable, example, "--workers", "2", "--seconds", "1", "--folder", tmp_path
    )
    assert output.count("times the throughput") == 2
