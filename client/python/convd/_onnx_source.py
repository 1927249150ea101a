"""Identifies an ONNX model by its content, and reads its metadata, without importing it."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

from convd import _native
from convd._types import Error

MAX_MODEL_BYTES = 2**31 - 1
CHUNK_BYTES = 1 << 20
VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5

# The fields of onnx.proto through which a message contains tensors, by message and field number.
TENSOR_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor", 15: "sparse_tensor"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {
        5: "tensor",
        6: "graph",
        10: "tensor",
        11: "graph",
        22: "sparse_tensor",
        23: "sparse_tensor",
    },
    "sparse_tensor": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external_data"},
}
MODEL_TEXT_FIELDS = {2: "producer_name", 4: "domain", 6: "description"}
GRAPH_TEXT_FIELDS = {2: "graph_name", 10: "graph_description"}
MODEL_VERSION_FIELD, METADATA_PROPS_FIELD = 5, 14


class ModelProto(Protocol):
    def SerializeToString(self) -> bytes: ...


Source: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto


def normalize_source(source: Source) -> str | bytes:
    """Returns the path of a model's file, or the model's bytes."""
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source)
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if hasattr(source, "SerializeToString"):
        return source.SerializeToString()
    raise TypeError(
        f"the model is a {type(source).__name__}, expected a path, bytes or an onnx.ModelProto"
    )


@dataclasses.dataclass
class ModelMetadata:
    """The descriptive fields of an ONNX model."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 2**63 - 1  # ONNX Runtime's value for a model without one
    custom_metadata_map: dict[str, str] = dataclasses.field(default_factory=dict)


class _Scanner:
    """Reads protobuf's wire format from `file`, and skips the weights."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.metadata = ModelMetadata()
        self.data_locations: set[bytes] = set()

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            (byte,) = self._file.read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a varint exceeds 10 bytes")

    def _iterate_fields(self, extent: range) -> Iterator[tuple[int, int | range]]:
        """Yields each field's number, and its integer value or its range of file offsets."""
        offset = extent.start
        while offset < extent.stop:
            self._file.seek(offset)
            number, wire_type = divmod(self._read_varint(), 8)
            if not number or wire_type not in (VARINT, FIXED64, LENGTH_DELIMITED, FIXED32):
                raise ValueError(f"field {number} has the wire type {wire_type}")
            value = self._read_varint() if wire_type in (VARINT, LENGTH_DELIMITED) else 0
            start = self._file.tell()
            offset = start + {VARINT: 0, FIXED64: 8, FIXED32: 4}.get(wire_type, value)
            if offset > extent.stop:
                raise ValueError(f"field {number} is truncated")
            yield number, range(start, offset) if wire_type == LENGTH_DELIMITED else value

    def _read_bytes(self, extent: range) -> bytes:
        self._file.seek(extent.start)
        return self._file.read(len(extent))

    def _read_entry(self, extent: range) -> tuple[bytes, bytes]:
        """Returns the key and the value of a StringStringEntryProto."""
        fields = {n: field for n, field in self._iterate_fields(extent) if isinstance(field, range)}
        return self._read_bytes(fields.get(1, range(0))), self._read_bytes(fields.get(2, range(0)))

    def scan_message(self, kind: str, extent: range, text_fields: dict[int, str]) -> None:
        if kind == "external_data":
            key, location = self._read_entry(extent)
            # The importer reads C strings.
            if key.partition(b"\0")[0] == b"location":
                self.data_locations.add(location.partition(b"\0")[0])
            return
        for number, value in self._iterate_fields(extent):
            if isinstance(value, int):
                if (kind, number) == ("model", MODEL_VERSION_FIELD):
                    self.metadata.version = (value + 2**63) % 2**64 - 2**63
            elif number in text_fields:
                text = self._read_bytes(value).decode(errors="replace")
                setattr(self.metadata, text_fields[number], text)
            elif (kind, number) == ("model", METADATA_PROPS_FIELD):
                name, text = (part.decode(errors="replace") for part in self._read_entry(value))
                self.metadata.custom_metadata_map[name] = text
            elif child_kind := TENSOR_FIELDS[kind].get(number):
                is_main_graph = (kind, child_kind) == ("model", "graph")
                self.scan_message(child_kind, value, GRAPH_TEXT_FIELDS if is_main_graph else {})


def _open_regular_file(path: str | Path) -> IO[bytes]:
    # Opening a pipe must not wait for a writer.
    file = open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # noqa: SIM115
    if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        file.close()
        raise OSError(f"{path} is not a regular file")
    return file


def _digest_file(file: IO[bytes]) -> bytes:
    digest = hashlib.sha256()
    file.seek(0)
    while chunk := file.read(CHUNK_BYTES):
        digest.update(chunk)
    return digest.digest()


def _digest_external_data(model_path: str, location: bytes) -> bytes:
    """Returns zeros for an unusable file, which the importer rejects if the model needs it."""
    relative_path = Path(os.fsdecode(location))
    if not relative_path.is_absolute() and ".." not in relative_path.parts:
        path = Path(model_path).parent / relative_path
        with contextlib.suppress(OSError), _open_regular_file(path) as file:
            return _digest_file(file)
    return bytes(32)


def scan_model(source: str | bytes, precision: str | None) -> tuple[str, ModelMetadata]:
    """Returns a digest of all that determines the imported model, and the model's metadata."""
    try:
        with (
            io.BytesIO(source) if isinstance(source, bytes) else _open_regular_file(source) as file
        ):
            size = file.seek(0, os.SEEK_END)
            if not 0 < size <= MAX_MODEL_BYTES:
                raise ValueError(f"it has {size} bytes, expected 1 to {MAX_MODEL_BYTES}")
            scanner = _Scanner(file)
            scanner.scan_message("model", range(size), MODEL_TEXT_FIELDS)
            parts: list[Any] = [_native.VERSION, precision, _digest_file(file)]
    except (OSError, ValueError, RecursionError) as error:
        _native.check_onnx(source)  # The importer's message is more specific.
        raise Error(f"cannot read the model: {error}", "invalid_argument") from error
    for location in sorted(scanner.data_locations):
        parts.append(isinstance(source, str) and _digest_external_data(source, location))
    return hashlib.sha256(repr(parts).encode()).hexdigest(), scanner.metadata
