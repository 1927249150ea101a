"""Programs from the manual, for every form of installation to run."""

import shutil

from daemon_process import ROOT
from doc_examples import get_command_output, read_code_blocks
from onnx_builder import make_classifier, save_model

SPAWNING_PROGRAM = next(
    code for code in read_code_blocks("python.md", "python") if "spawn(" in code
)
# Starts the installed daemon on demand. It expects net.onnx in the working directory.
SESSION_PROGRAM = read_code_blocks("sessions.md", "python")[0]
# Runs the installed `convd` with net.onnx as a configured model, and prints its shape over HTTP.
HTTP_PROGRAM = """
import json, os, socket, subprocess, time, urllib.request

with open("serving.ini", "w") as file:
    file.write(f"[daemon]\\nhttp_tenant = uid:{os.getuid()}\\n[model net]\\nfile = net.onnx\\n")
with socket.create_server(("127.0.0.1", 0)) as probe:
    url = f"http://127.0.0.1:{probe.getsockname()[1]}"
daemon = subprocess.Popen(["convd", "--config", "serving.ini", "--cache-dir", ".", "--listen", url])
body = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 3, 1, 1], "data": [1, 2, 3]}]}
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
for attempt in range(300):
    try:
        reply = opener.open(f"{url}/v2/models/net/infer", json.dumps(body).encode())
        print(json.load(reply)["outputs"][0]["shape"])
        break
    except OSError:
        time.sleep(0.1)
daemon.terminate()
daemon.wait()
"""
HTTP_OUTPUT = "[1, 5]\n"
EXPECTED_OUTPUT = "12 16 24 28\n"
BUILD_WITH_CMAKE = "cmake -B out >/dev/null && cmake --build out >/dev/null && cp out/first ."
BUILD_WITH_PKG_CONFIG = "cc first.c $(pkg-config --cflags --libs convd) -o first"


def write_c_project(directory):
    directory.mkdir(exist_ok=True)
    (directory / "first.c").write_text(read_code_blocks("c.md", "c")[0])
    preamble = "cmake_minimum_required(VERSION 3.22)\nproject(first C)\n"
    (directory / "CMakeLists.txt").write_text(
        preamble + read_code_blocks("deployment.md", "cmake")[0]
    )


def write_model_programs(directory):
    """Writes session.py and serve.py, and the model that both run."""
    save_model(make_classifier(), directory / "net.onnx")
    (directory / "session.py").write_text(SESSION_PROGRAM)
    (directory / "serve.py").write_text(HTTP_PROGRAM)


def copy_checkout(directory):
    """Commits the working tree, without ignored files, to a new repository in `directory`."""
    listed = get_command_output("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(ROOT / name, directory / name)
    commit = "git -c user.name=test -c user.email=test@localhost commit -q --no-gpg-sign -m copy"
    get_command_output("sh", "-c", f"git init -q && git add -A && {commit}", cwd=directory)
    return directory
