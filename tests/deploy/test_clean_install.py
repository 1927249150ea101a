"""The README's commands and the packages, in a Debian root that has nothing else."""

import shutil

import pytest
from doc_examples import get_command_output, read_code_blocks
from sample_projects import (
    BUILD_WITH_CMAKE,
    BUILD_WITH_PKG_CONFIG,
    EXPECTED_OUTPUT,
    HTTP_OUTPUT,
    SPAWNING_PROGRAM,
    copy_checkout,
    write_c_project,
    write_model_programs,
)

pytestmark = [pytest.mark.full, pytest.mark.bare_root]
BENCH = "convctl bench conv --x 1,8,16,16 --w 8,8,3,3"


def test_readme_commands_pass(root):
    root.install_toolchain()
    copy_checkout(root / "root/convd")
    commands = read_code_blocks("../README.md", "sh")[0]
    output = root.run(f"cd convd; exec 2>&1\n{commands}")
    print(output)
    assert "100% tests passed" in output
    assert (root / "root/convd/build/lib/libconvd_emulator.so").exists()
    assert not list((root / "root/convd/build/lib").glob("*cuda*"))


def test_debs_install_run_and_purge(root, package):
    root.install(package("convd-client"))
    assert root.run("convctl --version").startswith("convctl ")
    for absent in ("libuv", "nanomsg", "cuda", "amdhip"):
        assert absent not in root.run("dpkg-query -W")
    assert not (root / "usr/bin/convd").exists()

    root.install(package("convd"), "gcc", "libc6-dev", "make", "cmake", "pkg-config", "python3")
    write_c_project(root / "root/first")
    output = root.run(f"""
        cd first
        convd --config /etc/convd/convd.conf &
        for try in $(seq 600); do [ -e /run/convd/convd.sock ] || sleep 0.1; done
        {BENCH} >&2
        {BUILD_WITH_CMAKE}; ./first; rm first
        {BUILD_WITH_PKG_CONFIG}; ./first
    """)
    assert output == 2 * EXPECTED_OUTPUT
    write_model_programs(root / "root/first")
    assert root.run("cd first; python3 serve.py") == HTTP_OUTPUT

    # Unpacking does not fetch AMD's runtime, which is large.
    for family in filter(lambda name: package(f"convd-{name}"), ("cuda", "hip")):
        assert "convd (= " in get_command_output(
            "dpkg-deb", "-f", package(f"convd-{family}"), "Depends"
        )
        get_command_output("dpkg-deb", "-x", package(f"convd-{family}"), root.path)
        assert (root / f"usr/lib/libconvd_{family}.so").exists()

    root.run("apt-get -qq purge -y convd convd-client")
    assert root.run("find /etc /usr/bin /usr/lib/systemd /usr/share -name '*convd*'") == ""


def test_wheel_installs_without_root(root, package):
    root.install("python3-venv")
    root.run("useradd --create-home guest; cp certificates.crt /tmp")
    shutil.copy(package("pyconvd"), root / "tmp")
    (root / "tmp/spawning.py").write_text(SPAWNING_PROGRAM)
    write_model_programs(root / "tmp")
    (root / "tmp/guest.sh").write_text(f"""
        cd; python3 -m venv venv; . venv/bin/activate
        pip install -q --cert /tmp/certificates.crt /tmp/pyconvd-*.whl
        python /tmp/spawning.py
        cp /tmp/net.onnx .; python /tmp/session.py; python /tmp/serve.py
        mkfifo stdin_pipe
        convd --private <stdin_pipe | {{
            exec 3>stdin_pipe
            read -r url
            {BENCH} --url "$url"
        }}
    """)
    output = root.run("unset PIP_CERT; runuser -u guest -- sh -e /tmp/guest.sh")
    assert all(text in output for text in ("conv", "tensor(float)", HTTP_OUTPUT))
