"""Checks the operators that are lowered to several primitives, on seeded random cases."""

import convd
import numpy as np
import pytest
from daemon_process import Daemon
from onnx_builder import evaluate_model, make_model, make_node
from raw_client import NEEDS_EMULATOR


@pytest.fixture(scope="module", params=["tested", pytest.param("emulator", marks=NEEDS_EMULATOR)])
def device_client(request, daemon):
    if request.param == "tested":
        with daemon.connect() as client:
            yield client
    else:
        with Daemon(devices=["emulator"]) as emulated, emulated.connect() as client:
            yield client


def run_operator(client, name, inputs, constants=(), **attributes):
    """Runs one operator on the run-time `inputs`, which precede its `constants`."""
    graph = convd.Graph()
    nodes = [graph.input(x.shape, dtype=x.dtype) for x in inputs]
    model = client.load_graph(graph, graph.operator(name, *nodes, *constants, **attributes))
    result = model(*inputs)
    model.free()
    return result


def evaluate_operator(name, inputs, constants=(), **attributes):
    named_inputs = {f"x{i}": x.shape for i, x in enumerate(inputs)}
    names = ["" if value is None else f"c{i}" for i, value in enumerate(constants)]
    node = make_node(name, [*named_inputs, *names], ["y"], **attributes)
    values = {key: value for key, value in zip(names, constants, strict=True) if key}
    return evaluate_model(make_model([node], named_inputs, constants=values), *inputs)[0]


def test_resize_matches_reference(device_client):
    rng = np.random.default_rng(0)
    coordinate_modes = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"]
    coordinate_modes += ["align_corners", "asymmetric", "tf_crop_and_resize"]
    for _ in range(60):
        x = rng.standard_normal(rng.integers(2, 8, rng.integers(1, 5)), np.float32)
        sizes = np.where(rng.random(x.ndim) < 0.4, x.shape, rng.integers(1, 12, x.ndim))
        attributes = {
            "mode": str(rng.choice(["linear", "cubic"])),
            "coordinate_transformation_mode": str(rng.choice(coordinate_modes)),
            "antialias": int(rng.integers(2)),
            "exclude_outside": int(rng.integers(2)),
            "extrapolation_value": 7.0,
        }
        roi = np.repeat(np.float32([-0.13, 0.93]), x.ndim)
        actual = run_operator(device_client, "Resize", [x], [roi, None, sizes], **attributes)
        expected = evaluate_operator("Resize", [x], [roi, None, sizes], **attributes)
        np.testing.assert_allclose(actual, expected, atol=2e-5, err_msg=f"{attributes} {sizes}")


def test_nearest_resize_keeps_integers(device_client):
    x = np.arange(6, dtype=np.int64).reshape(2, 3) + (1 << 60)
    actual = run_operator(device_client, "Resize", [x], [None, np.float32([2, 3])])
    np.testing.assert_array_equal(actual, x.repeat(2, 0).repeat(3, 1))


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample_matches_reference(device_client, mode, padding_mode):
    rng = np.random.default_rng(1)
    x = rng.standard_normal((2, 3, 4, 5), np.float32)
    # Outside the image, ONNX's reference clamps a cubic coordinate, and not only its taps as
    # PyTorch and ONNX Runtime do.
    extent = 1 if (mode, padding_mode) == ("cubic", "border") else 2.5
    grid = rng.uniform(-extent, extent, (2, 3, 4, 2)).astype(np.float32)
    for align_corners in (0, 1):
        attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        actual = run_operator(device_client, "GridSample", [x, grid], **attributes)
        expected = evaluate_operator("GridSample", [x, grid], **attributes)
        np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_non_finite_grid_reaches_only_its_own_output(device_client):
    grid = np.float32([[[[np.nan, 0], [np.inf, -np.inf], [1e30, 0], [0, 0]]]])
    actual = run_operator(device_client, "GridSample", [np.ones((1, 1, 3, 3), np.float32), grid])
    assert actual[0, 0, 0, 2:].tolist() == [0, 1]


EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 6, 5)],
    "...ii->...i": [(3, 4, 4)],
    "ii": [(4, 4)],
    "ba": [(2, 3)],
    "i,j": [(3,), (4,)],
    "ab,bc,cd->da": [(2, 3), (3, 4), (4, 5)],
    "...ij, ...jk": [(1, 2, 3), (4, 2, 3, 5)],
    "abc,cB->B": [(2, 3, 4), (4, 5)],
    ",i->i": [(), (3,)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum_matches_numpy(device_client, equation):
    rng = np.random.default_rng(2)
    inputs = [np.asarray(rng.standard_normal(shape), np.float32) for shape in EQUATIONS[equation]]
    actual = run_operator(device_client, "Einsum", inputs, equation=equation)
    np.testing.assert_allclose(actual, np.einsum(equation, *inputs), atol=1e-5, strict=True)


@pytest.mark.parametrize("equation", ["i", "ij,j", "ij->k", "ij->ii", "i?", "ii", "ij-"])
def test_invalid_equation_is_rejected(local_client, equation):
    with pytest.raises(convd.Error, match="Einsum"):
        run_operator(local_client, "Einsum", [np.ones((2, 3), np.float32)], equation=equation)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_padding_may_repeat_its_axis(device_client, mode):
    x = np.arange(6, dtype=np.int64).reshape(2, 3)
    graph = convd.Graph()
    padded = graph.node("pad", graph.input(x.shape, dtype=x.dtype), [5, 11, 1, 8], pad_mode=mode)
    actual = device_client.load_graph(graph, padded)(x)
    np.testing.assert_array_equal(actual, np.pad(x, [(5, 1), (11, 8)], mode))


def test_tile_takes_the_maximum_rank(device_client):
    x, repeats = np.arange(48, dtype=np.int32).reshape(2, 1, 3, 1, 2, 2, 1, 2), [2, 1, 2, 3] * 2
    actual = run_operator(device_client, "Tile", [x], [np.array(repeats)])
    np.testing.assert_array_equal(actual, np.tile(x, repeats))


def make_quantized(rng, dtype, *shape):
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max + 1, shape), dtype)


def test_integer_convolution_is_exact(device_client):
    rng = np.random.default_rng(3)
    for _ in range(12):
        x_type, w_type = (rng.choice([np.int8, np.uint8]) for _ in range(2))
        groups, stride, padding = (int(rng.integers(1, 3)) for _ in range(3))
        x, w = make_quantized(rng, x_type, 2, 4, 7, 6), make_quantized(rng, w_type, 6, 4, 3, 2)
        w = w[:, : 4 // groups].copy()
        x_zero, w_zero = make_quantized(rng, x_type), make_quantized(rng, w_type, 6)
        graph = convd.Graph()
        inputs = [graph.input(x.shape, dtype=x_type), w, None, graph.input((), dtype=x_type)]
        geometry = {"groups": groups, "stride": stride, "padding": padding}
        model = device_client.load_graph(graph, graph.node("conv", *inputs, w_zero, **geometry))
        # Whole numbers from -255 to 255 have exact float32 results.
        centered = x - np.float32(x_zero), w - np.float32(w_zero).reshape(-1, 1, 1, 1)
        expected = device_client.conv(*centered, **geometry).astype(np.int32)
        np.testing.assert_array_equal(model(x, x_zero), expected, strict=True)


@pytest.mark.parametrize("w_zero", [0, 5])
def test_dequantized_matmul_runs_in_int8(device_client, w_zero):
    rng = np.random.default_rng(4)
    x, w = make_quantized(rng, np.uint8, 2, 5, 40), make_quantized(rng, np.int8, 40, 30)
    w_scale, w_zeros = rng.uniform(0.01, 0.02, 30).astype(np.float32), np.full(30, w_zero, np.int8)
    graph = convd.Graph()
    quantization = np.array(0.5, np.float32), np.array(100, np.uint8)
    a = graph.operator("DequantizeLinear", graph.input(x.shape, dtype=x.dtype), *quantization)
    b = graph.operator("DequantizeLinear", w, w_scale, w_zeros, axis=1)
    model = device_client.load_graph(graph, graph.node("matmul", a, b))
    sums = (x.astype(np.int32) - 100) @ (w.astype(np.int32) - w_zero)
    # Only integer sums give exactly one rounding of the scaled product.
    np.testing.assert_array_equal(model(x), sums.astype(np.float32) * (w_scale * np.float32(0.5)))


def test_derived_weights_are_computed_once_for_all_shapes(start_daemon):
    w = np.random.default_rng(5).standard_normal((512, 512)).astype(np.float16)
    graph = convd.Graph()
    derived = graph.node("multiply", graph.node("cast", w, dtype="float32"), 0.5)
    with start_daemon().connect() as client:
        model = client.load_graph(graph, graph.node("matmul", graph.input([-1, 512]), derived))
        memory_bytes = []
        for row_count in range(40, 48):
            x = np.eye(row_count, 512, dtype=np.float32)
            np.testing.assert_array_equal(model(x), w[:row_count].astype(np.float32) * 0.5)
            memory_bytes.append(client.status()["client_bytes"])
        assert [layer["operation"] for layer in model.explain(x)] == ["matmul"]
    assert memory_bytes[-1] - memory_bytes[0] < 4 * w.size
