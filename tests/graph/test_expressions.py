"""Typed elementwise operators and their fusion, against NumPy and ONNX's reference evaluator."""

import math
import random

import convd
import ml_dtypes
import numpy as np
import onnx
import pytest
from daemon_process import Daemon
from onnx.reference import ReferenceEvaluator
from raw_client import NEEDS_EMULATOR

HALVES = [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)]
FLOATS = [np.dtype("float32"), np.dtype("float64"), *HALVES]
INTEGERS = [np.dtype(name) for name in ("int8", "uint8", "int16", "int32", "int64")]
BOOL = np.dtype("bool")
DTYPES = [*FLOATS, *INTEGERS, BOOL]


@pytest.fixture(scope="module", params=["cpu", pytest.param("emulator", marks=NEEDS_EMULATOR)])
def client(request):
    with Daemon(devices=[request.param]) as daemon, daemon.connect() as connected_client:
        yield connected_client


@pytest.fixture(autouse=True)
def _ignore_floating_point_errors():
    with np.errstate(all="ignore"):
        yield


def run_graph(client, build, *arrays):
    """Returns the outputs of the nodes that `build` returns in a list, and the layers' labels."""
    graph = convd.Graph()
    outputs = build(graph, *(graph.input(array.shape, dtype=array.dtype) for array in arrays))
    model = client.load_graph(graph, outputs)
    results = model(*arrays)
    labels = [layer["operation"] for layer in model.explain(*arrays, timed=False)]
    model.free()
    return (results if len(outputs) > 1 else [results]), labels


def make_edge_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        small = [0, 1, 2, 3, 7, 8, 31, 32, 63, 64, -1, -2, -7, -100]
        return np.array([*small, info.min, info.min + 1, info.max, info.max // 3]).astype(dtype)
    magnitudes = [0, 1e-40, 1e-7, 0.1, 0.5, 0.75, 1, 1.5, 2.5, 3, 20, 300, 2**23 + 1, 3e9, 1e19]
    magnitudes.append(math.inf)
    return np.array([*magnitudes, *(-float(x) for x in magnitudes), math.nan]).astype(dtype)


def make_edge_pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(*[make_edge_values(dtype)] * 2)]


def assert_matches(actual, expected, ulp_count=0, context=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), context
    if expected.dtype not in FLOATS:
        assert actual.tobytes() == expected.tobytes(), (context, actual, expected)
        return
    info = ml_dtypes.finfo(expected.dtype)
    np.testing.assert_allclose(
        actual.astype(float),
        expected.astype(float),
        rtol=ulp_count * float(info.eps),
        atol=ulp_count * float(info.smallest_subnormal),
        err_msg=context,
    )


def evaluate_onnx(name, *arrays, **attributes):
    """Evaluates the operator, in float64 if its inputs have a floating-point type."""
    inputs = {f"x{i}": x.astype(float) if x.dtype in FLOATS else x for i, x in enumerate(arrays)}
    node = onnx.helper.make_node(name, list(inputs), ["y"], **attributes)
    if name in ("Gelu", "GeGLU") and not attributes:  # The evaluator's erf is float32.
        x = inputs["x0"]
        y = x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)) * inputs.get("x1", 1)
    else:
        y = ReferenceEvaluator(node).run(None, inputs)[0]
    return y if y.dtype == BOOL else y.astype(arrays[0].dtype)


def check_operators(client, cases, arrays, ulp_count=0):
    """Each case is an operator's name, or its name and its attributes."""
    cases = [(case, {}) if isinstance(case, str) else case for case in cases]
    results, _ = run_graph(
        client,
        lambda graph, *inputs: [graph.operator(name, *inputs, **fields) for name, fields in cases],
        *arrays,
    )
    for (name, attributes), actual in zip(cases, results, strict=True):
        expected = evaluate_onnx(name, *arrays, **attributes)
        assert_matches(actual, expected, ulp_count, f"{name} {attributes}")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_math_functions_match_onnx(client, dtype):
    x = np.concatenate([np.linspace(-6, 6, 301), np.linspace(-104, 89, 102)]).astype(dtype)
    x = np.concatenate([make_edge_values(dtype), x])
    exact = ["Abs", "Neg", "Sign", "Round", "IsNaN", "IsInf"]
    exact += [("IsInf", {"detect_negative": 0}), ("IsInf", {"detect_positive": 0})]
    check_operators(client, exact, [x])
    names = "Log Log1p Expm1 Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Reciprocal"
    check_operators(client, names.split(), [x], ulp_count=4)
    references = {"exp": np.exp, "tanh": np.tanh, "erf": np.vectorize(math.erf), "sqrt": np.sqrt}
    references |= {"floor": np.floor, "ceil": np.ceil}
    results, _ = run_graph(client, lambda g, x: [g.node(kind, x) for kind in references], x)
    for (kind, reference), actual in zip(references.items(), results, strict=True):
        assert_matches(actual, reference(x.astype(float)).astype(dtype), 4, kind)


@pytest.mark.parametrize("dtype", [FLOATS[0], *HALVES], ids=str)
def test_activations_match_onnx(client, dtype):
    cases = ["Elu", "Selu", "Celu", "Softplus", "Softsign", "Mish", "ThresholdedRelu", "Shrink"]
    cases += [(name, {"alpha": 0.5}) for name in ("Elu", "Celu", "Swish", "ThresholdedRelu")]
    cases += [("Selu", {"alpha": 2.0, "gamma": 3.0}), ("Shrink", {"bias": 0.25, "lambd": 1.5})]
    cases += ["Swish", "Gelu", ("Gelu", {"approximate": "tanh"})]
    x = np.concatenate([np.linspace(-4, 4, 161), [1e-4, -1e-4, 80]]).astype(dtype)
    ulp_count = 32 if dtype == FLOATS[0] else 1
    check_operators(client, cases, [x], ulp_count)
    gated = ["SwiGLU", ("SwiGLU", {"alpha": 2.0}), "GeGLU", ("GeGLU", {"approximate": "tanh"})]
    check_operators(client, gated, [x, x[::-1]], ulp_count)


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_binary_operators_match_onnx(client, dtype):
    cases = ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Mod", ("Mod", {"fmod": 1})]
    if dtype in INTEGERS:
        cases += ["BitwiseAnd", "BitwiseOr", "BitwiseXor"]
        cases += [("BitShift", {"direction": direction}) for direction in ("LEFT", "RIGHT")]
        check_operators(client, ["Abs", "Neg", "Sign", "BitwiseNot"], [make_edge_values(dtype)])
    check_operators(client, cases, make_edge_pairs(dtype))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_truncates_and_never_traps(client, dtype):
    a, b = make_edge_pairs(dtype)
    quotients = [
        0 if y == 0 else abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) % 2**64
        for x, y in zip(a.tolist(), b.tolist(), strict=True)
    ]
    (actual,), _ = run_graph(client, lambda graph, a, b: [graph.node("divide", a, b)], a, b)
    assert_matches(actual, np.array(quotients, np.uint64).astype(dtype))


def test_powers_match_numpy(client):
    x = make_edge_values(FLOATS[0])
    exponents = [np.array(y, np.float32) for y in (0, 0.5, -0.5, 1, -1, 2, -2, 3, 4, 1.5)]
    exponents += [np.array([2], np.int64), np.array([[3]], np.uint8)]
    results, _ = run_graph(client, lambda g, x: [g.operator("Pow", x, y) for y in exponents], x)
    for y, actual in zip(exponents, results, strict=True):
        # An array of exponents keeps NumPy from using sqrt.
        expected = np.power(x.astype(float), y + np.zeros(x.shape)).astype(np.float32)
        assert_matches(actual, expected, 4, f"exponent {y}")
    base = np.array([3, -3, 2, -1, 0, 7], np.int64)
    for exponent, expected in [
        (np.array([39, 3, -1, -3, 0, 2], np.int32), [3**39, -27, 0, -1, 1, 49]),
        (np.array([2, 2, 0.5, 3, 1, 1.5], np.float32), [9, 9, 1, -1, 0, 18]),
    ]:
        (actual,), _ = run_graph(client, lambda g, x, y: [g.operator("Pow", x, y)], base, exponent)
        assert actual.tolist() == expected


def cast_array(x, dtype):
    """Casts like NumPy, except that a float saturates to an integer type, and NaN becomes 0."""
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x.astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = [
        int(min(max(v, low), high)) if v == v else 0 for v in x.astype(float).ravel().tolist()
    ]
    return np.array(numbers, dtype).reshape(x.shape)


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_between_all_types(client, source):
    x = np.tile(make_edge_values(source), 4)
    results, _ = run_graph(client, lambda g, x: [g.node("cast", x, dtype=to) for to in DTYPES], x)
    for to, actual in zip(DTYPES, results, strict=True):
        assert_matches(actual, cast_array(x, to), context=f"to {to}")


def test_float64_rounds_once_to_float16(client):
    x = np.array([1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40])
    like = np.zeros(1, np.float16)
    (actual,), _ = run_graph(client, lambda graph, x: [graph.operator("CastLike", x, like)], x)
    assert actual.tolist() == [1 + 2**-10] * 2


def test_any_nonzero_byte_is_true(client):
    a, b = np.array([[0, 2, 255, 128], [1, 1, 0, 64]], np.uint8).repeat(8, 1)

    def build(graph, a, b):
        logic = [graph.operator(name, a, b) for name in ("And", "Or", "Xor")]
        return [*logic, graph.operator("Not", a), graph.node("equal", a, b)]

    results, _ = run_graph(client, build, a.view(bool), b.view(bool))
    a, b = a != 0, b != 0
    for actual, expected in zip(results, [a & b, a | b, a ^ b, ~a, a == b], strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("dtype", [FLOATS[0], FLOATS[1], INTEGERS[0], INTEGERS[4]], ids=str)
def test_clip_takes_known_and_variable_bounds(client, dtype):
    x, low, high = make_edge_values(dtype), np.array(-2, dtype), np.array(3, dtype)

    def build(graph, x, variable_high):
        bounds = [(low, high), (high, low), (low,), (None, high), (low, variable_high)]
        return [graph.operator("Clip", x, *pair) for pair in bounds]

    results, _ = run_graph(client, build, x, high)
    bounds = [(low, high), (high, low), (low, None), (None, high), (low, high)]
    for actual, pair in zip(results, bounds, strict=True):
        assert_matches(actual, np.clip(x, *pair))


def test_copies_and_bit_casts_preserve_every_bit(client):
    bits = np.array([0x7FF0000000000001, -1, 1, -(2**63)] * 6, np.int64).reshape(4, 6)

    def build(graph, x):
        return [graph.node("transpose", x, [1, 0]), graph.operator("BitCast", x, to=7)]

    (transposed, reinterpreted), _ = run_graph(client, build, bits.view(float))
    assert_matches(transposed.view(np.int64), bits.T)
    assert_matches(reinterpreted, bits)


def test_half_intermediate_is_rounded_before_a_comparison(client):
    x = np.array([60000, 1], np.float16)
    (actual,), labels = run_graph(
        client, lambda graph, x: [graph.node("equal", graph.node("add", x, x), math.inf)], x
    )
    assert (actual.tolist(), len(labels)) == ([True, False], 1)


@pytest.mark.parametrize(
    ("name", "dtype", "message"),
    [
        ("Sin", "int32", "input 0 is int32, but must have a floating-point type"),
        ("Not", "uint8", "input 0 is uint8, but must have the type bool"),
        ("BitwiseNot", "float32", "input 0 is float32, but must have an integer type"),
        ("BitCast", "int8", "the attribute to is 0, but must be"),
    ],
)
def test_invalid_type_is_reported(client, name, dtype, message):
    with pytest.raises(convd.Error, match=message):
        run_graph(client, lambda graph, x: [graph.operator(name, x)], np.zeros(3, dtype))


@pytest.mark.parametrize("transposes_first", [False, True])
def test_image_preprocessing_is_one_layer(client, transposes_first):
    image = np.random.default_rng(0).integers(256, size=(2, 20, 30, 3), dtype=np.uint8)
    mean = np.array([120, 115, 100], np.float32)

    def build(graph, x):
        x = graph.node("transpose", x, [0, 3, 1, 2]) if transposes_first else x
        x = graph.node("multiply", graph.node("cast", x, dtype="float32"), 0.5)
        x = x if transposes_first else graph.node("transpose", x, [0, 3, 1, 2])
        return [graph.node("subtract", x, mean[:, None, None])]

    (actual,), labels = run_graph(client, build, image)
    assert_matches(actual, (image * np.float32(0.5) - mean).transpose(0, 3, 1, 2))
    assert labels == ["cast+multiply+subtract"]


@pytest.mark.parametrize("length", [5, 64, 1027])
def test_multiply_add_chains_round_each_step(client, length):
    x, y = np.random.default_rng(0).standard_normal((2, 3, length), np.float32)

    def build(graph, x, y):
        z = graph.node("add", 0.25, graph.node("multiply", x, 3.0))
        z = graph.node("add", graph.node("multiply", z, y), x)
        product = graph.node("multiply", graph.node("activation", z, activation="relu"), y)
        doubled = graph.node("add", product, product)
        square = graph.node("multiply", doubled, doubled)
        return [graph.node("subtract", graph.node("add", square, y), square)]

    (actual,), labels = run_graph(client, build, x, y)
    square = (np.maximum((0.25 + x * 3) * y + x, 0) * y * 2) ** 2
    assert_matches(actual, square + y - square)
    assert len(labels) == 1


def test_epilogue_fuses_through_views(client):
    rng = np.random.default_rng(0)
    x, w, bias = (rng.integers(-3, 4, shape).astype("f") for shape in [(10, 7), (7, 12), (3, 1, 4)])

    def build(graph, x):
        y = graph.node("reshape", graph.node("matmul", x, w), [2, 5, 3, 4])
        y = graph.node("add", graph.node("transpose", y, [0, 2, 1, 3]), bias)
        return [graph.node("transpose", graph.operator("Clip", y, 0.0, 6.0), [0, 2, 1, 3])]

    (actual,), labels = run_graph(client, build, x)
    assert_matches(actual, (x @ w + bias.ravel()).clip(0, 6).reshape(2, 5, 3, 4))
    assert labels == ["matmul+add+clamp"]


ARITHMETIC = {"add": np.add, "subtract": np.subtract, "multiply": np.multiply}
ARITHMETIC |= {"minimum": np.minimum, "maximum": np.maximum}


class RandomExpression:
    """Builds a graph of exactly rounded operators. A value is a pair of a node and its array."""

    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.graph, self.inputs, self.values = convd.Graph(), [], []

    def make_array(self, shape, dtype):
        array = np.asarray(self.rng.integers(-100, 100, shape) / (4 if dtype in FLOATS else 1))
        return np.asarray(
            array > 0
            if dtype == BOOL
            else array.astype(int if dtype in INTEGERS else float).astype(dtype)
        )

    def add_input(self, shape, dtype):
        order = self.rng.permutation(len(shape))
        stored = self.make_array([shape[axis] for axis in order], dtype)
        self.inputs.append(stored.transpose(np.argsort(order)))
        return self.graph.input(shape, dtype=dtype), self.inputs[-1]

    def choose_operand(self, shape, dtype):
        reusable = [v for v in self.values if (v[1].shape, v[1].dtype) == (shape, dtype)]
        if reusable and self.random.random() < 0.5:
            return self.random.choice(reusable)
        if self.random.random() < 0.5:
            return self.add_input([self.random.choice([1, size, size]) for size in shape], dtype)
        constant = self.make_array(self.random.choice([(), shape[-1:]]), dtype)
        return constant, constant

    def add_view(self, node, x):
        kind = self.random.choice(["transpose", "reshape", "slice"])
        if kind == "transpose":
            order = self.rng.permutation(x.ndim).tolist()
            return self.graph.node(kind, node, order), x.transpose(order)
        if kind == "reshape":
            shape = self.random.choice(
                [[-1], [x.shape[0], -1], [*x.shape[::-1]], [-1, 1, x.shape[-1]]]
            )
            return self.graph.node(kind, node, shape), x.reshape(shape)
        axis, step = self.random.randrange(x.ndim), self.random.choice([-1, 2, -2])
        start = self.random.randrange(x.shape[axis] // 4 + 1) if step > 0 else -1
        sliced = x[(slice(None),) * axis + (slice(start, None, step),)]
        return self.graph.node(kind, node, [start], [step * 10**6], [axis], [step]), sliced

    def add_node(self, node, x):
        kind = self.random.choice(["cast", "view", "where", "arithmetic", "arithmetic"])
        if kind == "view":
            return self.add_view(node, x)
        # Arithmetic on half types is not exactly rounded.
        if kind == "cast" or x.dtype == BOOL or (x.dtype in HALVES and kind == "arithmetic"):
            dtype = self.random.choice([*DTYPES, FLOATS[0], FLOATS[0]])
            return self.graph.node("cast", node, dtype=dtype), cast_array(x, dtype)
        other = self.choose_operand(x.shape, x.dtype)
        nodes, arrays = zip(*self.random.sample([(node, x), other], 2), strict=True)
        if kind == "where":
            third_node, third = self.choose_operand(x.shape, x.dtype)
            condition = self.graph.operator("Less", node, third_node)
            return self.graph.node(kind, condition, *nodes), np.where(x < third, *arrays)
        kind = self.random.choice(list(ARITHMETIC))
        return self.graph.node(kind, *nodes), ARITHMETIC[kind](*arrays)


def test_random_expressions_match_numpy(client, pytestconfig):
    node_count = layer_count = 0
    for seed in range(3000 if pytestconfig.getoption("full") else 40):
        builder = RandomExpression(seed)
        shape = builder.random.choice([(2, 8, 4), (3, 5, 7), (2, 1100), (2, 3, 12, 32), (70, 20)])
        builder.values.append(builder.add_input(shape, builder.random.choice(DTYPES)))
        for _ in range(builder.random.randint(2, 30)):
            builder.values.append(builder.add_node(*builder.values[-1]))
        outputs = [builder.values[-1], builder.random.choice(builder.values)]
        model = client.load_graph(builder.graph, [node for node, _ in outputs])
        for actual, (_, expected) in zip(model(*builder.inputs), outputs, strict=True):
            assert_matches(actual, expected, context=f"seed {seed}")
        node_count += len(builder.values)
        layer_count += len(model.explain(*builder.inputs, timed=False))
        model.free()
    assert layer_count < node_count / 2
