"""Networks that are built node by node."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from convd import _native
from convd._types import Error, get_dtype_code

# Each in the order of its enum in <convd_graph.h>.
CHOICES = {
    "kind": _native.NODE_KINDS.lower().split(),
    "interpolation": ["linear", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"],
    "coordinates": ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"],
    "pad_mode": ["constant", "reflect", "edge", "wrap"],
}
JOB_OPTIONS = ("stride", "dilation", "padding", "output_padding", "groups", "activation")


class Node(NamedTuple):
    """A value in a graph."""

    graph: Graph
    place: int


def _encode_attribute(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str):
        return name, 0, None, None, value
    values = np.asarray(value)
    if values.dtype.kind == "f" and values.size:
        return name, values.size, None, values.astype(np.float32).tobytes(), None
    return name, values.size, values.astype(np.int64).tobytes(), None, None


class Graph:
    """A network for `Client.load_graph`. Constants are read when it is loaded."""

    def __init__(self) -> None:
        self._nodes: list[tuple[dict[str, Any], tuple[Any, ...]]] = []

    def input(self, shape: Sequence[int], name: str = "", dtype: Any = "float32") -> Node:
        """Adds the next input, with -1 in `shape` for each size that may change."""
        return self._append_node("input", [], None, {"shape": shape, "name": name, "dtype": dtype})

    def node(self, kind: str, *inputs: Any, **fields: Any) -> Node:
        """Adds a node such as "conv" or "add", with the inputs and fields of docs/graphs.md.

        An input is a Node; an array or a Tensor, as a constant; a number or a list of numbers; or
        None, to omit it. Geometry and `activation` are written as for a job.
        """
        if kind in ("input", "constant", "numbers") or fields.keys() & {"numbers", "operator"}:
            raise Error(
                "use Graph.input for an input, and pass arrays and numbers to a node as they are",
                "invalid_argument",
            )
        return self._append_node(kind, inputs, None, fields)

    def operator(
        self, name: str, *inputs: Any, outputs: int = 1, opset: int = 25, **attributes: Any
    ) -> Any:
        """Adds the ONNX operator `name`, with its attributes, and returns its Node.

        Inputs are as for `node`. Returns a tuple of nodes if it has several `outputs`.
        """
        encoded = tuple(_encode_attribute(*item) for item in attributes.items())
        fields = {"operator": (name, opset, encoded), "parts": outputs}
        first = self._append_node("operator", inputs, None, fields)
        others = [self._append_node("extra_output", [first], None, {}) for _ in range(1, outputs)]
        return (first, *others) if others else first

    def _encode_indices(self, values: Sequence[Any]) -> bytes:
        return np.array([self._get_node_index(value) for value in values], np.int32).tobytes()

    def _get_node_index(self, value: Any) -> int:
        if value is None:
            return -1
        if isinstance(value, Node):
            if value.graph is not self:
                raise Error("the node belongs to another graph", "invalid_argument")
            return value.place
        if not isinstance(value, int | float | list | tuple | np.number):
            return self._append_node("constant", [], value, {}).place
        numbers = np.array(value)
        fields: dict[str, Any] = {"shape": numbers.shape}
        fields["numbers"] = numbers.astype(np.float64).tobytes()
        fields["whole"] = numbers.dtype.kind != "f" or not numbers.size
        return self._append_node("numbers", [], None, fields).place

    def _append_node(
        self, kind: str, inputs: Sequence[Any], constant: Any, fields: dict[str, Any]
    ) -> Node:
        options = {name: fields.pop(name) for name in JOB_OPTIONS if name in fields}
        fields.update(kind=kind, inputs=self._encode_indices(inputs))
        for name in fields.keys() & {"shape", "window"}:
            sizes = np.atleast_1d(fields[name])
            fields[name] = sizes.astype(
                np.int64, casting="safe" if sizes.size else "unsafe"
            ).tobytes()
        if "dtype" in fields:
            fields["dtype"] = get_dtype_code(fields["dtype"])
            if not fields["dtype"]:
                raise Error("dtype is not a type that convd supports", "invalid_argument")
        for name in fields.keys() & CHOICES:
            if fields[name] not in CHOICES[name]:
                valid_names = ", ".join(CHOICES[name])
                message = f"{name} is {fields[name]!r}, which is none of {valid_names}"
                raise Error(message, "invalid_argument")
            fields[name] = CHOICES[name].index(fields[name])
        self._nodes.append((fields, (0, constant, None, None, None, options)))
        return Node(self, len(self._nodes) - 1)

    def _encode(self, outputs: Node | Sequence[Node]) -> tuple[tuple[Any, ...], bytes]:
        output_indices = self._encode_indices([outputs] if isinstance(outputs, Node) else outputs)
        return tuple(self._nodes), output_indices
