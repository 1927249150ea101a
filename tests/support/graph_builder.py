"""Builds graphs over the raw protocol, and computes each node's reference output in float64."""

import dataclasses
import itertools
import math

import numpy as np
from raw_client import make_arena_operand, make_inline_operand, pb
from reference import apply_activation, compute_operator

SLOTS = ("a", "b", "bias", "residual")
BINARY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "minimum": np.minimum,
    "maximum": np.maximum,
}
UNARY = {"tanh": np.tanh, "erf": np.vectorize(math.erf, otypes=[float]), "exp": np.exp}
ACTIVATIONS = ["relu", ("clamp", -0.5, 1), ("leaky_relu", 0.1), "sigmoid", "silu", "gelu"]


@dataclasses.dataclass
class Value:
    node: int
    array: np.ndarray

    @property
    def shape(self):
        return self.array.shape


def make_graph_job(graph, *inputs, **fields):
    operands = [
        operand if isinstance(operand, dict) else make_inline_operand(operand) for operand in inputs
    ]
    slots = dict(zip(SLOTS, operands, strict=False))
    return {"operation": pb.OPERATION_GRAPH, "graph": graph, **slots, **fields}


def upload_through_arena(client, array):
    arena, memory = client.create_shared_arena(array.nbytes)
    memory[:] = array.ravel()
    tensor = client.copy_to_tensor(make_arena_operand(arena, array.shape))
    client.call(release=[arena])
    return tensor


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=1e-4 * max(abs(expected).max(initial=0), 0.1)
    )


class GraphBuilder:
    """Builds one graph. Constants of more than `inline_limit` elements are resident tensors."""

    def __init__(self, client, seed=0, inline_limit=16):
        self.client, self.inline_limit = client, inline_limit
        self.rng = np.random.default_rng(seed)
        self.nodes, self.inputs, self.tensors, self.plans = [], [], [], []

    def node(self, kind, array, *inputs, **fields):
        input_indices = [-1 if operand is None else self.value(operand).node for operand in inputs]
        self.nodes.append({"kind": f"NODE_{kind.upper()}", "inputs": input_indices, **fields})
        return Value(len(self.nodes) - 1, np.asarray(array, float))

    def value(self, operand):
        if isinstance(operand, Value):
            return operand
        array = np.asarray(operand)
        is_integer = array.dtype.kind == "i"
        return self.node(
            "numbers", array, numbers=array.ravel(), shape=array.shape, whole=is_integer
        )

    def input(self, *shape, is_dynamic=False):
        self.inputs.append(self.rng.standard_normal(shape, np.float32))
        return self.node("input", self.inputs[-1], shape=[-1] * len(shape) if is_dynamic else shape)

    def constant(self, *shape, scale=1):
        array = np.asarray(self.rng.standard_normal(shape) * scale, np.float32)
        if array.size <= self.inline_limit:
            return self.node("constant", array, constant=make_inline_operand(array))
        self.tensors.append(upload_through_arena(self.client, array))
        return self.node("constant", array, constant={"tensor": self.tensors[-1]})

    def conv(self, x, channels, size=3, stride=1, groups=1, bias=True, op="conv", dilation=1):
        axes, input_channels = len(x.shape) - 2, x.shape[1]
        counts = (
            (channels, input_channels // groups)
            if op == "conv"
            else (input_channels, channels // groups)
        )
        w = self.constant(
            *counts, *[size] * axes, scale=(input_channels // groups * size**axes) ** -0.5
        )
        pad = (size - 1) // 2 * dilation
        y = compute_operator(
            op, x.array, w.array, stride=stride, padding=pad, groups=groups, dilation=dilation
        )
        b = self.constant(channels) if bias else None
        y = y + b.array.reshape(-1, *[1] * axes) if bias else y
        geometry = {"stride": [stride], "pad_before": [pad], "pad_after": [pad], "groups": groups}
        return self.node(op, y, x, w, b, dilation=[dilation], **geometry)

    def linear(self, x, columns):
        w = self.transpose(self.constant(columns, x.shape[-1], scale=x.shape[-1] ** -0.5), [1, 0])
        return self.binary(
            "add", self.node("matmul", x.array @ w.array, x, w), self.constant(columns)
        )

    def binary(self, kind, a, b):
        a, b = self.value(a), self.value(b)
        return self.node(kind, BINARY[kind](a.array, b.array), a, b)

    def unary(self, kind, x):
        return self.node(kind, UNARY[kind](x.array), x)

    def activation(self, x, activation="relu"):
        name, *numbers = (activation,) if isinstance(activation, str) else activation
        settings = dict(zip(("alpha", "beta"), numbers, strict=False))
        settings["kind"] = f"ACTIVATION_{name.upper()}"
        return self.node(
            "activation", apply_activation(x.array, activation), x, activation=settings
        )

    def hard_sigmoid(self, x, alpha=1 / 6):
        return self.node(
            "hard_sigmoid", (x.array * alpha + 0.5).clip(0, 1), x, alpha=alpha, beta=0.5
        )

    def pool(self, x, kind, size, stride, pad=0, dilation=1, ceil_mode=False, count_padding=False):
        extent = (size - 1) * dilation + 1
        y, counts = x.array, np.ones(x.shape)
        for axis, length in enumerate(x.shape[2:], 2):
            last = length + 2 * pad - extent + (stride - 1) * ceil_mode
            starts = range(-pad, min(last + 1, length + pad) - pad, stride)
            windows = [np.arange(start, start + extent, dilation) for start in starts]
            valid_taps = [taps[(taps >= 0) & (taps < length)] for taps in windows]
            counted_taps = (
                [taps[taps < length + pad] for taps in windows] if count_padding else valid_taps
            )
            reduce = np.max if kind == "max_pool" else np.sum
            y = np.stack([reduce(y.take(taps, axis), axis) for taps in valid_taps], axis)
            counts = np.stack([counts.take(0, axis) * len(taps) for taps in counted_taps], axis)
        geometry = {"window": [size], "stride": [stride], "dilation": [dilation]}
        geometry |= {"pad_before": [pad], "pad_after": [pad], "ceil_mode": ceil_mode}
        y = y if kind == "max_pool" else y / counts
        return self.node(kind, y, x, count_padding=count_padding, **geometry)

    def resize(self, x, sizes, linear=True, coordinates="half_pixel"):
        y = x.array
        for axis, (input_size, output_size) in enumerate(zip(x.shape[2:], sizes, strict=True), 2):
            index = np.arange(output_size)
            position = {
                "half_pixel": (index + 0.5) * input_size / output_size - 0.5,
                "align_corners": index * (input_size - 1) / max(output_size - 1, 1),
                "asymmetric": index * input_size / output_size,
            }[coordinates].clip(0, input_size - 1)
            low = position.astype(int)
            weight = (position - low).reshape(-1, *[1] * (y.ndim - axis - 1)) * linear
            y = y.take(low, axis) * (1 - weight) + y.take(low + 1, axis, mode="clip") * weight
        modes = {"coordinates": f"COORDINATES_{coordinates.upper()}"}
        modes["interpolation"] = "INTERPOLATION_LINEAR" if linear else "INTERPOLATION_FLOOR"
        return self.node("resize", y, x, None, [*x.shape[:2], *sizes], **modes)

    def mean(self, x, axes):
        return self.node("mean", x.array.mean(tuple(axes), keepdims=True), x, axes, keep_axes=True)

    def softmax(self, x, axis):
        exponentials = np.exp(x.array - x.array.max(axis, keepdims=True))
        return self.node(
            "softmax", exponentials / exponentials.sum(axis, keepdims=True), x, axis=axis
        )

    def layer_norm(self, x, axis, factor_shape):
        axes = tuple(range(axis, len(x.shape)))
        scale, bias = self.constant(*factor_shape), self.constant(*factor_shape)
        y = x.array - x.array.mean(axes, keepdims=True)
        y = y / np.sqrt(x.array.var(axes, keepdims=True) + 0.25) * scale.array + bias.array
        return self.node("layer_norm", y, x, scale, bias, axis=axis, alpha=0.25)

    def concat(self, parts, axis=1):
        parts = [self.value(part) for part in parts]
        return self.node(
            "concat", np.concatenate([p.array for p in parts], axis), *parts, axis=axis
        )

    def slice(self, x, axis, start, end, step=1):
        y = x.array[(slice(None),) * axis + (slice(start, end, step),)]
        return self.node("slice", y, x, [start], [end], [axis], [step])

    def pad(self, x, pads, mode="constant"):
        y = np.pad(x.array, pads, mode, **({"constant_values": 0.5} if mode == "constant" else {}))
        flat_pads = list(itertools.chain(*zip(*pads, strict=True)))
        return self.node("pad", y, x, flat_pads, 0.5, pad_mode=f"PAD_MODE_{mode.upper()}")

    def reshape(self, x, shape):
        shape = self.value(shape)
        return self.node("reshape", x.array.reshape(shape.array.astype(int)), x, shape)

    def transpose(self, x, order):
        return self.node("transpose", x.array.transpose(order), x, order)

    def gather(self, x, indices, axis=0):
        return self.node("gather", x.array.take(indices, axis), x, indices, axis=axis)

    def create(self, *outputs):
        """Returns a new graph's handle. The graph holds the only references to its tensors."""
        graph = {"nodes": self.nodes, "outputs": [output.node for output in outputs]}
        handle = self.client.call(create_graph=graph).graph.graph
        self.client.call(release=self.tensors)
        return handle

    def describe(self, graph, **fields):
        inputs = [{"shape": operand.shape} for operand in self.inputs]
        return self.client.call(describe_graph={"graph": graph, "inputs": inputs, **fields}).graph

    def run_concurrently(self, graph, job_count):
        """Submits `job_count` runs, every third with NaN inputs; returns the others' outputs."""
        nan_inputs = [np.full_like(operand, np.nan) for operand in self.inputs]
        for job in range(1, job_count + 1):
            self.client.call(
                submit=make_graph_job(graph, *(self.inputs if job % 3 else nan_inputs), id=job)
            )
        results = self.client.collect(*range(1, job_count + 1))
        return [np.frombuffer(results[job].out.data, np.float32) for job in results if job % 3]

    def check(self, *outputs, concurrent_job_count=0, round_count=1):
        """Runs the graph, compares it with the reference, and returns its layers' operations."""
        graph = self.create(*outputs)
        description = self.describe(graph, layers=True)
        assert [tuple(port.shape) for port in description.outputs] == [y.shape for y in outputs]
        flat_output = self.client.run(make_graph_job(graph, *self.inputs)).ravel()
        end_offsets = np.cumsum([output.array.size for output in outputs])
        assert flat_output.size == end_offsets[-1]
        concurrent = [
            run
            for _ in range(round_count)
            for run in self.run_concurrently(graph, concurrent_job_count)
        ]
        for run in (flat_output, *concurrent):
            assert description.device != "cpu" or run.tobytes() == flat_output.tobytes()
            for actual, output in zip(np.split(run, end_offsets[:-1]), outputs, strict=True):
                assert_close(actual.reshape(output.shape), output.array)
        self.plans = [layer.plan for layer in description.layers]
        self.client.call(release=[graph])
        return [layer.operation for layer in description.layers]
