"""Results of graph nodes, operator fusion and copy elimination."""

import math

import numpy as np
import pytest
from graph_builder import GraphBuilder, Value, assert_close, make_graph_job
from raw_client import NEEDS_EMULATOR, RequestError, make_arena_operand, pb
from reference import compute_operator


@pytest.fixture(params=["tested", pytest.param("emulator", marks=NEEDS_EMULATOR)])
def builder(request, start_daemon, connect_raw, devices):
    selected_devices = devices if request.param == "tested" else ["emulator"]
    return GraphBuilder(connect_raw(start_daemon(devices=selected_devices)))


def test_residual_block_fuses_into_its_convolutions(builder):
    x = builder.activation(builder.conv(builder.input(1, 3, 9, 9), 8))
    y = builder.binary("add", builder.conv(x, 8, bias=False), builder.constant(8, 1, 1))
    builder.conv(y, 4)  # reaches no output, so it neither runs nor keeps y from being fused
    y = builder.activation(builder.binary("add", x, y))
    assert builder.check(y) == ["conv+relu", "conv+add+add+relu", "copy"]


def test_decomposed_activations_are_fused(builder):
    x = builder.conv(builder.input(1, 3, 5, 5), 8)
    x = builder.conv(builder.binary("multiply", x, builder.activation(x, "sigmoid")), 8)
    x = builder.conv(builder.binary("multiply", builder.hard_sigmoid(x), x), 8)
    gate = builder.binary(
        "add", builder.unary("erf", builder.binary("divide", x, math.sqrt(2))), 1.0
    )
    x = builder.conv(builder.binary("multiply", builder.binary("multiply", x, gate), 0.5), 8)
    x = builder.binary("multiply", builder.hard_sigmoid(x, 0.2), x)
    fused = ["conv+silu", "conv+hard_swish", "conv+gelu"]
    assert builder.check(x) == [*fused, "conv", "hard_sigmoid+multiply", "copy"]


def test_dense_block_concatenates_without_copies(builder):
    features = [builder.conv(builder.input(2, 3, 6, 6), 8)]
    for _ in range(3):
        x = builder.binary(
            "multiply", builder.concat(features), builder.constant(8 * len(features), 1, 1)
        )
        features.append(builder.conv(builder.activation(builder.binary("add", x, 0.5)), 8))
    layers = builder.check(builder.pool(builder.concat(features), "average_pool", 2, 2))
    assert layers == ["conv", *["multiply+add+relu", "conv"] * 3, "average_pool", "copy"]


def test_channels_last_block_needs_no_transposes(builder):
    x = builder.conv(builder.input(1, 3, 6, 6), 24)
    y = builder.linear(builder.layer_norm(builder.transpose(x, [0, 2, 3, 1]), 3, [24]), 24)
    y = builder.binary("add", builder.transpose(y, [0, 3, 1, 2]), x)
    layers = builder.check(builder.reshape(builder.mean(y, [2, 3]), [1, -1]))
    assert layers == ["conv", "layer_norm", "matmul+add+add", "mean"]


def test_intermediate_buffers_are_reused(builder):
    x = builder.input(1, 16, 32, 32)
    for _ in range(20):
        x = builder.node("softmax", x.array, x, axis=3)
    assert builder.describe(builder.create(x)).workspace_bytes == 2 * builder.inputs[0].nbytes


def test_shapes_are_inferred_for_each_input(builder):
    x = builder.input(1, 3, 4, 4, is_dynamic=True)
    shape = builder.node("shape", x.shape, x)
    half = builder.node("divide", 1, builder.gather(shape, 2), 2)
    pixels = builder.node(
        "unsqueeze", [1], builder.node("multiply", 1, half, builder.gather(shape, -1)), [0]
    )
    top = builder.node("slice", x.array, x, [0], builder.node("unsqueeze", [1], half, [0]), [2])
    target_shape = builder.concat([[0], [3], pixels], 0)
    graph = builder.create(builder.node("reshape", x.array, top, target_shape))
    # More shapes than the plan cache holds, and then the first again.
    for batch, height in [*[(n % 3, n) for n in range(2, 24)], (2, 2)]:
        image = builder.rng.standard_normal((batch, 3, height, 5), np.float32)
        expected = image[:, :, : height // 2].reshape(batch, 3, height // 2 * 5)
        np.testing.assert_array_equal(builder.client.run(make_graph_job(graph, image)), expected)


def test_split_squeeze_flatten_and_expand_match_reference(builder):
    x = builder.input(1, 7, 2, 3)
    uneven = builder.node("split", x.array[:, 6:], x, axis=1, part=2, parts=3)
    sized = builder.node("split", x.array[:, 2:], x, [2, 5], axis=-3, part=1)
    squeezed = builder.node("squeeze", uneven.array.squeeze(), uneven)
    flat = builder.node("flatten", sized.array.reshape(5, 6), sized, axis=2)
    twos = builder.node("expand", np.full((40, 2, 3), 2), 2.0, [40, 2, 3])
    builder.check(squeezed, flat, builder.binary("multiply", twos, squeezed))


@pytest.mark.parametrize("op", ["conv", "deconv"])
def test_same_lower_padding_matches_reference(builder, op):
    x, w = builder.input(1, 2, 4, 4), builder.constant(2, 2, 2, 2)
    y = compute_operator(op, x.array, w.array, padding=[(1, 0), (1, 0)])
    builder.check(builder.node(op, y, x, w, pad_same=True, pad_lower=True))


def test_nan_propagates_only_to_dependent_outputs(builder):
    x = builder.input(1, 20, 4, 4)
    x.array[0, 17, 0, 1] = builder.inputs[0][0, 17, 0, 1] = np.nan
    outputs = [
        builder.pool(x, "max_pool", 2, 2),
        builder.binary("minimum", 0.0, x),
        builder.softmax(x, 1),
    ]
    nearest = x.array.repeat(2, 2).repeat(2, 3)
    outputs.append(Value(builder.resize(x, [8, 8], False, "asymmetric").node, nearest))
    flat = builder.client.run(make_graph_job(builder.create(*outputs), *builder.inputs))
    expected = np.concatenate([output.array.ravel() for output in outputs])
    np.testing.assert_array_equal(np.isnan(flat), np.isnan(expected))


@pytest.mark.parametrize("shape", [(1, 1, 512, 512), (1, 2, 256, 512)])
def test_long_mean_keeps_precision(builder, shape):
    tenths = builder.node("expand", np.full(shape, 0.1), 0.1, shape)
    image = builder.conv(builder.binary("maximum", builder.input(1, 1, 1, 1), tenths), shape[1], 1)
    y = builder.mean(image, [2, 3])
    actual = builder.client.run(make_graph_job(builder.create(y), *builder.inputs))
    np.testing.assert_allclose(actual, y.array, rtol=2e-6)


def test_operands_may_be_strided_or_resident(builder):
    a, b = builder.input(2, 3, 4, 4), builder.input(2, 5, 4, 4)
    y = builder.binary("add", builder.conv(a, 5), b)
    client, graph = builder.client, builder.create(y)
    arena, memory = client.create_shared_arena(4096)
    memory[:96] = builder.inputs[0].transpose(0, 2, 3, 1).ravel()
    inputs = (
        make_arena_operand(arena, a.shape, strides=[48, 1, 12, 3]),
        {"tensor": client.upload(builder.inputs[1])},
    )
    client.call(
        run=make_graph_job(
            graph, *inputs, out=make_arena_operand(arena, y.shape, 1024, strides=[160, 32, 8, 2])
        )
    )
    assert_close(memory[256:576:2].reshape(y.shape), y.array)
    assert not memory[257:576:2].any()
    resident = client.call(run=make_graph_job(graph, *inputs, resident=True)).results[0].out.tensor
    assert_close(client.download(resident), y.array)


def test_layers_are_timed(builder):
    y = builder.softmax(builder.conv(builder.input(1, 3, 8, 8), 4), 1)
    layers = builder.describe(builder.create(y), timed=True).layers
    assert [layer.multiply_adds for layer in layers] == [64 * 4 * 27, 0, 0]
    assert all(layer.measured_ns > 0 for layer in layers)


@NEEDS_EMULATOR
def test_constants_are_copied_to_other_devices(start_daemon, connect_raw):
    builder = GraphBuilder(connect_raw(start_daemon(devices=["cpu", "emulator"])))
    y = builder.conv(builder.conv(builder.input(1, 3, 6, 6), 32), 32)
    graph = builder.create(y)
    for device in builder.client.call(hello={}).welcome.devices:
        assert_close(
            builder.client.run(make_graph_job(graph, *builder.inputs, options={"device": device})),
            y.array,
        )


INVALID_GRAPHS = {
    "is not an earlier node": lambda builder, x: builder.node("tanh", 0, Value(7, x.array)),
    "has 1 inputs, but takes from 2 to 2": lambda builder, x: builder.node("add", 0, x),
    "holds 8 bytes, but needs 16": lambda builder, x: builder.node(
        "numbers", 0, numbers=[1], shape=[2]
    ),
    "65 numbers; the limit is 64": lambda builder, x: builder.value([0] * 65),
    "257 inputs; the limit is 256": lambda builder, x: [builder.input(1) for _ in range(256)][-1],
    "without control characters": lambda builder, x: builder.node("tanh", 0, x, name="\x1b[2J"),
    'conv "stem": x has 3 channels': lambda builder, x: builder.node(
        "conv", 0, x, builder.constant(2, 2, 1, 1), name="stem"
    ),
    "do not broadcast": lambda builder, x: builder.node("add", 0, x, [1, 2, 3]),
    "cannot become": lambda builder, x: builder.node("reshape", 0, x, [5, -1]),
    "must be an integer": lambda builder, x: builder.node("reshape", 0, x, x),
    "axis is 4, but must be from -4 to 3": lambda builder, x: builder.node("softmax", 0, x, axis=4),
    "contains axis 1 twice": lambda builder, x: builder.node("transpose", 0, x, [0, 1, 1, 2]),
    "is 0, but must be nonzero": lambda builder, x: builder.node("slice", 0, x, [0], [1], [0], [0]),
    "index is 3, but the axis has size 3": lambda builder, x: builder.node(
        "gather", 0, x, [3], axis=1
    ),
    "crop more than the 4 elements of axis 3": lambda builder, x: builder.node(
        "pad", 0, x, [-5, 0], None, [3]
    ),
    "the window spans 5": lambda builder, x: builder.node("max_pool", 0, x, window=[5]),
    "size from 4 to 0": lambda builder, x: builder.node("resize", 0, x, [1.0, 1, 1, 0.1]),
    r"limit of 2\^40": lambda builder, x: builder.node("expand", 0, x, [1 << 40, 3, 4, 4]),
    "32769 nodes; the limit is 32768": lambda builder, x: [
        builder.node("tanh", 0, x) for _ in range(32768)
    ][-1],
}


@pytest.mark.parametrize("message", INVALID_GRAPHS)
def test_invalid_graph_is_reported(daemon, connect_raw, message):
    builder = GraphBuilder(connect_raw(daemon))
    y = INVALID_GRAPHS[message](builder, builder.input(1, 3, 4, 4))
    with pytest.raises(RequestError, match=f"invalid_argument: .*{message}"):
        builder.client.run(make_graph_job(builder.create(y), builder.inputs[0]))
    builder.client.assert_serving()


def test_mutated_graphs_are_run_or_rejected(start_daemon, connect_raw):
    client = connect_raw(start_daemon(config="[defaults]\nmemory = 64M\n"))
    rng, outcomes = np.random.default_rng(0), set()
    edge_values = [-(2**63), -5, -2, -1, 0, 0, 1, 1, 2, 2, 3, 4, 2**20, 2**40, 2**63 - 1]
    for _ in range(1500):
        builder = GraphBuilder(client)
        values = [builder.input(2, 3, 4, 4), builder.constant(3, 3, 1, 1), builder.constant(0, 3)]
        values += [builder.value(rng.choice(edge_values[3:12], size)) for size in (1, 1, 4, 8)]
        values += [builder.value(rng.choice(edge_values, size)) for size in (1, 4)]
        inputs = [values[0 if rng.random() < 0.7 else rng.integers(9)]]
        inputs += [values[index] for index in rng.integers(9, size=rng.choice([0, 1, 1, 2, 3]))]
        fields = {
            name: [rng.choice(edge_values)]
            for name in ("stride", "window", "pad_before")
            if rng.random() < 0.2
        }
        kind = pb.NodeKind.Name(rng.integers(4, 42)).removeprefix("NODE_")
        y = builder.node(
            kind, 0, *inputs, axis=rng.integers(-3, 4), pad_mode=rng.integers(4), **fields
        )
        try:
            graph = builder.create(y)
            client.call(run=make_graph_job(graph, *builder.inputs))
            client.call(release=[graph])
            outcomes.add("ok")
        except RequestError as error:
            outcomes.add(error.code)
    assert outcomes - {"quota_exceeded"} == {"ok", "invalid_argument"}
