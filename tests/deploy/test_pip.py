"""`pip install`, of a git URL and of a directory."""

import os
import sys
import tempfile

import pytest
from daemon_process import ROOT
from doc_examples import get_command_output, read_code_blocks
from sample_projects import HTTP_OUTPUT, SPAWNING_PROGRAM, copy_checkout, write_model_programs


@pytest.mark.full
def test_pip_install(tmp_path):
    url = f"git+file://{copy_checkout(tmp_path / 'repository')}"
    get_command_output(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"CACHE_DIRECTORY": str(tmp_path), "PATH": f"{programs}:{env['PATH']}"}
    get_command_output("pip", "install", url, env=env)

    assert list(tmp_path.glob("venv/lib/*/site-packages/convd/py.typed"))
    get_command_output("python", "-c", SPAWNING_PROGRAM, env=env, cwd=tmp_path)
    status = """if True:
        import convd, subprocess
        subprocess.run(["convctl", "status", "--url", convd.spawn().url], check=True)"""
    get_command_output("python", "-c", status, env=env, cwd=tmp_path)
    assert get_command_output(programs / "convd", "--version").startswith("convd ")

    write_model_programs(tmp_path)
    assert get_command_output("python", "serve.py", env=env, cwd=tmp_path) == HTTP_OUTPUT
    # Not tmp_path, which can be too long for a socket's address.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        env |= {"XDG_RUNTIME_DIR": directory, "CONVD_IDLE_TIMEOUT": "5"}
        assert "tensor" in get_command_output("python", "session.py", env=env, cwd=tmp_path)


@pytest.mark.full
def test_pip_install_client_only(daemon, tmp_path):
    env = {**daemon.make_client_env(), "PYTHONPATH": str(tmp_path)}
    env["CMAKE_ARGS"] = "-DCONVD_CLIENT_ONLY=ON"
    get_command_output(
        sys.executable, "-m", "pip", "install", "--no-deps", "-t", tmp_path, ROOT, env=env
    )
    program = read_code_blocks("python.md", "python")[0] + "print(convd.__file__)"
    assert get_command_output(sys.executable, "-c", program, env=env).startswith(str(tmp_path))
    assert not (tmp_path / "convd/bin").exists()
