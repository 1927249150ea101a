"""The calls of <convd_onnx.h> that read a model from memory and return its metadata."""

import ctypes

import pytest
from daemon_process import BUILD_DIR
from onnx_builder import make_classifier, onnx

TEXT_FIELDS = [
    "producer_name",
    "producer_version",
    "domain",
    "description",
    "graph_name",
    "graph_description",
]


class Metadata(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in TEXT_FIELDS),
        ("version", ctypes.c_int64),
        ("property_count", ctypes.c_size_t),
        ("properties", ctypes.POINTER(ctypes.c_char_p * 2)),
    )


@pytest.fixture
def read_model():
    """Returns a function that returns the error code, and a pointer to the metadata."""
    library = ctypes.CDLL(BUILD_DIR / "lib/libconvd_onnx.so")
    library.convd_onnx_get_metadata.restype = ctypes.POINTER(Metadata)
    file = (ctypes.c_int64 * 1024)()  # larger than struct convd_onnx

    def read(model, directory=None):
        library.convd_onnx_free(file)
        data = model.SerializeToString()
        code = library.convd_onnx_read_memory(data, ctypes.c_size_t(len(data)), directory, file)
        return code, library.convd_onnx_get_metadata(file)

    yield read
    library.convd_onnx_free(file)


def test_metadata_is_that_of_the_file(read_model):
    model = make_classifier()
    model.MergeFrom(
        onnx.ModelProto(
            producer_name="p", producer_version="1.2", domain="d", doc_string="m", model_version=7
        )
    )
    model.graph.doc_string = "g"
    onnx.helper.set_model_props(model, {"labels": "cat,dog", "empty": ""})
    code, pointer = read_model(model)
    assert code == 0
    metadata = pointer.contents
    assert [getattr(metadata, name) for name in TEXT_FIELDS] == [
        b"p",
        b"1.2",
        b"d",
        b"m",
        b"test",
        b"g",
    ]
    assert metadata.version == 7
    properties = dict(map(tuple, metadata.properties[: metadata.property_count]))
    assert properties == {b"labels": b"cat,dog", b"empty": b""}


def test_external_data_needs_a_directory(read_model, tmp_path, monkeypatch):
    model = make_classifier()
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    model = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    monkeypatch.chdir(tmp_path)
    code, metadata = read_model(model)
    assert code != 0 and not metadata
    assert read_model(model, bytes(tmp_path))[0] == 0
