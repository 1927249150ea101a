"""convctl reads .npy files as NumPy writes them, and never corrupts an output file."""

import io
import os
import resource

import ml_dtypes
import numpy as np
import pytest
from convctl_runner import Convctl

VALUES = np.arange(-30, 30).reshape(1, 3, 4, 5)


@pytest.fixture
def convctl(tmp_path, daemon):
    return Convctl(tmp_path, daemon)


def encode_npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asanyarray(array), version)
    return file.getvalue()


def encode_with_header(text, data=b""):
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode() + data


def copy_through_pipes(convctl, content):
    return convctl("copy - -o -", input=content, text=False)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("code", ["f8", "f4", "f2", "i1", "i2", "i4"])
def test_copy_matches_numpy_bytes_for_each_type_and_order(convctl, code, byte_order, order):
    result = copy_through_pipes(convctl, encode_npy(VALUES.astype(byte_order + code, order)))
    expected = VALUES.astype("f4" if code == "f8" else code)
    assert result == encode_npy(expected)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 0, 3), (1,) * 8])
def test_copy_accepts_each_version_and_shape(convctl, version, shape):
    array = np.full(shape, 1.5, np.float32)
    result = np.load(io.BytesIO(copy_through_pipes(convctl, encode_npy(array, version))))
    np.testing.assert_array_equal(result, array, strict=True)


def test_bfloat16_survives_round_trip(convctl, tmp_path):
    array = (VALUES / 4).astype(ml_dtypes.bfloat16)
    np.save(tmp_path / "x", array)
    convctl("copy x.npy -o wide.npy --out-dtype float32")
    convctl("copy wide.npy -o narrow.npy --out-dtype bf16")
    np.testing.assert_array_equal(np.load(tmp_path / "wide.npy"), VALUES / 4)
    np.testing.assert_array_equal(np.load(tmp_path / "narrow.npy").view(array.dtype), array)


@pytest.mark.parametrize("code", [">f8", ">f2"])
def test_multi_chunk_file_is_converted(tmp_path, daemon, transport, code):
    array = np.random.default_rng(0).normal(size=(701, 1003)).astype(code, "F")
    result = copy_through_pipes(Convctl(tmp_path, daemon, transport), encode_npy(array))
    assert result == encode_npy(array.astype("f4" if code == ">f8" else "f2", "C"))


def test_fortran_input_with_channels_last_strides_yields_c_order(convctl, tmp_path):
    x = np.asfortranarray(np.arange(12.0).reshape(1, 3, 4))
    np.save(tmp_path / "x", x)
    np.save(tmp_path / "w", np.eye(3).reshape(3, 3, 1))
    convctl("conv x.npy w.npy -o y.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), x)


def test_header_syntax_variants_are_accepted(convctl):
    data = np.arange(6, dtype="<f4").tobytes()
    header = '{"shape":(2L,3L),"fortran_order":False,"descr":"<f4"}\n'
    assert copy_through_pipes(convctl, encode_with_header(header, data)) == encode_npy(
        np.frombuffer(data, "f4").reshape(2, 3)
    )


def encode_npz():
    file = io.BytesIO()
    np.savez(file, x=VALUES)
    return file.getvalue()


VALID_FILE = encode_npy(VALUES.astype("f4"))
HEADER = "{'descr': '<f4', 'fortran_order': False, 'shape': %s}"
INVALID_FILES = {
    "is empty": b"",
    "not a .npy file": b"1,2,3\n4,5,6\n",
    ".npz": encode_npz(),
    "ends within its header": VALID_FILE[:50],
    "needs 240 bytes of data, but it has 239": VALID_FILE[:-1],
    "needs 4000000000000 bytes": encode_with_header(HEADER % "(1000000, 1000000)"),
    "version 4.0": VALID_FILE[:6] + b"\4" + VALID_FILE[7:],
    "the limit is 65535": b"\x93NUMPY\2\0\xff\xff\xff\xff",
    "unsigned": encode_npy(VALUES.astype("u2")),
    "complex": encode_npy(VALUES * 1j),
    "objects": encode_npy(np.array([{}])),
    "structured": encode_npy(np.zeros(2, [("a", "f4")])),
    "more than 8 axes": encode_npy(np.zeros((1,) * 9)),
    "malformed": encode_with_header(HEADER % "(-1,)"),
    "2^40": encode_with_header(HEADER % "(4294967296, 4294967296)"),
    "no key 'shape'": encode_with_header("{'descr': '<f4', 'fortran_order': False}"),
}


@pytest.mark.parametrize("cause", INVALID_FILES)
def test_invalid_file_error_names_path_and_cause(tmp_path, cause):
    (tmp_path / "bad.npy").write_bytes(INVALID_FILES[cause])
    message = Convctl(tmp_path).expect_failure("copy bad.npy -o y.npy")
    assert message.startswith("convctl: bad.npy: ")
    assert cause in message


def test_failed_run_preserves_output_file(convctl, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))

    (tmp_path / "x.npy").write_bytes(VALID_FILE)
    (tmp_path / "y.npy").write_bytes(b"earlier")
    assert b"truncated" in convctl.expect_failure(
        "copy - -o y.npy", input=VALID_FILE[:-1], text=False
    )
    assert "absent" in Convctl(tmp_path).expect_failure("copy x.npy -o y.npy")
    assert "nothing" in convctl.expect_failure("copy x.npy -o y.npy --solver nothing")
    convctl.expect_failure("copy x.npy -o y.npy", preexec_fn=limit_file_size)
    assert (tmp_path / "y.npy").read_bytes() == b"earlier"
    assert sorted(os.listdir(tmp_path)) == ["x.npy", "y.npy"]


def test_partial_write_preserves_output_file(tmp_path, daemon):
    """Uses TCP, because RLIMIT_FSIZE would make a local client's shared memory fail first."""
    (tmp_path / "x.npy").write_bytes(VALID_FILE)
    message = Convctl(tmp_path, daemon, "tcp").expect_failure(
        "copy x.npy -o x.npy --out-dtype f16",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200)),
    )
    assert "cannot write x.npy" in message
    assert (tmp_path / "x.npy").read_bytes() == VALID_FILE
    assert os.listdir(tmp_path) == ["x.npy"]


def test_output_preserves_symlink_and_mode(convctl, tmp_path):
    (tmp_path / "x.npy").write_bytes(VALID_FILE)
    (tmp_path / "target").touch(0o600)
    (tmp_path / "y.npy").symlink_to("target")
    convctl("copy x.npy -o y.npy")
    assert (tmp_path / "target").read_bytes() == VALID_FILE
    assert (tmp_path / "target").stat().st_mode & 0o777 == 0o600
    assert convctl("copy x.npy -o /dev/stdout", text=False) == VALID_FILE
