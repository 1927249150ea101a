"""Fixtures for the tests that need a bare Debian root, or the packages."""

import os
import shutil
import subprocess

import pytest
from daemon_process import ROOT
from doc_examples import get_command_output
from rootfs import RootFilesystem


@pytest.fixture(scope="session")
def bare_root(tmp_path_factory):
    if os.geteuid() != 0 or subprocess.run(["unshare", "--mount", "--pid", "true"]).returncode:
        pytest.skip("a bare root file system requires root privileges and namespaces")
    get_command_output(ROOT / "deploy/install-packages.sh", "root")
    root = RootFilesystem(tmp_path_factory.mktemp("bare") / "root")
    yield root.bootstrap()
    shutil.rmtree(root.path)


@pytest.fixture
def root(bare_root, tmp_path):
    copy = bare_root.copy(tmp_path / "root")
    yield copy
    shutil.rmtree(copy.path)


@pytest.fixture(scope="session")
def package():
    """Returns a function that builds the package `name`, such as pyconvd, and returns its path."""
    files = {}

    def build_package(name):
        kind = "wheel" if name == "pyconvd" else "deb"
        if kind not in files:
            files[kind] = get_command_output(ROOT / "deploy/build-packages.sh", kind).splitlines()
        stem = f"/{name}-" if kind == "wheel" else f"/{name}_"
        return next((ROOT / line for line in files[kind] if stem in line and " " not in line), None)

    return build_package
