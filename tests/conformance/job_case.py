"""One job in the format of cases.jsonl: generates its operands, runs it and checks its result."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import reference

DTYPES = {
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
}
FLOATS = ("f32", "f16", "bf16")
DIRECTIONS = ("", "_backward_data", "_backward_filter")
CONVOLUTIONS = tuple(layer + direction for layer in ("conv", "deconv") for direction in DIRECTIONS)
GEOMETRY = ("stride", "dilation", "padding", "output_padding", "groups")
VIEWS = (
    "dense",
    "misaligned",
    "odd_byte",
    "pitched",
    "strided",
    "reversed",
    "fortran",
    "channels_last",
)


def generate_factor_shape(rng, shape):
    """Returns `shape` with random axes of size 1, for a factor per item, channel, pixel or tap."""
    return [size if rng.random() < 0.6 else 1 for size in shape]


def generate_wide_range(rng, shape):
    exponents = rng.uniform(-1, 1, generate_factor_shape(rng, shape)) * rng.uniform(0.5, 6)
    return rng.standard_normal(shape) * 10**exponents


def generate_sparse(rng, shape):
    mask = rng.random(generate_factor_shape(rng, shape)) < 10 ** rng.uniform(-2.5, 0)
    return rng.standard_normal(shape) * mask


DISTRIBUTIONS = {
    "normal": lambda rng, shape: rng.standard_normal(shape, np.float32),
    "wide-range": generate_wide_range,
    "sparse": generate_sparse,
    "heavy-tailed": lambda rng, shape: rng.standard_t(rng.uniform(0.7, 2), shape),
    "whole-number": lambda rng, shape: rng.integers(-255, 256, shape),
}


def to_layout(array, layout):
    if layout == "nchw4":
        batch, channels, *sizes = array.shape
        return np.moveaxis(array.reshape(batch, channels // 4, 4, *sizes), 2, -1)
    return np.moveaxis(array, 1, -1) if layout == "nhwc" else array


def from_layout(array, layout):
    if layout == "nchw4":
        batch, blocks, *sizes, _ = array.shape
        return np.moveaxis(array, -1, 2).reshape(batch, blocks * 4, *sizes)
    return np.moveaxis(array, -1, 1) if layout == "nhwc" else array


def to_filter_layout(w, layout):
    outputs, inputs, *taps = w.shape
    if layout == "blocked4" and inputs == 1:
        return np.moveaxis(w.reshape(outputs // 4, 4, 1, 1, *taps), 1, -1)
    if layout == "blocked4":
        return np.moveaxis(w.reshape(outputs // 4, 4, inputs // 4, 4, *taps), (3, 1), (-2, -1))
    if layout == "hwio":
        return np.moveaxis(w, (1, 0), (-2, -1))
    return np.moveaxis(w, 1, -1) if layout == "ohwi" else w


def from_filter_layout(array, layout, shape):
    indices = to_filter_layout(np.arange(array.size).reshape(shape), layout)
    assert array.shape == indices.shape
    w = np.empty(array.size, array.dtype)
    w[indices.ravel()] = array.ravel()
    return w.reshape(shape)


def allocate_view(shape, dtype, view, allocate):
    """Returns an array with the strides of `view`, and its whole buffer. The buffer is filled
    with 0xFF, which is NaN in every floating type, so an out-of-bounds read is detected."""
    rank, size = len(shape), np.dtype(dtype).itemsize
    order = list(range(rank))
    if view == "fortran":
        order.reverse()
    if view == "channels_last" and rank > 2:
        order.append(order.pop(1))
    buffer_shape = [
        {"pitched": shape[i] + 3, "strided": shape[i] * 2 + 1}.get(view, shape[i]) for i in order
    ]
    slices = [
        {
            "pitched": slice(1, 1 + shape[i]),
            "strided": slice(1, None, 2),
            "reversed": slice(None, None, -1),
        }.get(view, slice(None))
        for i in order
    ]
    start = 64 + {"misaligned": size, "odd_byte": 1}.get(view, 0)
    memory = allocate(start + int(np.prod(buffer_shape)) * size + 64, np.uint8)
    memory[:] = 0xFF
    array = np.ndarray(buffer_shape, dtype, memory, start)[(*slices, ...)]
    return array.transpose(np.argsort(order)), memory


@dataclass
class JobCase:
    """`x` and `w` are the shapes of the forward input and filter, or of matmul's operands.

    Shapes are in PyTorch's order. `view`, `w_view` and `out` are members of VIEWS, and select the
    strides of the first operand, the second operand and a caller-provided output. `memory` is
    "private", "shared" or "resident". `distributions` maps a role to a key of DISTRIBUTIONS.
    """

    op: str
    x: tuple
    w: tuple | None = None
    stride: object = None
    dilation: object = None
    padding: object = None
    output_padding: object = None
    groups: int | None = None
    bias: bool = False
    residual: bool = False
    activation: object = None
    dtype: str = "f32"
    out_dtype: str | None = None
    layout: str | None = None
    out_layout: str | None = None
    filter_layout: str | None = None
    view: str = "dense"
    w_view: str = "dense"
    out: str | None = None
    memory: str = "private"
    resident: bool = False
    submit: bool = False
    options: dict | None = None
    distributions: dict | None = None
    fill: dict | None = None
    poke: tuple = ()
    seed: int = 0

    @property
    def geometry(self):
        return {name: getattr(self, name) for name in GEOMETRY if getattr(self, name) is not None}

    @property
    def result_dtype(self):
        return DTYPES[self.out_dtype or ("i32" if self.dtype == "i8" else self.dtype)]

    @property
    def y(self):
        if self.op == "matmul":
            return (np.zeros(self.x, bool) @ np.zeros(self.w, bool)).shape
        return reference.Geometry(
            self.op.startswith("deconv"), self.x, self.w, **self.geometry
        ).y_shape

    @property
    def roles(self):
        """The roles ("x", "w" or "y") of the first operand, the second operand and the result."""
        if self.op == "bias_backward":
            return "x", None, None
        if self.op.endswith("backward_data"):
            return "y", "w", "x"
        return ("x", "y", "w") if self.op.endswith("backward_filter") else ("x", "w", "y")

    def generate_values(self, role, shape, dtype):
        rng = np.random.default_rng([self.seed, *role.encode()])
        if np.dtype(dtype).kind == "i":
            array = rng.integers(-128, 128, shape).astype(dtype)
        else:
            generate = DISTRIBUTIONS[(self.distributions or {}).get(role, "normal")]
            array = np.asarray(generate(rng, shape)).astype(dtype)
        if role in (self.fill or {}):
            array[...] = self.fill[role]
        for poke in self.poke:
            if poke["in"] == role:
                array[tuple(poke["at"])] = float(poke["value"])
        return array

    def generate_operands(self):
        """Returns a, b, bias and residual in PyTorch's order."""
        a, b = (
            role and self.generate_values(role, getattr(self, role), DTYPES[self.dtype])
            for role in self.roles[:2]
        )
        bias = residual = None
        if self.bias:
            bias = self.generate_values(
                "bias", self.y[-1 if self.op == "matmul" else 1], self.result_dtype
            )
        if self.residual:
            residual = self.generate_values("residual", self.y, self.result_dtype)
        return a, b, bias, residual

    @property
    def result_layout(self):
        return self.layout if self.out_layout in (None, "any") else self.out_layout

    def convert_layout(self, role, array, layout):
        if self.op == "matmul":
            return array
        return (
            to_filter_layout(array, self.filter_layout) if role == "w" else to_layout(array, layout)
        )

    def get_physical_shape(self, role, layout):
        if role is None:
            return (self.x[1],)
        return self.convert_layout(role, np.empty(getattr(self, role), bool), layout).shape

    def get_allocator(self, client):
        return client.empty if self.memory == "shared" else np.empty

    def prepare_operand(self, client, values, view):
        array, _ = allocate_view(values.shape, values.dtype, view, self.get_allocator(client))
        array[...] = values
        return client.upload(array) if self.memory == "resident" else array

    def run(self, client, operands):
        """Runs the job, and returns its result in PyTorch's order."""
        a, b, bias, residual = operands
        first_role, second_role, result_role = self.roles
        arguments = [
            self.prepare_operand(client, self.convert_layout(first_role, a, self.layout), self.view)
        ]
        if second_role:
            arguments.append(
                self.prepare_operand(
                    client, self.convert_layout(second_role, b, self.layout), self.w_view
                )
            )
        if result_role in ("x", "w"):
            arguments.append(self.get_physical_shape(result_role, self.layout))
        if bias is not None:
            arguments.append(self.prepare_operand(client, bias, self.w_view))
        options = {**self.geometry, **(self.options or {}), "out_dtype": DTYPES.get(self.out_dtype)}
        for name in ("activation", "layout", "out_layout", "filter_layout", "resident"):
            options[name] = getattr(self, name)
        if residual is not None:
            options["residual"] = self.prepare_operand(
                client, self.convert_layout("y", residual, self.result_layout), self.view
            )
        if self.out:
            shape = self.get_physical_shape(result_role, self.result_layout)
            options["out"], out_buffer = allocate_view(
                shape, self.result_dtype, self.out, self.get_allocator(client)
            )

        result = getattr(client.submit if self.submit else client, self.op)(*arguments, **options)
        result = result.result() if self.submit else result
        if self.out:
            assert result is options["out"]
            result = result.copy()
            options["out"][...] = np.frombuffer(b"\xff" * 4, result.dtype, 1)[0]
            assert (out_buffer == 0xFF).all(), "the job wrote outside out"
        if self.resident:
            result = result.numpy(self.layout if self.out_layout == "any" else None)
        assert result.dtype == self.result_dtype
        if result_role == "w":
            return from_filter_layout(result, self.filter_layout, self.w)
        return (
            result
            if self.op in ("matmul", "bias_backward")
            else from_layout(result, self.result_layout)
        )

    def check(self, client):
        a, b, bias, residual = operands = self.generate_operands()
        result_role = self.roles[2]
        try:
            result = self.run(client, operands)
            shape = tuple(getattr(self, result_role)) if result_role in ("x", "w") else None
            reference.assert_matches(
                result,
                self.op,
                a,
                b,
                bias,
                residual=residual,
                activation=self.activation,
                shape=shape,
                **self.geometry,
            )
        except Exception as error:
            raise AssertionError(f"{self}\n{error}") from error
        return result
