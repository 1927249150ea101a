"""ONNX Runtime's OrtValue and IOBinding, for arrays in host memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from convd._session_options import raise_unsupported
from convd._types import Array, Error

ONNX_TYPE_NAMES = {"float32": "float", "float64": "double"}


def format_tensor_type(dtype: np.dtype[Any] | None) -> str:
    name = "undefined" if dtype is None else dtype.name
    return f"tensor({ONNX_TYPE_NAMES.get(name, name)})"


def _reject_pointer() -> NoReturn:
    raise_unsupported("binding a buffer_ptr", "bind a NumPy array or an OrtValue")


class OrtValue:
    """A tensor in host memory, whichever device its creator names. Only the daemon uses a GPU."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        """Wraps `numpy_obj` for the CPU, and a copy of it for another device."""
        return cls(np.asarray(numpy_obj) if device_type == "cpu" else np.array(numpy_obj))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: DTypeLike,
        device_type: str = "cpu",
        device_id: int = 0,
    ) -> OrtValue:
        return cls(np.zeros(shape, element_type))

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return format_tensor_type(self._array.dtype)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return True

    def update_inplace(self, data: Array | OrtValue) -> None:
        array = np.asarray(data)
        if (array.dtype, array.shape) != (self._array.dtype, self._array.shape):
            raise Error(
                f"cannot write {array.dtype} {list(array.shape)} into an OrtValue of "
                f"{self._array.dtype} {self.shape()}",
                "invalid_argument",
            )
        self._array[...] = array


class IOBinding:
    """The inputs and outputs of InferenceSession.run_with_iobinding."""

    def __init__(self, session: object) -> None:
        self._inputs: dict[str, Array | OrtValue] = {}
        self._outputs: dict[str, OrtValue | None] = {}  # None: each run allocates it
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(self, *arguments: Any, **options: Any) -> NoReturn:
        _reject_pointer()

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is not None:
            _reject_pointer()
        self._outputs[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._outputs[name] = ortvalue

    def _store_results(self, arrays: list[Array]) -> None:
        self._results = []
        for destination, array in zip(self._outputs.values(), arrays, strict=True):
            if destination:
                destination.update_inplace(array)
            self._results.append(destination or OrtValue(array))

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results)

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.numpy().copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results = []

    def synchronize_inputs(self) -> None:
        """Has no effect: runs are synchronous."""

    synchronize_outputs = synchronize_inputs
