"""`cmake --install`, used from outside the checkout."""

import os
import re
import shutil
import subprocess

import pytest
from daemon_process import BUILD_DIR
from doc_examples import get_command_output, read_code_blocks
from sample_projects import (
    BUILD_WITH_CMAKE,
    BUILD_WITH_PKG_CONFIG,
    EXPECTED_OUTPUT,
    write_c_project,
)

needs_systemd = pytest.mark.skipif(
    not shutil.which("systemd-analyze"), reason="systemd is not installed"
)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installs the build and then moves the prefix, so that no file can depend on its path."""
    directory = tmp_path_factory.mktemp("installed")
    get_command_output("cmake", "--install", BUILD_DIR, "--prefix", directory / "first")
    return (directory / "first").rename(directory / "usr")


@pytest.fixture
def env(prefix, daemon):
    library = next(prefix.rglob("libconvd.so")).parent
    return {
        **daemon.make_client_env(),
        "PATH": f"{prefix}/bin:{os.environ['PATH']}",
        "CMAKE_PREFIX_PATH": str(prefix),
        "PKG_CONFIG_PATH": f"{library}/pkgconfig",
        "LD_RUN_PATH": str(library),
    }


@pytest.mark.parametrize("build", [BUILD_WITH_CMAKE, BUILD_WITH_PKG_CONFIG], ids=["cmake", "pc"])
def test_c_program_builds_and_runs(env, tmp_path, build):
    write_c_project(tmp_path)
    assert (
        get_command_output("sh", "-c", f"{build} && ./first", cwd=tmp_path, env=env)
        == EXPECTED_OUTPUT
    )

    (tmp_path / "first.c").write_text(read_code_blocks("models.md", "c")[0])
    project = tmp_path / "CMakeLists.txt"
    project.write_text(project.read_text().replace("convd::convd", "convd::onnx"))
    get_command_output("sh", "-c", build.replace("convd)", "convd_onnx)"), cwd=tmp_path, env=env)


def test_libraries_are_versioned_and_export_declared_symbols(prefix):
    exported = set()
    for name in ("libconvd", "libconvd_onnx"):
        library = next(prefix.rglob(f"{name}.so"))
        assert re.search(rf"SONAME +{name}\.so\.0\n", get_command_output("objdump", "-p", library))
        exported |= set(get_command_output("nm", "-D", "--defined-only", "-j", library).split())
    headers = "".join(path.read_text() for path in (prefix / "include").iterdir())
    assert exported == set(re.findall(r"^CONVD_API [^(]*?(\w+)\(", headers, re.MULTILINE))


def test_programs_find_libraries_and_plugins(prefix, env):
    assert "jobs_done" in get_command_output("convctl", "status", "--json", env=env)
    assert str(BUILD_DIR) not in get_command_output("ldd", prefix / "bin/convctl")
    if (prefix / "lib/libconvd_emulator.so").exists():
        command = ["convd", "--private", "--device", "emulator", "--cache-dir", prefix.parent]
        assert get_command_output(*command, env=env, input="").startswith("ipc://")


@pytest.mark.skipif(not shutil.which("lowdown"), reason="manual pages need lowdown")
def test_manual_pages_list_every_option_and_command(prefix, env):
    def read_page(name):
        text = get_command_output("gzip", "-dc", next(prefix.rglob(f"{name}.gz"))).replace(
            "\\-", "-"
        )
        assert re.search(rf"\.SH\sNAME\n(\.\w+\n)?{name[:-2]} - ", text)
        return text

    for option in re.findall(
        r"^  (--[\w-]+) ", get_command_output("convd", "--help", env=env), re.M
    ):
        assert option in read_page("convd.8")
    for command in get_completions(prefix, env, "convctl", ""):
        assert command in read_page("convctl.1")
    for unit in (prefix / "lib/systemd").rglob("convd*"):
        for name, section in re.findall(r"man:(\S+)\((\d)\)", unit.read_text()):
            read_page(f"{name}.{section}")


def get_completions(prefix, env, *words):
    script = f"""
        . {prefix}/share/bash-completion/completions/$1
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        $(complete -p "$1" | awk '{{ print $(NF - 1) }}') "$1" "${{@: -1}}"
        echo "${{COMPREPLY[@]}}"
    """
    return get_command_output("bash", "-c", script, "bash", *words, env=env).split()


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["convctl", "conv-b"], ["conv-backward-data", "conv-backward-filter"]),
        (["convctl", "conv", "x.npy", "--out-"], ["--out-dtype", "--out-layout"]),
        (["convctl", "conv", "--outp"], ["--output"]),
        (["convctl", "deconv", "--outp"], ["--output", "--output-padding"]),
        (["convctl", "status", "--stri"], []),
        (["convctl", "conv", "x"], []),
        (["convd", "--ca"], ["--cache-dir"]),
    ],
)
def test_completion(prefix, env, words, expected):
    assert sorted(get_completions(prefix, env, *words)) == expected


@pytest.mark.skipif(
    not all(map(shutil.which, ("dpkg-shlibdeps", "file"))), reason="dpkg-dev or file is missing"
)
def test_cpack_separates_client_and_daemon(tmp_path):
    get_command_output(
        "cpack", "--config", BUILD_DIR / "CPackConfig.cmake", "-B", tmp_path, cwd=tmp_path
    )
    client, daemon = (next(tmp_path.glob(f"{name}_*.deb")) for name in ("convd-client", "convd"))
    dependencies = get_command_output("dpkg-deb", "--field", client, "Depends")
    assert "libprotobuf-c" in dependencies and "libssl" in dependencies
    assert not re.search("convd|libuv|nanomsg|systemd|cuda|hip", dependencies)
    assert "convd-client (= " in get_command_output("dpkg-deb", "--field", daemon, "Depends")
    assert "./usr/bin/convctl\n" in get_command_output("dpkg-deb", "--contents", client)
    assert "./usr/bin/convd\n" in get_command_output("dpkg-deb", "--contents", daemon)


def run_systemd_analyze(*arguments, **options):
    command = ["systemd-analyze", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


@needs_systemd
@pytest.mark.parametrize("scope", ["system", "user"])
def test_units_pass_systemd_verify(prefix, tmp_path, scope):
    # systemd would look for the programs on this machine.
    for unit in (prefix / "lib/systemd" / scope).iterdir():
        text = re.sub(r"(?m)^(Exec\w+=-?)conv", rf"\1{prefix}/bin/conv", unit.read_text())
        (tmp_path / unit.name).write_text(text)
    units = [unit.name.replace("@.", "@cpu.") for unit in tmp_path.iterdir()]
    env = {
        **os.environ,
        "XDG_RUNTIME_DIR": str(tmp_path.parent),
        "SYSTEMD_UNIT_PATH": f"{tmp_path}:",
    }
    result = run_systemd_analyze(f"--{scope}", "verify", "--man=no", *units, env=env)
    assert result.returncode == 0, result.stderr
    assert "convd" not in result.stdout + result.stderr


@pytest.mark.parametrize("unit", ["system/convd", "system/convd@", "user/convd"])
def test_cuda_cache_is_in_cache_directory(prefix, unit):
    lines = (prefix / f"lib/systemd/{unit}.service").read_text().splitlines()
    assert {"CacheDirectory=convd", "Environment=CUDA_CACHE_PATH=%C/convd/cuda"} <= set(lines)


@pytest.mark.parametrize("unit", ["convd.service", "convd@.service"])
def test_daemon_starts_after_both_gpu_drivers(prefix, unit):
    directory = prefix / "lib/systemd/system"
    for driver in ("convd-amdgpu.service", "convd-nvidia.service"):
        assert (directory / driver).exists()
        for key in ("Wants", "After"):
            assert re.search(rf"(?m)^{key}=.*{driver}", (directory / unit).read_text())


@needs_systemd
@pytest.mark.parametrize("unit", ["convd.service", "convd@.service"])
def test_sandbox_exposure_level_is_low(prefix, unit):
    result = run_systemd_analyze("security", "--offline=yes", prefix / "lib/systemd/system" / unit)
    assert float(re.search(r"exposure level for \S+: ([\d.]+)", result.stdout)[1]) <= 2.5
