"""Reference operators in float64 NumPy, and the error bounds that results must satisfy.

Arrays are in PyTorch's axis order. This module shares no code with the daemon.
"""

import itertools
import math

import ml_dtypes
import numpy as np

RELATIVE_L2 = 1e-5
# Relative to the sum of the magnitudes of an output's own terms.
OUTPUT_BOUND = 1e-5
# Relative to the result of an activation that rounds.
ACTIVATION_BOUND = 1e-6
MAX_EXACT_OPERAND = 255
EXACT_SUM_LIMIT = 2**24
SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


def expand_per_axis(value, axes):
    return [value] * axes if np.isscalar(value) else list(value)


class Geometry:
    """Tap k connects y[p] and x[p * stride + k * dilation - pad_before], where x is a
    convolution's input or a deconvolution's output."""

    def __init__(
        self,
        transposed,
        x_shape,
        w_shape,
        stride=1,
        dilation=1,
        padding=0,
        output_padding=0,
        groups=1,
    ):
        axes = len(x_shape) - 2
        self.groups = groups
        self.taps = w_shape[2:]
        self.stride, self.dilation = expand_per_axis(stride, axes), expand_per_axis(dilation, axes)
        self.pad_before, sizes = [], []
        pads = expand_per_axis(0 if padding == "valid" else padding, axes)
        for size, taps, step, tap_spacing, pad, extra_padding in zip(
            x_shape[2:],
            self.taps,
            self.stride,
            self.dilation,
            pads,
            expand_per_axis(output_padding, axes),
            strict=True,
        ):
            extent = (taps - 1) * tap_spacing + 1
            uncropped = (size - 1) * step + extent + extra_padding
            if pad == "same":
                out = size * step if transposed else -(-size // step)
                total = uncropped - out if transposed else (out - 1) * step + extent - size
                before = max(total, 0) // 2
            else:
                before, after = expand_per_axis(pad, 2)
                out = (
                    uncropped - before - after
                    if transposed
                    else (size + before + after - extent) // step + 1
                )
            self.pad_before.append(before)
            sizes.append(out)
        self.y_shape = (x_shape[0], w_shape[1] * groups if transposed else w_shape[0], *sizes)

    def iterate_taps(self, x_shape, y_shape):
        """Yields each tap that overlaps x, with the slices of x and y that it connects."""
        choices = []
        for axis, taps in enumerate(self.taps):
            step, overlapping_taps = self.stride[axis], []
            for tap in range(taps):
                shift = tap * self.dilation[axis] - self.pad_before[axis]
                first = max(0, -(shift // step))
                last = min(y_shape[2 + axis] - 1, (x_shape[2 + axis] - 1 - shift) // step)
                if first <= last:
                    x_slice = slice(first * step + shift, last * step + shift + 1, step)
                    overlapping_taps.append((tap, x_slice, slice(first, last + 1)))
            choices.append(overlapping_taps)
        for choice in itertools.product(*choices):
            yield tuple((..., *part) for part in zip(*choice, strict=True))

    def split_groups(self, activation):
        """Reshapes `activation` to [N, G, C/G, positions]."""
        batch, channels, *sizes = activation.shape
        return activation.reshape(batch, self.groups, channels // self.groups, math.prod(sizes))

    def split_filter_groups(self, tap):
        return tap.reshape(self.groups, tap.shape[0] // self.groups, tap.shape[1])

    def gather(self, x, w, y_shape):
        y = np.zeros(y_shape)
        for tap, x_slice, y_slice in self.iterate_taps(x.shape, y_shape):
            y[y_slice] += (
                self.split_filter_groups(w[tap]) @ self.split_groups(x[x_slice])
            ).reshape(y[y_slice].shape)
        return y

    def scatter(self, y, w, x_shape):
        x = np.zeros(x_shape)
        for tap, x_slice, y_slice in self.iterate_taps(x_shape, y.shape):
            part = self.split_filter_groups(w[tap]).swapaxes(1, 2) @ self.split_groups(y[y_slice])
            x[x_slice] += part.reshape(x[x_slice].shape)
        return x

    def correlate(self, x, y, w_shape):
        w = np.zeros(w_shape)
        for tap, x_slice, y_slice in self.iterate_taps(x.shape, y.shape):
            part = self.split_groups(y[y_slice]) @ self.split_groups(x[x_slice]).swapaxes(2, 3)
            w[tap] = part.sum(axis=0).reshape(w_shape[:2])
        return w


def compute_operator(op, a, b=None, shape=None, **geometry):
    """Computes `op` without an epilogue. `shape` is the x_shape or w_shape of a gradient."""
    if op == "matmul":
        return a @ b
    if op == "bias_backward":
        return a.sum(axis=(0, *range(2, a.ndim)))
    transposed = op.startswith("deconv")
    if op.endswith("backward_data"):
        layer = Geometry(transposed, shape, b.shape, **geometry)
        return (layer.gather if transposed else layer.scatter)(a, b, shape)
    if op.endswith("backward_filter"):
        layer = Geometry(transposed, a.shape, shape, **geometry)
        return layer.correlate(b, a, shape) if transposed else layer.correlate(a, b, shape)
    layer = Geometry(transposed, a.shape, b.shape, **geometry)
    return (layer.scatter if transposed else layer.gather)(a, b, layer.y_shape)


def apply_activation(y, activation):
    name, *numbers = (activation,) if isinstance(activation, str | None) else activation
    erf = np.vectorize(math.erf, otypes=[float])
    return {
        None: lambda: y,
        "relu": lambda: np.maximum(y, 0),
        "clamp": lambda low, high: np.clip(y, low, high),
        "leaky_relu": lambda slope=0.01: np.where(y < 0, y * slope, y),
        "sigmoid": lambda: 1 / (1 + np.exp(-y)),
        "silu": lambda: y / (1 + np.exp(-y)),
        "hard_swish": lambda: y * np.clip(y + 3, 0, 6) / 6,
        "gelu": lambda: y * (1 + erf(y / math.sqrt(2))) / 2,
    }[name](*numbers)


def assert_matches(actual, op, a, b=None, bias=None, *, residual=None, activation=None, **options):
    """Asserts the error bounds for the type of `actual`. `options` go to `compute_operator`."""

    def evaluate(transform):
        widened = [
            x if x is None else transform(np.asarray(x).astype(float))
            for x in (a, b, bias, residual)
        ]
        y = np.asarray(compute_operator(op, widened[0], widened[1], **options))
        if bias is not None:
            y = y + widened[2].reshape([-1] + [1] * (0 if op == "matmul" else y.ndim - 2))
        return y if residual is None else y + widened[3]

    with np.errstate(all="ignore"):
        preactivation = evaluate(lambda x: x)
        assert actual.shape == preactivation.shape
        if actual.dtype.kind == "i":
            wrapped = preactivation.astype(np.int64).astype(actual.dtype)
            np.testing.assert_array_equal(
                actual, apply_activation(wrapped.astype(np.int64), activation)
            )
        else:
            operands = [x for x in (a, b, bias, residual) if x is not None]
            expected = np.asarray(apply_activation(preactivation, activation))
            tolerance = compute_tolerance(expected, evaluate(np.abs), operands, activation)
            error = assert_within_bounds(actual, expected, tolerance)
            finite = np.isfinite(preactivation)
            norm = max(np.linalg.norm(preactivation[finite]), np.linalg.norm(expected[finite]))
            if np.linalg.norm(error) > RELATIVE_L2 * norm:
                # Without cancellation, the norm would be close to the L2 norm of the terms.
                terms_cancel = norm < math.sqrt(evaluate(np.square)[finite].sum()) / 4
                assert terms_cancel, f"the relative L2 error is {np.linalg.norm(error) / norm:.3g}"


def are_small_integers(array):
    widened = np.asarray(array).astype(float)
    return np.all((widened == np.rint(widened)) & (np.abs(widened) <= MAX_EXACT_OPERAND))


def compute_tolerance(expected, magnitudes, operands, activation):
    """Returns each output's largest allowed error, given its sum of the terms' `magnitudes`."""
    name = activation if isinstance(activation, str | None) else activation[0]
    if name not in (None, "relu", "clamp"):
        # Hard swish is the steepest activation that the tests use.
        return 1.5 * OUTPUT_BOUND * magnitudes + ACTIVATION_BOUND * abs(expected) + SMALLEST_NORMAL
    is_exact = magnitudes == 0
    if all(map(are_small_integers, operands)):
        is_exact = magnitudes < EXACT_SUM_LIMIT
    return np.where(is_exact, 0, np.maximum(OUTPUT_BOUND * magnitudes, SMALLEST_NORMAL))


def assert_within_bounds(actual, expected, tolerance):
    """Checks each output against its `tolerance`, and returns the errors of the finite ones."""
    widened, rounded = actual.astype(float), expected.astype(actual.dtype).astype(float)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(
        np.where(np.isfinite(widened), 0, widened), np.where(finite, 0, rounded)
    )
    widened, expected = widened[finite], expected[finite]
    error = np.abs(widened - expected)
    if actual.dtype != np.float32:
        # Subtracts the error that one rounding to the output type can cause.
        type_info = ml_dtypes.finfo(actual.dtype)
        exponent = np.frexp(np.maximum(np.abs(widened), float(type_info.smallest_normal)))[1] - 1
        error = np.maximum(error - np.ldexp(float(type_info.eps) / 2, exponent), 0)
    tolerance = np.asarray(tolerance)[finite]
    wrong = np.flatnonzero(error > tolerance)
    assert not wrong.size, (
        f"{wrong.size} of {error.size} outputs are out of bounds; the first is "
        f"{widened[wrong[0]]:.9g}, expected {expected[wrong[0]]:.9g} "
        f"within {tolerance[wrong[0]]:.3g}"
    )
    return error
