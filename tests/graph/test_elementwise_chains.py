"""Chains of elementwise nodes, which run as one layer."""

import random

import pytest
from graph_builder import ACTIVATIONS, GraphBuilder
from raw_client import NEEDS_EMULATOR


@pytest.fixture(params=["cpu", pytest.param("emulator", marks=NEEDS_EMULATOR)])
def raw_client(request, start_daemon, connect_raw):
    return connect_raw(start_daemon(devices=[request.param]))


def test_tanh_gelu_is_one_layer(raw_client):
    builder = GraphBuilder(raw_client)
    x = builder.input(3, 50)
    cube = builder.binary("multiply", builder.binary("multiply", x, x), x)
    y = builder.binary("add", x, builder.binary("multiply", 0.044715, cube))
    y = builder.binary("add", builder.unary("tanh", builder.binary("multiply", y, 0.7979)), 1.0)
    y = builder.binary("multiply", builder.binary("multiply", x, y), 0.5)
    assert len(builder.check(y)) == 1


def test_branches_that_rejoin_are_one_layer(raw_client):
    builder = GraphBuilder(raw_client)
    shared = builder.unary("tanh", builder.input(3, 50))
    y = builder.binary("subtract", shared, builder.unary("exp", shared))
    assert builder.check(y) == ["tanh+exp+subtract"]


def test_intermediate_with_two_reading_layers_is_stored(raw_client):
    builder = GraphBuilder(raw_client)
    shared = builder.unary("tanh", builder.input(3, 50))
    outputs = builder.unary("exp", shared), builder.unary("erf", shared)
    assert builder.check(*outputs) == ["tanh", "exp", "erf"]


def append_random_node(builder, generator, x, earlier_values):
    kind = generator.choice(["binary"] * 4 + ["activation", "unary"])
    if kind == "activation":
        return builder.activation(x, generator.choice(ACTIVATIONS))
    if kind == "unary":
        return builder.unary(generator.choice(["tanh", "erf"]), x)
    broadcast_shape = [generator.choice([1, size]) for size in x.shape]
    other = generator.choice(
        [0.75, builder.constant(), builder.constant(*broadcast_shape), *earlier_values]
    )
    function = generator.choice(["add", "add", "subtract", "multiply", "minimum", "maximum"])
    return builder.binary(function, *generator.sample([x, other], 2))


def test_random_chains_match_reference(raw_client):
    """Chains exceed the limits on instructions and operands, and reuse operands on either side."""
    node_count = layer_count = 0
    for seed in range(60):
        builder, generator = GraphBuilder(raw_client, seed), random.Random(seed)
        shape = generator.choice([(2, 8, 4), (3, 5, 7), (1, 2100)])
        inputs = [builder.input(*shape), builder.input(*shape)]
        y, length = inputs[0], generator.randint(2, 30)
        for _ in range(length):
            y = append_random_node(builder, generator, y, inputs)
        node_count += length
        layer_count += len(builder.check(y))
    assert layer_count < node_count / 3
