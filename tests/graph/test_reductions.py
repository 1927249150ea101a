"""Compares reductions, scans and normalizations with NumPy in float64."""

import numpy as np
import pytest
from daemon_process import Daemon
from operator_cases import DEVICES, FLOAT_TYPES, NUMBER_TYPES, OperatorCase, generate_cases

REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceProd": np.prod,
    "ReduceL1": lambda x, **options: np.sum(abs(x), **options),
    "ReduceSumSquare": lambda x, **options: np.sum(x * x, **options),
}
FLOAT_REDUCTIONS = {
    **REDUCTIONS,
    "ReduceL2": lambda x, **options: np.sqrt(np.sum(x * x, **options)),
    "ReduceLogSum": lambda x, **options: np.log(np.sum(x, **options)),
    "ReduceLogSumExp": lambda x, **options: np.log(np.sum(np.exp(x), **options)),
}
EPSILON = 1e-5


@pytest.fixture(scope="module", params=DEVICES)
def client(request):
    with Daemon(devices=[request.param]) as daemon, daemon.connect() as connected_client:
        yield connected_client


def widen(x):
    return x.astype(np.float64 if x.dtype.kind == "f" else np.int64)


def normalize(x, axes, is_centered=True):
    x = widen(x) - is_centered * widen(x).mean(axes, keepdims=True)
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + EPSILON)


def test_reductions(client):
    for case in generate_cases(client, 150):
        x = case.make_array(case.choose_shape(0), case.choose(NUMBER_TYPES))
        functions = FLOAT_REDUCTIONS if x.dtype.kind == "f" else REDUCTIONS
        name = case.choose([*functions, "ReduceSum", "ReduceMax"])
        x = np.asarray(abs(x)) if name == "ReduceLogSum" else x
        axes = [axis for axis in range(x.ndim) if case.random.random() < 0.5]
        keepdims, noop = case.choose([0, 1]), case.choose([0, 1])
        options = {"axis": tuple(axes) if axes or noop else None, "keepdims": bool(keepdims)}
        y = case.graph.operator(
            name, case.add_input(x), axes, keepdims=keepdims, noop_with_empty_axes=noop
        )
        magnitude = abs(functions[name](abs(widen(x)), **options)) + ("Log" in name)
        is_exact = name in ("ReduceMax", "ReduceMin")
        case.check(y, functions[name](widen(x), **options), x.dtype, magnitude * (not is_exact))


@pytest.mark.parametrize("shape", [(70_000, 1), (20_000, 5)])
def test_long_sums_keep_their_bound(client, shape):
    case = OperatorCase(client)
    x = np.full(shape, 0.1, np.float32)
    node, sums = case.add_input(x, [0, 1]), widen(x).cumsum(0)
    case.check(case.graph.operator("ReduceSum", node, [0], keepdims=0), sums[-1], x.dtype, sums[-1])
    case.check(case.graph.operator("CumSum", node, 0), sums, x.dtype, sums)


@pytest.mark.parametrize(
    ("name", "dtype", "expected"),
    [
        ("ReduceSum", np.float32, 0),
        ("ReduceProd", np.int32, 1),
        ("ReduceLogSum", np.float32, -np.inf),
        ("ReduceLogSumExp", np.float16, -np.inf),
        ("ReduceMin", np.float32, np.inf),
        ("ReduceMin", np.int64, 2**63 - 1),
        ("ReduceMin", np.uint8, 255),
        ("ReduceMin", np.bool_, True),
        ("ReduceMax", np.int8, -128),
        ("ReduceMax", np.bool_, False),
    ],
)
def test_reduction_of_an_empty_set(client, name, dtype, expected):
    case = OperatorCase(client)
    y = case.graph.operator(name, case.add_input(np.zeros([2, 0], dtype)), [1])
    case.check(y, np.full([2, 1], expected, dtype))


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@pytest.mark.parametrize("name", ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceLogSumExp"])
def test_reductions_propagate_nan_and_infinity(client, name, order):
    case = OperatorCase(client)
    x = np.zeros([4, 45], np.float32)
    x[0, 3], x[1, 44], x[2, 9], x[3] = np.nan, np.nan, np.inf, -np.inf
    y = case.graph.operator(name, case.add_input(x, order), [1], keepdims=0)
    with np.errstate(divide="ignore"):
        case.check(y, FLOAT_REDUCTIONS[name](x, axis=1))


def test_scans(client):
    functions = {"CumSum": np.add, "CumProd": np.multiply, "LogCumSumExp": np.logaddexp}
    for case in generate_cases(client, 36):
        name = case.choose(list(functions))
        dtype = case.choose(FLOAT_TYPES if name == "LogCumSumExp" else NUMBER_TYPES)
        x, function = case.make_array(case.choose_shape(1, 3), dtype), functions[name]
        axis, node = int(np.argmax(x.shape)), case.add_input(x)
        if name == "LogCumSumExp":
            y = case.graph.operator(name, node, axis=axis)
            case.check(y, function.accumulate(widen(x), axis), dtype, 1)
            continue
        exclusive, reverse = case.choose([0, 1]), case.choose([0, 1])
        terms = np.moveaxis(widen(x), axis, 0)[:: 1 - 2 * reverse]
        if exclusive:
            terms = np.insert(terms[:-1], 0, function.identity, 0)
        expected, magnitude = (
            np.moveaxis(function.accumulate(values)[:: 1 - 2 * reverse], 0, axis)
            for values in (terms, abs(terms))
        )
        y = case.graph.operator(name, node, axis, exclusive=exclusive, reverse=reverse)
        case.check(y, expected, dtype, magnitude)


def test_global_pools(client):
    for case in generate_cases(client, 9):
        x, p = case.make_array(case.choose_shape(3, 5)), case.seed % 3 + 1
        node, options = case.add_input(x), {"axis": tuple(range(2, x.ndim)), "keepdims": True}
        case.check(case.graph.operator("GlobalMaxPool", node), x.max(**options))
        norm = (abs(widen(x)) ** p).sum(**options) ** (1 / p)
        case.check(case.graph.operator("GlobalLpPool", node, p=p), norm, x.dtype, norm)


def test_log_softmax_and_hardmax(client):
    for case in generate_cases(client, 15):
        x = case.make_array(case.choose_shape(), case.choose([np.float32, np.float16])) * 50
        axis, opset = int(case.random.integers(x.ndim)), case.choose([11, 13])
        rows, node = (
            widen(x).reshape(*x.shape[:axis], -1) if opset < 13 else widen(x),
            case.add_input(x),
        )
        expected = rows - np.logaddexp.reduce(rows, axis, keepdims=True)
        y = case.graph.operator("LogSoftmax", node, axis=axis, opset=opset)
        case.check(y, expected.reshape(x.shape), x.dtype, 1)
        is_best = np.indices(rows.shape)[axis] == rows.argmax(axis, keepdims=True)
        y = case.graph.operator("Hardmax", node, axis=axis, opset=opset)
        case.check(y, is_best.reshape(x.shape), x.dtype)


def test_layer_and_rms_normalization(client):
    for case in generate_cases(client, 18):
        x = case.make_array(case.choose_shape(), case.choose([np.float32, np.float16]))
        axis = int(case.random.integers(x.ndim))
        axes, node = tuple(range(axis, x.ndim)), case.add_input(x)
        scale, bias = (case.make_array(x.shape[case.choose([axis, 0]) :], x.dtype) for _ in "sb")
        scale_node = case.add_operand(scale)
        y, mean, factor = case.graph.operator(
            "LayerNormalization", node, scale_node, case.add_operand(bias), axis=axis, outputs=3
        )
        case.check(y, normalize(x, axes) * scale + bias, x.dtype, 3)
        case.check(mean, widen(x).mean(axes, keepdims=True), np.float32, 1)
        expected = 1 / np.sqrt(widen(x).var(axes, keepdims=True) + EPSILON)
        case.check(factor, expected, np.float32, expected)
        y = case.graph.operator("RMSNormalization", node, scale_node, axis=axis)
        case.check(y, normalize(x, axes, False) * scale, x.dtype, 1)


def test_normalizations_of_channels(client):
    for case in generate_cases(client, 18):
        group_count, dtype = case.choose([1, 2, 7]), case.choose([np.float32, np.float16])
        channel_count = group_count * case.choose([1, 3, 10])
        shape = [case.choose([1, 2]), channel_count, *case.choose([[300], [5, 4], [2, 3, 4]])]
        x = case.make_array(shape, dtype) + 3
        node = case.add_input(x, case.choose([[0, *range(2, x.ndim), 1], range(x.ndim), None]))
        parameters = [abs(case.make_array([channel_count], dtype)) + 1 for _ in range(4)]
        nodes = [case.add_operand(parameter) for parameter in parameters]
        scale, bias, mean, variance = (
            widen(parameter).reshape(-1, *[1] * (x.ndim - 2)) for parameter in parameters
        )
        y = case.graph.operator("GroupNormalization", node, *nodes[:2], num_groups=group_count)
        groups = normalize(x.reshape(shape[0], group_count, -1), 2).reshape(shape)
        case.check(y, groups * scale + bias, dtype, 3)
        y = case.graph.operator("InstanceNormalization", node, *nodes[:2])
        case.check(y, normalize(x, tuple(range(2, x.ndim))) * scale + bias, dtype, 3)
        y = case.graph.operator("BatchNormalization", node, *nodes)
        case.check(y, (x - mean) / np.sqrt(variance + EPSILON) * scale + bias, dtype, 3)

        size, squares = case.choose([1, 4, 5, 200]), widen(x) ** 2
        windows = [slice(max(i - (size - 1) // 2, 0), i + size // 2 + 1) for i in range(shape[1])]
        sums = np.stack([squares[:, window].sum(1) for window in windows], 1)
        y = case.graph.operator("LRN", node, size=size, alpha=0.5, bias=2.0)
        case.check(y, x / (2 + 0.5 / size * sums) ** 0.75, dtype, 1)
        y = case.graph.operator("MeanVarianceNormalization", node, axes=[0, 2])
        centered = x - widen(x).mean((0, 2), keepdims=True)
        deviation = centered.std((0, 2), keepdims=True)
        case.check(y, centered / (deviation + 1e-9), dtype, 1 + 1 / (deviation + 1e-9))


@pytest.mark.parametrize("p", [1, 2])
def test_lp_normalization_of_zeros_and_large_values(client, p):
    case = OperatorCase(client)
    x = case.make_array([3, 20]) * np.float32([[0], [1], [1e30]])
    norm = np.linalg.norm(widen(x), p, 1, keepdims=True)
    y = case.graph.operator("LpNormalization", case.add_input(x), p=p)
    case.check(y, x / np.where(norm, norm, 1), x.dtype, 1)


@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("is_centered", [True, False])
def test_decomposed_layer_norm_is_one_layer(client, axis, is_centered):
    case = OperatorCase(client)
    add_node, x = case.graph.node, case.make_array([2, 20, 3, 20])
    scale, bias = (case.make_array([20] + [1] * (3 - axis)) for _ in range(2))
    y = case.add_input(x, [0, 2, 3, 1] if axis == 1 else [0, 1, 2, 3])
    if is_centered:
        y = add_node("subtract", y, add_node("mean", y, [axis], keep_axes=True))
    square = case.graph.operator("Pow", y, 2.0) if is_centered else add_node("multiply", y, y)
    variance = add_node("mean", square, [axis], keep_axes=True)
    y = add_node("divide", y, add_node("sqrt", add_node("add", variance, EPSILON)))
    y = add_node("add", add_node("multiply", scale, y), bias)
    case.check(y, normalize(x, axis, is_centered) * scale + bias, x.dtype, 3)
    operations = [operation for operation in case.list_operations(y) if operation != "copy"]
    assert operations == ["layer_norm" if is_centered else "rms_norm"]


def test_decomposed_group_norm_does_not_transpose_channels_last_data(client):
    case = OperatorCase(client)
    add_node, x = case.graph.node, case.make_array([2, 12, 5, 6])
    inner, outer = ([case.make_array(shape) for _ in range(2)] for shape in ([4], [12, 1, 1]))
    y = add_node("reshape", case.add_input(x, [0, 2, 3, 1]), [2, 4, -1])
    y = add_node("reshape", case.graph.operator("InstanceNormalization", y, *inner), x.shape)
    y = add_node("add", add_node("multiply", y, outer[0]), outer[1])
    groups = normalize(x.reshape(2, 4, -1), 2) * inner[0][:, None] + inner[1][:, None]
    case.check(y, groups.reshape(x.shape) * outer[0] + outer[1], x.dtype, 3)
    assert "layer_norm" not in case.list_operations(y)
