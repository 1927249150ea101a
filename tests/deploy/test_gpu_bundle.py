"""The bundle that tests/gpu/pack.sh makes for a GPU host."""

import re
import shutil

import pytest
from daemon_process import ROOT
from doc_examples import get_command_output

pytestmark = pytest.mark.full
MAX_BYTES = 64 << 20
HOST_LIBRARIES = {"libc", "libm"}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bundle") / "convd-gpu"
    get_command_output(ROOT / "tests/gpu/pack.sh", directory)
    yield directory
    shutil.rmtree(directory)


def test_bundle_is_small_and_self_contained(bundle, tmp_path):
    assert int(get_command_output("du", "-sb", bundle / "build").split()[0]) < MAX_BYTES
    moved = shutil.copytree(bundle, tmp_path / "moved", symlinks=True)
    programs = [*moved.glob("build/bin/*"), *moved.glob("build/python/convd/*.so")]
    libraries = re.findall(
        r"^\t(lib\S+)\.so\S* => (\S+)", get_command_output("ldd", *programs), re.M
    )
    assert {name for name, path in libraries if not path.startswith(str(moved))} == HOST_LIBRARIES


@pytest.mark.bare_root
def test_bundle_passes_on_emulator_with_only_python(root, bundle):
    root.install("python3")
    shutil.copytree(bundle, root / "root/convd-gpu", symlinks=True)
    root.run("convd-gpu/run.sh emulator")
    assert " passed" in (root / "root/convd-gpu/results/conformance.txt").read_text()
