from collections.abc import Sequence
from os import PathLike
from typing import Any

from convd._model import Layer
from convd._types import Array, Operand, Options, Plan, Report, Tensor

VERSION: str
CONV: int
CONV_BACKWARD_DATA: int
CONV_BACKWARD_FILTER: int
DECONV: int
DECONV_BACKWARD_DATA: int
DECONV_BACKWARD_FILTER: int
BIAS_BACKWARD: int
MATMUL: int
COPY: int

class Future:
    def wait(self, timeout: float | None, /) -> tuple[Any, Report]: ...
    def done(self) -> bool: ...
    def cancel(self) -> None: ...
    def fileno(self) -> int: ...
    def watch(self, tag: int, /) -> bool: ...
    @staticmethod
    def get_completion_fd() -> int: ...
    @staticmethod
    def pop_completion() -> int: ...

class Connection:
    def __init__(
        self,
        url: str | None,
        token: str | None,
        timeout: float | None,
        reconnect_timeout: float | None,
        /,
    ) -> None: ...
    def run(
        self,
        op: int,
        a: Operand,
        b: Operand | None,
        bias: Operand | None,
        target: Sequence[int] | None,
        options: Options,
        /,
    ) -> Any: ...
    def submit(self, *job: Any) -> Future: ...
    def explain(self, *job: Any) -> list[Plan]: ...
    def alloc(self, size: int, /) -> Any: ...
    def upload(
        self, array: Operand, name: str | None, exclusive: bool, shared: bool, /
    ) -> Tensor: ...
    def download(self, tensor: Tensor, layout: str | None, /) -> Array: ...
    def release(self, tensor: Tensor, /) -> None: ...
    def open(self, name: str, tenant: str | None, /) -> Tensor: ...
    def delete(self, name: str, /) -> None: ...
    def status(self) -> str: ...
    def close(self) -> None: ...

NODE_KINDS: str
_Ports = list[tuple[str, tuple[int, ...]]]

class Model: ...

def open_model(connection: Connection, name: str, tenant: str | None, /) -> Model: ...
def load_onnx(
    connection: Connection,
    path: str | PathLike[str],
    name: str | None,
    exclusive: bool,
    shared: bool,
    /,
) -> Model: ...
def load_graph(
    connection: Connection,
    nodes: tuple[Any, ...],
    outputs: bytes,
    name: str | None,
    exclusive: bool,
    shared: bool,
    /,
) -> Model: ...
def describe_model(detail: int, job: tuple[Any, ...], /) -> tuple[_Ports, _Ports, list[Layer]]: ...
