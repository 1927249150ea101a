"""Benchmark backend for PyTorch: eager operators, and the prepacked ones of torch.compile."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from case import DTYPES, Array, Candidate, Case
from torch import Tensor

Run = Callable[[], Any]
Method = Callable[[Case, Tensor, Tensor], Callable[[Tensor, Tensor], Any]]


def initialize(threads: int) -> str:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return f"PyTorch {torch.__version__}"


def to_tensor(array: Array) -> Tensor:
    """Returns a copy of `array`, so that it has PyTorch's alignment."""
    if array.dtype == DTYPES["bf16"]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).clone()
    return torch.from_numpy(array).clone()


def to_array(tensor: Tensor) -> Array:
    if tensor.dtype == torch.bfloat16:
        return tensor.contiguous().view(torch.int16).numpy().view(DTYPES["bf16"])
    return tensor.numpy()


def get_geometry(case: Case, rank: int) -> tuple[list[int], list[int], list[int], list[int]]:
    """Returns stride, padding, dilation and output padding, extended to operands of `rank`."""
    added = rank - 2 - case.axis_count
    return (
        [1] * added + case.stride,
        [0] * added + [min(pair) for pair in case.padding],
        [1] * added + case.dilation,
        [0] * added + case.output_padding,
    )


def add_asymmetric_padding(case: Case, run: Callable[[Tensor, Tensor], Any]) -> Any:
    """Wraps `run` with an explicit pad, because PyTorch supports only symmetric padding."""
    extra_padding = [side - min(pair) for pair in reversed(case.padding) for side in pair]
    if not any(extra_padding):
        return run
    if case.op != "conv":
        raise NotImplementedError("asymmetric padding")
    return lambda x, w: run(torch.nn.functional.pad(x, extra_padding), w)


def make_convolution(case: Case, a: Tensor, b: Tensor) -> Any:
    stride, padding, dilation, output_padding = get_geometry(case, a.dim())
    parameters = (stride, padding, dilation, case.transposed, output_padding, case.groups)
    if case.direction == "forward":
        return add_asymmetric_padding(case, lambda x, w: torch.convolution(x, w, None, *parameters))
    placeholder = match_layout(torch.zeros(case.out_shape, dtype=a.dtype), a)
    backward = torch.ops.aten.convolution_backward.default
    if case.direction == "data":
        mask = [True, False, False]
        return add_asymmetric_padding(
            case, lambda dy, w: backward(dy, placeholder, w, None, *parameters, mask)[0]
        )
    mask = [False, True, False]
    return add_asymmetric_padding(
        case, lambda x, dy: backward(dy, x, placeholder, None, *parameters, mask)[1]
    )


def make_packed_convolution(case: Case, a: Tensor, b: Tensor) -> Any:
    stride, padding, dilation, output_padding = get_geometry(case, a.dim())
    ops = torch.ops.mkldnn
    if case.transposed:
        parameters = [padding, output_padding, stride, dilation, case.groups]
        pack, run = ops._reorder_convolution_transpose_weight, ops._convolution_transpose_pointwise
    else:
        parameters = [padding, stride, dilation, case.groups]
        pack, run = ops._reorder_convolution_weight, ops._convolution_pointwise
    packed, run = pack(b, *parameters, list(a.shape)), run.default
    return add_asymmetric_padding(
        case, lambda x, _: run(x, packed, None, *parameters, "none", [], "")
    )


def make_matmul(case: Case, a: Tensor, b: Tensor) -> Any:
    multiply = torch._int_mm if a.dtype == torch.int8 else torch.matmul
    out = multiply(a, b)
    return lambda x, w: multiply(x, w, out=out)


def make_linear(case: Case, a: Tensor, b: Tensor) -> Any:
    transposed = b.t().contiguous().t()
    run = make_matmul(case, a, transposed)
    return lambda x, _: run(x, transposed)


def make_mkl_linear(case: Case, a: Tensor, b: Tensor) -> Any:
    weight, rows = b.t().contiguous(), a.numel() // len(b)
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
    return lambda x, _: torch.ops.mkl._mkl_linear.default(x, packed, weight, None, rows)


def make_onednn_linear(case: Case, a: Tensor, b: Tensor) -> Any:
    packed = torch.ops.mkldnn._reorder_linear_weight(b.t().contiguous(), a.numel() // len(b))
    return lambda x, _: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


def to_channels_last(tensor: Tensor) -> Tensor:
    """Returns `tensor` in channels-last layout, adding a unit axis if it has one spatial axis."""
    tensor = tensor.unsqueeze(2) if tensor.dim() == 3 else tensor
    order = torch.channels_last if tensor.dim() == 4 else torch.channels_last_3d
    return tensor.contiguous(memory_format=order)


def match_layout(tensor: Tensor, template: Tensor) -> Tensor:
    plain = template.dim() == tensor.dim() and template.is_contiguous()
    return tensor if plain else to_channels_last(tensor)


def build_candidate(case: Case, method: Method, layout: str, widened: bool) -> Candidate:
    a, b = to_tensor(case.a), to_tensor(case.b)
    if layout == "nhwc":
        a = to_channels_last(a)
        if case.resident or case.direction == "filter":
            b = to_channels_last(b)
        elif b.dim() == 3:
            b = b.unsqueeze(2)
    run: Run
    if widened:
        b = b.float() if case.resident else b
        compute = method(case, a.float(), b.float())
        dtype = to_tensor(np.zeros(1, DTYPES[case.out_dtype])).dtype
        run = lambda: compute(a.float(), b.float()).to(dtype)  # noqa: E731
    else:
        run = functools.partial(method(case, a, b), a, b)
    description = method.__name__.removeprefix("make_") + " in f32" * widened
    if case.op != "matmul":
        description += f", {layout}"
    return Candidate(description, run, lambda: to_array(run()).reshape(case.out_shape))


def list_candidates(case: Case) -> Iterator[Callable[[], Candidate]]:
    variants: list[tuple[Method, str]]
    if case.op == "matmul":
        weight_methods = [make_linear, make_mkl_linear, make_onednn_linear] if case.resident else []
        variants = [(method, "nchw") for method in [make_matmul, *weight_methods]]
    else:
        variants = [(make_convolution, layout) for layout in case.layouts]
        if case.resident and case.direction == "forward" and "nhwc" in case.layouts:
            variants += [(make_packed_convolution, "nhwc")]
    # Without hardware support, half types and int8 convolutions are faster converted to f32.
    for widened in [False, True] if case.dtype != "f32" else [False]:
        for method, layout in variants:
            if widened or case.dtype != "i8" or method in (make_matmul, make_linear):
                yield functools.partial(build_candidate, case, method, layout, widened)
