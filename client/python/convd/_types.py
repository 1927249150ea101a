"""The types that the package and its native module share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeAlias, TypedDict

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    from convd._native import Connection

# In the order of `enum convd_dtype`, from 1.
DTYPE_NAMES = (
    "float32",
    "float16",
    "bfloat16",
    "int8",
    "int16",
    "int32",
    "uint8",
    "int64",
    "bool",
    "float64",
)


class Error(Exception):
    """An error from convd. `code` is a string such as "invalid_argument"."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message, code)
        self.code = code

    def __str__(self) -> str:
        return str(self.args[0])


class Tensor:
    """An immutable tensor that the daemon holds, until it is freed or garbage-collected."""

    def __init__(
        self, connection: Connection, description: bytes, code: int, shape: tuple[int, ...]
    ) -> None:
        self._connection = connection
        self._description = description
        self._freed = False
        self.dtype = get_numpy_dtype(code)
        self.shape = shape

    def numpy(self, layout: Layout | None = None) -> Array:
        """Returns a copy in host memory. `layout` is for a tensor made with out_layout="any"."""
        return self._connection.download(self, layout)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a convd.Tensor is stored in the daemon, so copy=False is impossible")
        return np.asarray(self.numpy(), dtype)

    def free(self) -> None:
        """Releases this client's reference. A name, and submitted jobs, keep theirs."""
        if not self._freed:
            self._freed = True
            self._connection.release(self)

    def __del__(self) -> None:
        with contextlib.suppress(Error):
            self.free()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a convd.Tensor belongs to one client; share it by name, with open()")

    def __repr__(self) -> str:
        return f"convd.Tensor(shape={self.shape}, dtype={self.dtype})"


class SupportsDLPack(Protocol):
    def __dlpack__(self) -> Any: ...
    def __dlpack_device__(self) -> Any: ...


Array: TypeAlias = NDArray[Any]
Operand: TypeAlias = Array | Tensor | SupportsDLPack
Layout: TypeAlias = Literal["nchw", "nhwc", "nchw4"]
Precision: TypeAlias = Literal["tf32", "f16", "bf16"]
PerAxis: TypeAlias = int | Sequence[int]


class Options(TypedDict, total=False):
    """A job's keyword options. None selects the default."""

    stride: PerAxis | None
    dilation: PerAxis | None
    output_padding: PerAxis | None
    padding: int | Sequence[PerAxis] | Literal["same", "valid"] | None
    groups: int | None
    layout: Layout | None
    out_layout: Layout | Literal["any"] | None
    filter_layout: Literal["oihw", "ohwi", "hwio", "blocked4"] | None
    out_dtype: DTypeLike | None
    out: Array | SupportsDLPack | None
    resident: bool | None
    activation: str | tuple[str, float] | tuple[str, float, float] | None
    residual: Operand | None
    priority: int | None
    deadline: float | None
    tf32: bool | None
    direct: bool | None
    nondeterministic: bool | None
    max_workspace: int | None
    device: str | None
    solver: str | None


class Report(TypedDict):
    """The plan, device and timings of a completed job."""

    plan: str
    device: str
    queue_ns: int
    copy_ns: int
    kernel_ns: int


class Plan(TypedDict):
    """A plan that applies to a job or, if `plan` is empty, the `reason` why `solver` declined."""

    solver: str
    plan: str
    reason: str
    workspace_bytes: int
    estimated_ns: float
    measured_ns: float
    chosen: bool
    tuned: bool


def as_dtype(dtype_like: DTypeLike) -> np.dtype[Any]:
    """Like np.dtype, but accepts "bfloat16" without the caller importing ml_dtypes."""
    if isinstance(dtype_like, str) and dtype_like == "bfloat16":
        import ml_dtypes

        dtype_like = ml_dtypes.bfloat16
    dtype: np.dtype[Any] = np.dtype(dtype_like)
    return dtype


@functools.cache
def get_numpy_dtype(code: int) -> np.dtype[Any]:
    return as_dtype(DTYPE_NAMES[code - 1])


@functools.lru_cache(maxsize=64)
def get_dtype_code(dtype_like: DTypeLike) -> int:
    """Returns the `enum convd_dtype` value of a type, or 0 if it is unsupported."""
    dtype = as_dtype(dtype_like)
    return DTYPE_NAMES.index(dtype.name) + 1 if dtype.isnative and dtype.name in DTYPE_NAMES else 0


def make_native_copy(name: str, array: Array) -> Array:
    """Copies an array that has non-native byte order, or strides that split elements."""
    if array.dtype.name not in DTYPE_NAMES:
        raise Error(
            f"{name} is {array.dtype}, but convd supports {', '.join(DTYPE_NAMES)}; "
            "convert it, as with .astype(np.float32)",
            "invalid_argument",
        )
    return np.array(array, dtype=as_dtype(array.dtype.name))


__all__ = ["ndarray"]  # for the native module
