"""Builds graphs of ONNX operators on seeded random operands, and compares their results."""

import convd
import numpy as np
import pytest
from raw_client import NEEDS_EMULATOR

FLOAT_TYPES = [np.float32, np.float32, np.float32, np.float16, np.float64]
NUMBER_TYPES = [*FLOAT_TYPES, np.int8, np.uint8, np.int16, np.int32, np.int64]
ALL_TYPES = [*NUMBER_TYPES, np.bool_]
DEVICES = ["cpu", pytest.param("emulator", marks=NEEDS_EMULATOR)]


class OperatorCase:
    """One graph, with the arrays for its inputs."""

    def __init__(self, client, seed=0):
        self.client, self.seed, self.random = client, seed, np.random.default_rng(seed)
        self.graph, self.arrays = convd.Graph(), []

    def choose(self, options):
        return options[self.random.integers(len(options))]

    def choose_shape(self, min_rank=1, max_rank=4, long_sizes=(17, 33, 300, 700)):
        """Returns small sizes, one of which is often from `long_sizes`."""
        shape = self.random.integers(1, 5, self.random.integers(min_rank, max_rank + 1)).tolist()
        if shape and self.random.random() < 0.7:
            shape[self.random.integers(len(shape))] = self.choose(long_sizes)
        return shape

    def make_array(self, shape, dtype=np.float32):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.random.standard_normal(shape), dtype)
        low, high = (0, 2) if dtype == np.bool_ else (-100, 100)
        return np.asarray(self.random.integers(low, high, shape)).astype(dtype)

    def add_input(self, array, order=None):
        """Returns a node for `array`, stored with its axes in `order`, or in a random order."""
        order = self.random.permutation(array.ndim) if order is None else order
        self.arrays.append(array.transpose(order).copy())
        node = self.graph.input(self.arrays[-1].shape, dtype=array.dtype)
        if array.ndim < 2:
            return node
        return self.graph.node("transpose", node, np.argsort(order).tolist())

    def add_operand(self, array):
        """Returns an input for `array`, or sometimes the array as a constant."""
        return array if self.arrays and self.random.random() < 0.25 else self.add_input(array)

    def load(self, outputs):
        return self.client.load_graph(self.graph, outputs)

    def run(self, outputs):
        model = self.load(outputs)
        return model(*self.arrays)

    def list_operations(self, outputs):
        model = self.load(outputs)
        return [layer["operation"] for layer in model.explain(*self.arrays, timed=False)]

    def check(self, output, expected, dtype=None, magnitude=0):
        """Checks that `output` is `expected` rounded to `dtype`, within 1e-5 of `magnitude`."""
        actual, message = self.run(output), f"seed {self.seed}"
        with np.errstate(over="ignore"):
            expected = np.asarray(expected).astype(dtype or expected.dtype)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), message
        if actual.dtype.kind != "f" or not np.any(magnitude):
            np.testing.assert_array_equal(actual, expected, message)
            return
        limits = np.finfo(actual.dtype)
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        bound = 1e-5 * magnitude + float(limits.eps) * abs(expected) + limits.smallest_subnormal
        with np.errstate(invalid="ignore"):
            is_close = np.isfinite(expected) & (abs(actual - expected) <= bound)
        np.testing.assert_array_equal(np.where(is_close, expected, actual), expected, message)


def generate_cases(client, count):
    """Yields `count` cases on the CPU, and a third as many on a slower emulator."""
    is_cpu = client.status()["devices"][0]["name"] == "cpu"
    for seed in range(count) if is_cpu else range(count, count + count // 3):
        yield OperatorCase(client, seed)
