"""Benchmark backend for convd's Python client, with the local daemon at CONVD_URL.

The operands are in shared memory.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import convd
import numpy as np
from case import DTYPES, Array, Candidate, Case

client = convd.connect()


def initialize(threads: int) -> str:
    return f"convd {convd.__version__}"


def view_in_layout(array: Array, layout: str) -> Array:
    """Returns a view in `layout` of `array`, whose axes are in PyTorch's order."""
    if layout in ("nhwc", "ohwi"):
        return np.moveaxis(array, 1, -1)
    if layout == "hwio":
        return np.moveaxis(array, (0, 1), (-1, -2))
    if layout == "nchw4":
        return np.moveaxis(array.reshape(len(array), -1, 4, *array.shape[2:]), 2, -1)
    return array


def copy_to_shared_memory(array: Array) -> Array:
    copy = client.empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def build_candidate(case: Case, layout: str, filter_layout: str) -> Candidate:
    filter_gradient = case.direction == "filter"
    out_layout = filter_layout if filter_gradient else layout
    result = np.zeros(case.out_shape, DTYPES[case.out_dtype])
    out = copy_to_shared_memory(view_in_layout(result, out_layout))
    b = view_in_layout(case.b, layout) if filter_gradient else case.b
    operands: list[Any] = [
        copy_to_shared_memory(view_in_layout(case.a, layout)),
        client.upload(b) if case.resident else copy_to_shared_memory(b),
    ]
    options: dict[str, Any] = {"out": out}
    if case.op != "matmul":
        options |= {"layout": layout, "padding": case.padding}
        options |= {"stride": case.stride} if max(case.stride) > 1 else {}
        options |= {"dilation": case.dilation} if max(case.dilation) > 1 else {}
        options |= {"groups": case.groups} if case.groups > 1 else {}
        options |= {"output_padding": case.output_padding} if any(case.output_padding) else {}
        options |= {"filter_layout": filter_layout} if filter_gradient else {}
        operands += [out.shape] if case.direction != "forward" else []
    plan = getattr(client.submit, case.op)(*operands, **options).report()["plan"]
    run = functools.partial(getattr(client, case.op), *operands, **options)

    def compute_result() -> Array:
        view_in_layout(result, out_layout)[...] = run()
        return result

    return Candidate(plan if case.op == "matmul" else f"{plan}, {layout}", run, compute_result)


def list_candidates(case: Case) -> Iterator[Callable[[], Candidate]]:
    """Yields a builder for each layout that the in-process engine backend tries."""
    choices = [(layout, "oihw") for layout in (["nchw"] if case.op == "matmul" else case.layouts)]
    if case.any_layout and case.direction == "filter":
        choices += [("nhwc", "ohwi"), ("nhwc", "hwio")]
    has_full_blocks = case.a.shape[1] % 4 == 0 and case.out_shape[1] % 4 == 0
    if case.any_layout and case.op == "conv" and case.dtype == "i8" and has_full_blocks:
        choices += [("nchw4", "oihw")]
    for layout, filter_layout in choices:
        yield functools.partial(build_candidate, case, layout, filter_layout)
