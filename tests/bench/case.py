"""Loads one line of a shapes file, with operands and a result check from the C test support."""

import ctypes
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = ROOT / os.environ.get("CONVD_BUILD_DIR", "build")
MAX_RANK = 8
DTYPES: dict[str, Any] = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
}

library = ctypes.CDLL(str(BUILD_DIR / "lib/libpython_case.so"))
library.case_is_resident.restype = ctypes.c_bool
library.case_get_array.restype = ctypes.c_void_p
library.case_find_mismatch.restype = ctypes.c_char_p
library.count_multiply_adds.restype = ctypes.c_double
library.measure_machine_peak.restype = ctypes.c_double


@dataclass
class Candidate:
    """One implementation of a case. `compute_result` returns its output in PyTorch's axis order."""

    description: str
    run: Callable[[], object]
    compute_result: Callable[[], Array]


class Case:
    """The operands `a` and `b` of a job, in PyTorch's axis order.

    The C library holds one case, so `find_mismatch` works only on the newest instance.
    """

    def __init__(self, job: dict[str, Any], peer: bool) -> None:
        self.dtype: str = job.get("dtype", "f32")
        self.out_dtype: str = job.get("out_dtype", "i32" if self.dtype == "i8" else self.dtype)
        if peer and self.out_dtype == "i16":
            # No peer has int16, so peers produce int32, and the narrowing is not timed.
            self.out_dtype = "i32"
        library.case_open(json.dumps({**job, "out_dtype": self.out_dtype}).encode())
        self._peer = peer
        self.a = self._get_array(0, self.dtype).copy()
        self.b = self._get_array(1, self.dtype).copy()
        self._out = self._get_array(2, self.out_dtype)
        self.out_shape = self._out.shape
        self.resident: bool = library.case_is_resident()
        self.cold = bool(job.get("cold_mib"))
        self.copy_count: int = library.case_get_copy_count(job.get("cold_mib", 0))

        self.op: str = job.get("op", "conv")
        self.transposed = self.op.startswith("deconv")
        self.direction = self.op.partition("_backward_")[2] or "forward"
        self.axis_count = len(job["x"]) - 2
        self.stride: list[int] = job.get("stride", [1] * self.axis_count)
        self.dilation: list[int] = job.get("dilation", [1] * self.axis_count)
        self.padding: list[list[int]] = job.get("padding", [[0, 0]] * self.axis_count)
        self.output_padding: list[int] = job.get("output_padding", [0] * self.axis_count)
        self.groups: int = job.get("groups", 1)
        self.any_layout = job["layout"] == "best"
        self.layouts: list[str] = ["nchw", "nhwc"] if self.any_layout else [job["layout"]]

    @staticmethod
    def _get_array(index: int, dtype: str) -> Array:
        rank, sizes = ctypes.c_int(), (ctypes.c_int64 * MAX_RANK)()
        address = library.case_get_array(index, ctypes.byref(rank), sizes)
        shape = sizes[: rank.value]
        length = math.prod(shape) * np.dtype(DTYPES[dtype]).itemsize
        return np.ndarray(shape, DTYPES[dtype], (ctypes.c_char * length).from_address(address))

    def find_mismatch(self, result: Array) -> str:
        """Returns a message if `result` is outside the error bounds, else an empty string."""
        if result.shape != self.out_shape or result.dtype != self._out.dtype:
            return f"the result is {result.dtype} of shape {result.shape}"
        self._out[...] = result
        return (library.case_find_mismatch(self._peer) or b"").decode()
