"""PyTorch's convolutions and linear layers, computed by the daemon, with autograd.

model = convd.torch.offload(model)
y = convd.torch.conv2d(x, weight, padding=1)
"""

from __future__ import annotations

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

import convd
from convd._types import Array, PerAxis

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "linear",
    "offload",
    "restore",
    "use",
]

_client: convd.Client | None = None


def use(client: convd.Client | None) -> None:
    """Runs this process's layers on `client`. None selects `convd.connect()`, the default."""
    global _client
    _client = client
    _resident_weights.clear()


def _get_client() -> convd.Client:
    global _client
    if _client is None:
        _client = convd.connect()
    return _client


def _as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class _Layer(NamedTuple):
    """A layer's operator and shapes. Two of x, w and y determine the third, or its gradient."""

    operator: str
    options: dict[str, Any]
    x_shape: torch.Size
    w_shape: torch.Size

    def compute(self, x: Any, w: Any, y: Any, bias: Any) -> Any:
        client = _get_client()
        if self.operator == "linear":
            if y is None:
                return client.matmul(x, w if isinstance(w, convd.Tensor) else w.T, bias)
            return client.matmul(y, w) if x is None else client.matmul(y.T, x)
        if y is None:
            return getattr(client, self.operator)(x, w, bias, **self.options)
        if x is None:
            return getattr(client, f"{self.operator}_backward_data")(
                y, w, self.x_shape, **self.options
            )
        return getattr(client, f"{self.operator}_backward_filter")(
            x, y, self.w_shape, **self.options
        )


def _view_bits(tensor: torch.Tensor) -> Array:
    # Through NumPy, because PyTorch's thread pool can hang in a forked process.
    return np.asarray(tensor.view({2: torch.int16, 4: torch.int32}[tensor.element_size()]).numpy())


class _ResidentWeight:
    """A weight that stays packed in the daemon while its bits are unchanged.

    It compares the bits, because a write through `.data` or NumPy is not otherwise detectable.
    """

    def __init__(self) -> None:
        self._cached: tuple[torch.dtype, Array, convd.Tensor] | None = None

    def forward(self, layer: _Layer, x: torch.Tensor, w: torch.Tensor, bias: Any) -> Any:
        cached = self._cached
        if cached and cached[0] == w.dtype and np.array_equal(cached[1], _view_bits(w)):
            try:
                return layer.compute(x, cached[2], None, bias)
            except convd.Error as error:
                if error.code != "client_lost":
                    raise
        self._cached = cached = None
        bits = _view_bits(w).copy()
        snapshot = torch.from_numpy(bits).view(w.dtype)
        tensor = _get_client().upload(snapshot.T if layer.operator == "linear" else snapshot)
        self._cached = (w.dtype, bits, tensor)
        return layer.compute(x, tensor, None, bias)


# A module and the index of one of its weights, in the order in which its forward uses them.
_WeightKey = tuple[nn.Module, int]
_resident_weights: weakref.WeakKeyDictionary[nn.Module, dict[int, _ResidentWeight]]
_resident_weights = weakref.WeakKeyDictionary()


class _LayerFunction(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Computes whichever of x, w and y is None. Its gradients use it too, to any order."""

    @staticmethod
    def forward(ctx: Any, layer: _Layer, resident: _ResidentWeight | None, *operands: Any) -> Any:
        ctx.layer = layer
        ctx.save_for_backward(*operands[:3])
        x, w, y, bias = (None if tensor is None else tensor.detach() for tensor in operands)
        if resident and x is not None and w is not None:
            return _as_tensor(resident.forward(layer, x, w, bias))
        return _as_tensor(layer.compute(x, w, y, bias))

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gradient,) = gradients
        saved = [gradient if tensor is None else tensor for tensor in ctx.saved_tensors]
        results: list[torch.Tensor | None] = [None] * 6
        for index in range(3):
            if ctx.needs_input_grad[2 + index]:
                others = [
                    None if other_index == index else saved[other_index] for other_index in range(3)
                ]
                results[2 + index] = _apply(ctx.layer, None, *others, None)
        if ctx.needs_input_grad[5]:
            results[5] = gradient.sum([0, *range(2, gradient.ndim)])
        return tuple(results)


_apply: Callable[..., torch.Tensor] = _LayerFunction.apply
_SUPPORTED_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def _forward(
    operator: str,
    options: dict[str, Any],
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    key: _WeightKey | None,
) -> torch.Tensor:
    # Weights in training change at every step, so caching them would only add overhead.
    resident = None
    if key is not None and not (torch.is_grad_enabled() and w.requires_grad):
        if w.dtype in _SUPPORTED_DTYPES and w.is_cpu:
            resident = _resident_weights.setdefault(key[0], {}).setdefault(
                key[1], _ResidentWeight()
            )
    elif key is not None:
        _resident_weights.get(key[0], {}).pop(key[1], None)
    if torch.is_autocast_enabled("cpu") and x.dtype in _SUPPORTED_DTYPES:
        dtype = torch.get_autocast_dtype("cpu")
        x, w, bias = x.to(dtype), w.to(dtype), None if bias is None else bias.to(dtype)
    return _apply(_Layer(operator, options, x.shape, w.shape), resident, x, w, None, bias)


def _convolve(
    operator: str,
    axis_count: int,
    x: torch.Tensor,
    w: torch.Tensor,
    bias: torch.Tensor | None,
    key: _WeightKey | None = None,
    **options: Any,
) -> torch.Tensor:
    if w.ndim != axis_count + 2 or x.ndim not in (axis_count + 1, axis_count + 2):
        raise convd.Error(
            f"a {axis_count}D layer takes a weight of {axis_count + 2} axes and an input of "
            f"{axis_count + 1} or {axis_count + 2}, not {list(w.shape)} and {list(x.shape)}",
            "invalid_argument",
        )
    if x.ndim == axis_count + 1:
        return _forward(operator, options, x[None], w, bias, key)[0]
    return _forward(operator, options, x, w, bias, key)


def _conv(
    axis_count: int,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> torch.Tensor:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _convolve("conv", axis_count, input, weight, bias, None, **options)


def _conv_transpose(
    axis_count: int,
    input: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> torch.Tensor:
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _convolve(
        "deconv", axis_count, input, weight, bias, None, output_padding=output_padding, **options
    )


conv1d, conv2d, conv3d = (functools.partial(_conv, axis_count) for axis_count in (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = (
    functools.partial(_conv_transpose, axis_count) for axis_count in (1, 2, 3)
)


def _linear(
    x: torch.Tensor, w: torch.Tensor, bias: torch.Tensor | None, key: _WeightKey | None
) -> torch.Tensor:
    if w.ndim != 2 or x.ndim < 1 or x.shape[-1] != w.shape[1]:
        raise convd.Error(
            f"linear takes an input [..., K] and a weight [N, K], not {list(x.shape)} and "
            f"{list(w.shape)}",
            "invalid_argument",
        )
    rows = x.reshape(x.shape[:-1].numel(), w.shape[1])
    return _forward("linear", {}, rows, w, bias, key).reshape(*x.shape[:-1], w.shape[0])


def linear(
    input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Computes `input @ weight.T + bias`, as `torch.nn.functional.linear` does."""
    return _linear(input, weight, bias, None)


def _get_geometry(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in ("stride", "padding", "dilation", "groups")}


def _forward_conv_module(module: Any, input: torch.Tensor) -> torch.Tensor:
    options = _get_geometry(module)
    if module.padding_mode != "zeros":
        padding = module._reversed_padding_repeated_twice
        input, options["padding"] = nn.functional.pad(input, padding, module.padding_mode), 0
    axis_count = len(module.kernel_size)
    return _convolve("conv", axis_count, input, module.weight, module.bias, (module, 0), **options)


def _forward_conv_transpose_module(
    module: Any, input: torch.Tensor, output_size: list[int] | None = None
) -> torch.Tensor:
    options, axis_count = _get_geometry(module), len(module.kernel_size)
    options["output_padding"] = module._output_padding(
        input,
        output_size,
        module.stride,
        module.padding,
        module.kernel_size,
        axis_count,
        module.dilation,
    )
    return _convolve(
        "deconv", axis_count, input, module.weight, module.bias, (module, 0), **options
    )


def _forward_linear_module(module: Any, input: torch.Tensor) -> torch.Tensor:
    return _linear(input, module.weight, module.bias, (module, 0))


class _OffloadLinear(torch.overrides.TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    """Offloads the calls of `linear` that a module makes with its weights, bypassing any layer.

    While a mode is active, PyTorch also avoids its fused transformer kernels, which call no layer.
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._call_count = 0

    def _compute_linear(self, input: Any, weight: Any, bias: Any = None) -> torch.Tensor:
        self._call_count += 1
        return _linear(input, weight, bias, (self._module, self._call_count - 1))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear:
            return self._compute_linear(*args, **kwargs or {})
        if func is nn.functional.multi_head_attention_forward:
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        return func(*args, **kwargs or {})


def _forward_composite_module(module: Any, *arguments: Any, **options: Any) -> Any:
    with _OffloadLinear(module):
        return type(module).forward(module, *arguments, **options)


_FORWARDS: dict[type[nn.Module], Callable[..., torch.Tensor]] = {
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), _forward_conv_module),
    **dict.fromkeys(
        (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), _forward_conv_transpose_module
    ),
    nn.Linear: _forward_linear_module,
}
_COMPOSITE_KINDS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
# Layers with matrix products that cannot be intercepted.
_UNSUPPORTED_KINDS = (nn.RNNBase, nn.RNNCellBase, nn.Bilinear)
Module = TypeVar("Module", bound=nn.Module)


def _has_default_forward(layer: nn.Module, kind: type[nn.Module]) -> bool:
    return isinstance(layer, kind) and all(
        name not in vars(layer) and getattr(type(layer), name, None) is getattr(kind, name, None)
        for name in ("forward", "_conv_forward")
    )


def _is_offloaded(layer: nn.Module) -> bool:
    forward = getattr(vars(layer).get("forward"), "func", None)
    return forward is _forward_composite_module or forward in _FORWARDS.values()


def _choose_forward(layer: nn.Module) -> Callable[..., Any] | None:
    if isinstance(layer, _COMPOSITE_KINDS) and "forward" not in vars(layer):
        return _forward_composite_module
    kinds = (kind for kind in _FORWARDS if _has_default_forward(layer, kind))
    return next((_FORWARDS[kind] for kind in kinds), None)


def offload(module: Module) -> Module:
    """Offloads `module`'s convolutions and linear layers to the daemon, and returns `module`.

    Parameters, hooks and `state_dict` are unchanged, so an optimizer keeps working. A warning lists
    the layers that stay in this process: recurrent ones, and those that override `forward`.
    """
    skipped_layers = []
    for name, layer in module.named_modules():
        if forward := _choose_forward(layer):
            layer.forward = functools.partial(forward, layer)
        elif not _is_offloaded(layer) and isinstance(
            layer, (*_FORWARDS, *_COMPOSITE_KINDS, *_UNSUPPORTED_KINDS)
        ):
            skipped_layers.append(f"{name or 'the module'} ({type(layer).__name__})")
    if skipped_layers:
        warnings.warn(f"convd cannot offload {', '.join(skipped_layers)}", stacklevel=2)
    return module


def restore(module: Module) -> Module:
    """Undoes `offload`, frees the weights that the daemon holds for it, and returns `module`."""
    for layer in filter(_is_offloaded, module.modules()):
        del layer.forward
        _resident_weights.pop(layer, None)
    return module


@contextlib.contextmanager
def _prepare_for_export(module: nn.Module) -> Iterator[None]:
    """Keeps `module` in evaluation mode, and not offloaded, for the duration of the block."""
    training_flags = {layer: layer.training for layer in module.modules()}
    forwards = {layer: layer.forward for layer in training_flags if _is_offloaded(layer)}
    try:
        restore(module).eval()
        yield
    finally:
        for layer, is_training in training_flags.items():
            layer.training = is_training
        for layer, forward in forwards.items():
            layer.forward = forward


def _export_module(module: nn.Module, example_inputs: Any, path: str) -> None:
    """Writes `module` as an ONNX file, for Client.load_torch."""
    arguments: tuple[Any, ...] = ()
    keywords = example_inputs if isinstance(example_inputs, dict) else {}
    if not keywords:
        is_sequence = isinstance(example_inputs, tuple | list)
        arguments = tuple(example_inputs) if is_sequence else (example_inputs,)
    shapes = torch.export.ShapesCollection()

    def make_dynamic(example: torch.Tensor) -> torch.Tensor:
        # The exporter would merge two inputs that are the same tensor.
        example = example.detach().clone()
        if example.ndim:
            shapes[example] = {0: torch.export.Dim.AUTO}
        return example

    arguments, keywords = torch.utils._pytree.tree_map_only(
        torch.Tensor, make_dynamic, (arguments, keywords)
    )
    with _prepare_for_export(module):
        torch.onnx.export(
            module,
            arguments,
            path,
            kwargs=keywords,
            dynamic_shapes=shapes.dynamic_shapes(module, arguments, keywords),
            dynamo=True,
            verbose=False,
        )
