"""Compares seeded random networks with float64, across fusion, views and in-place updates."""

import random

import pytest
from graph_builder import ACTIVATIONS, GraphBuilder
from raw_client import NEEDS_EMULATOR

MAX_ELEMENT_COUNT = 6000


class NetworkGenerator:
    """Appends random nodes, most of which consume the last node, as in real networks."""

    def __init__(self, builder, seed):
        self.builder, self.random = builder, random.Random(seed)
        self.choose, self.randint = self.random.choice, self.random.randint
        sizes = [self.randint(2, 7) for _ in range(self.choose([1, 2, 2, 2, 3]))]
        self.values = [builder.input(self.choose([1, 1, 2]), self.choose([1, 3, 8, 20]), *sizes)]

    def find_compatible_values(self, x, ignored_axis=None):
        def get_other_sizes(value):
            return [size for axis, size in enumerate(value.shape) if axis != ignored_axis]

        return [value for value in self.values if get_other_sizes(value) == get_other_sizes(x)]

    def choose_axis(self, x):
        return self.randint(0, len(x.shape) - 1)

    def append_conv(self, x):
        channels = self.choose([x.shape[1], x.shape[1], 1, 5, 16, 70])
        groups = self.choose([1, channels]) if channels == x.shape[1] else 1
        op, stride = self.choose([("conv", 1)] * 5 + [("conv", 2), ("deconv", 2)])
        return self.builder.conv(
            x, channels, self.choose([1, 3]), stride, groups, self.choose([0, 1]), op
        )

    def append_linear(self, x):
        order = [0, *range(2, len(x.shape)), 1]
        y = self.builder.linear(self.builder.transpose(x, order), self.choose([x.shape[1], 17]))
        return self.builder.transpose(y, [order.index(axis) for axis in range(len(order))])

    def append_add(self, x):
        return self.builder.binary(
            "add", *self.random.sample([x, self.choose(self.find_compatible_values(x))], 2)
        )

    def append_broadcast(self, x):
        shape = [self.choose([1, size]) for size in x.shape][self.randint(0, 2) :]
        kind = self.choose(["add", "add", "multiply", "subtract", "minimum", "maximum"])
        return self.builder.binary(kind, *self.random.sample([x, self.builder.constant(*shape)], 2))

    def append_divide(self, x):
        return self.builder.binary(
            "divide", x, self.builder.unary("exp", self.builder.unary("tanh", x))
        )

    def append_activation(self, x):
        return self.builder.activation(x, self.choose(ACTIVATIONS))

    def append_unary(self, x):
        return self.choose([self.builder.hard_sigmoid, lambda x: self.builder.unary("erf", x)])(x)

    def append_pool(self, x):
        flags = {"ceil_mode": self.choose([0, 1]), "count_padding": self.choose([0, 1])}
        size, pad = self.choose([(3, 1), (2, 1), (min(x.shape[2:]), 0)])
        dilation = self.choose([1, 2]) if min(x.shape[2:]) > 3 and pad else 1
        kind = self.choose(["max_pool", "average_pool"])
        return self.builder.pool(x, kind, size, self.randint(1, 3), pad, dilation, **flags)

    def append_resize(self, x):
        if self.choose([0, 1]):
            return self.builder.resize(x, [2 * size for size in x.shape[2:]], False, "asymmetric")
        sizes = [self.randint(1, 9) for _ in x.shape[2:]]
        return self.builder.resize(x, sizes, True, self.choose(["half_pixel", "align_corners"]))

    def append_mean(self, x):
        axes = self.random.sample(range(len(x.shape)), self.randint(1, len(x.shape)))
        return self.builder.binary("subtract", x, self.builder.mean(x, axes))

    def append_normalization(self, x):
        axis = self.choose_axis(x)
        if self.choose([0, 1]):
            return self.builder.softmax(x, axis)
        return self.builder.layer_norm(x, axis, x.shape[self.choose([axis, axis, -1, 0]) :])

    def append_concat(self, x):
        axis = self.choose([1, 1, self.choose_axis(x)])
        parts = [
            x,
            *self.random.choices(self.find_compatible_values(x, axis), k=self.randint(0, 3)),
        ]
        return self.builder.concat(self.random.sample(parts, len(parts)), axis)

    def append_slice(self, x):
        axis = self.choose_axis(x)
        start, step = self.randint(0, x.shape[axis] - 1), self.choose([1, 1, 2, -1, -3])
        return self.builder.slice(x, axis, start, 2**62 if step > 0 else -(2**62), step)

    def append_gather(self, x):
        axis = self.choose_axis(x)
        indices = self.random.choices(range(-x.shape[axis], x.shape[axis]), k=self.randint(1, 3))
        return self.builder.gather(x, indices, axis)

    def append_pad(self, x):
        pads = [[self.choose([0, 0, min(size - 1, 2)]) for _ in "ab"] for size in x.shape]
        return self.builder.pad(x, pads, self.choose(["constant", "reflect", "edge", "wrap"]))

    def append_rearrange(self, x):
        order = self.random.sample(range(len(x.shape)), len(x.shape))
        return self.builder.reshape(self.builder.transpose(x, order), x.shape)

    def append_random_node(self):
        common = [
            self.append_conv,
            self.append_add,
            self.append_activation,
            self.append_concat,
            self.append_broadcast,
        ]
        rare = [
            self.append_linear,
            self.append_divide,
            self.append_unary,
            self.append_pool,
            self.append_resize,
            self.append_mean,
        ]
        rare += [
            self.append_normalization,
            self.append_slice,
            self.append_gather,
            self.append_pad,
            self.append_rearrange,
        ]
        x = self.choose([self.values[-1]] * 3 + [self.choose(self.values)])
        y = self.choose(common * 3 + rare)(x)
        if y.array.size <= MAX_ELEMENT_COUNT:
            self.values.append(y)


def check_random_networks(client, seeds, **options):
    for seed in seeds:
        generator = NetworkGenerator(GraphBuilder(client, seed), seed)
        for _ in range(generator.randint(1, 30)):
            generator.append_random_node()
        try:
            extra_outputs = generator.random.choices(generator.values, k=seed % 4)
            generator.builder.check(generator.values[-1], *extra_outputs, **options)
        except Exception as error:
            raise AssertionError(f"the network of seed {seed}") from error
    assert client.get_status()["client_bytes"] == 0


@pytest.mark.parametrize(("first_seed", "isa"), [(0, ""), (1, "avx2"), (2, "generic")])
def test_random_networks_match_reference(start_daemon, connect_raw, first_seed, isa):
    client = connect_raw(start_daemon(env={"CONVD_ISA": isa}))
    check_random_networks(client, range(first_seed, 360, 3))


@NEEDS_EMULATOR
def test_random_networks_match_reference_on_emulator(start_daemon, connect_raw):
    check_random_networks(connect_raw(start_daemon(devices=["emulator"])), range(60))


@NEEDS_EMULATOR
def test_random_networks_are_merged_on_the_emulator(start_daemon, connect_raw):
    client = connect_raw(start_daemon(devices=["emulator"], env={"CONVD_EMULATOR": "large_card=1"}))
    # The first round only starts the compilation of the batch plans.
    check_random_networks(client, range(60, 75), concurrent_job_count=8, round_count=3)
    assert client.get_status()["jobs_merged"] > 0


def generate_chain(builder, choose):
    """Returns a chain of layers large enough for banded execution and wide enough to skip zeros."""
    x = builder.input(choose([1, 1, 2, 3]), choose([3, 16]), choose([9, 23, 30]), choose([14, 25]))
    values = [builder.conv(x, choose([24, 64, 100]))]
    for _ in range(8):
        x, kind = values[-1], choose(["wide", "dense", "depthwise", "pool", "scale", "add"])
        stride = choose([1, 1, 2]) if min(x.shape[2:]) > 8 else 1
        if kind == "wide":
            x = builder.conv(x, choose([24, 96, 136, 250]), 1, stride)
        elif kind == "dense":
            x = builder.conv(x, choose([16, 90]), 3, stride, dilation=choose([1, 1, 2]))
        elif kind == "depthwise":
            x = builder.conv(
                x, x.shape[1], choose([3, 5]), stride, x.shape[1], dilation=choose([1, 2])
            )
        elif kind == "pool":
            flags = {"ceil_mode": choose([False, True]), "count_padding": choose([False, True])}
            x = builder.pool(
                x, choose(["max_pool", "average_pool"]), 3, stride, choose([0, 1]), **flags
            )
        elif kind == "scale":
            x = builder.binary(
                "multiply", x, builder.constant(choose([1, x.shape[1]]), choose([1, x.shape[2]]), 1)
            )
        else:
            x = builder.binary(
                "add", x, choose([value for value in values if value.shape == x.shape])
            )
        values.append(
            builder.activation(x, choose(["relu", *ACTIVATIONS])) if choose([0, 1, 1]) else x
        )
        if min(x.shape[2:]) < 3:
            break
    return values[-1]


@pytest.mark.parametrize(("threads", "isa"), [(1, "generic"), (2, ""), (3, "avx2")])
def test_random_chains_match_reference(start_daemon, connect_raw, threads, isa):
    client = connect_raw(
        start_daemon("--threads", str(threads), devices=["cpu"], env={"CONVD_ISA": isa})
    )
    plans = []
    for seed in range(20 * threads, 20 * threads + 20):
        builder = GraphBuilder(client, seed)
        try:
            builder.check(
                builder.mean(generate_chain(builder, random.Random(seed).choice), [3]),
                concurrent_job_count=5,
            )
        except Exception as error:
            raise AssertionError(f"the chain of seed {seed}") from error
        plans += builder.plans
    assert sum(plan.startswith("bands") for plan in plans) >= 10


@pytest.mark.full
def test_many_random_networks_match_reference(start_daemon, connect_raw):
    check_random_networks(connect_raw(start_daemon()), range(1000, 6000))
