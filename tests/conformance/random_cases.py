"""Generates seeded random test cases that cover the whole interface."""

import math
import random
from dataclasses import replace

from job_case import FLOATS, VIEWS, JobCase

FLOAT_ACTIVATIONS = (
    "relu",
    ("clamp", -0.5, 1.25),
    "leaky_relu",
    ("leaky_relu", 0.3),
    "sigmoid",
    "silu",
    "hard_swish",
    "gelu",
)
INTEGER_ACTIVATIONS = ("relu", ("clamp", -3000, 5000))
MAX_SIZE_BY_AXIS_COUNT = {1: 70, 2: 20, 3: 7}


def generate_layer(rng, op, blocked=False):
    """Returns a valid convolution or deconvolution. With `blocked`, channel counts are multiples
    of 4."""
    axes, transposed = rng.choice([1, 2, 2, 2, 3]), op.startswith("deconv")
    if rng.random() < 0.25:
        groups, inputs, outputs = rng.choice([1, 2, 3, 4, 5, 8, 17, 20]), 1, rng.choice([1, 1, 2])
        groups *= 4 if blocked else 1
    else:
        groups = rng.choice([1, 1, 1, 2, 3])
        counts = [4, 8, 12, 20, 32] if blocked else [1, 2, 3, 5, 8, 16, 17, 24, 33]
        inputs, outputs = rng.choice(counts), rng.choice(counts)

    # Half of the layers have the regular geometry that the fast solvers support.
    def choose_per_axis(regular_values, all_values):
        return (
            [rng.choice(regular_values)] * axes if is_regular else rng.choices(all_values, k=axes)
        )

    is_regular = rng.random() < 0.5
    taps = choose_per_axis([1, 3, 3, 5], [1, 2, 3, 4, 5] if axes < 3 else [1, 2, 3])
    stride, dilation = (
        choose_per_axis([1, 1, 2], [1, 2, 3]),
        choose_per_axis([1, 1, 1, 2], [1, 1, 2, 3]),
    )
    pairs = [(rng.randint(0, k), rng.randint(0, k)) for k in taps]
    padding = rng.choice(["same", "valid", 1, [before for before, _ in pairs], pairs])
    output_padding = [rng.randrange(max(pair)) for pair in zip(stride, dilation, strict=True)]
    w = (groups * inputs, outputs, *taps) if transposed else (groups * outputs, inputs, *taps)
    sizes = [rng.randint(1, MAX_SIZE_BY_AXIS_COUNT[axes]) for _ in taps]
    while True:
        x = (rng.choice([1, 1, 2, 3]), groups * inputs, *sizes)
        test_case = JobCase(
            op, x, w, stride, dilation, padding, output_padding if transposed else None, groups
        )
        if min(test_case.y) > 0:
            return test_case
        sizes = [size + (out < 1) for size, out in zip(sizes, test_case.y[2:], strict=True)]


def generate_matmul(rng):
    rows, inner, columns = rng.choices([1, 2, 5, 7, 16, 17, 31, 48, 65, 130], k=3)
    batch = rng.choices([1, 2, 3], k=rng.choice([0, 0, 1, 2, 3]))
    a_batch, b_batch = (
        [rng.choice([size, size, 1]) for size in batch[rng.randint(0, 1) :]] for _ in "ab"
    )
    a = (inner,) if rng.random() < 0.1 else (*a_batch, rows, inner)
    b = (inner,) if rng.random() < 0.1 else (*b_batch, inner, columns)
    return JobCase("matmul", a, b)


def randomize_filter_layout(rng, test_case):
    filters, inputs = test_case.w[:2]
    channel_wise = inputs == 1 and filters == test_case.groups and filters % 4 == 0
    dense = inputs % 4 == 0 and filters // test_case.groups % 4 == 0
    blocked = ["blocked4"] * 2 if channel_wise or dense else []
    return replace(test_case, filter_layout=rng.choice([None, "oihw", "ohwi", "hwio", *blocked]))


def randomize_types_and_epilogue(rng, test_case):
    integers = ["i8"] * 2 if test_case.op in ("conv", "matmul") else []
    dtype = rng.choice(["f32", "f32", *FLOATS, *integers])
    out_dtype = rng.choice([None, "i16"] if dtype == "i8" else [None, None, "f32"])
    test_case = replace(test_case, dtype=dtype, out_dtype=out_dtype)
    if "backward" in test_case.op:
        return test_case
    activations = INTEGER_ACTIVATIONS if dtype == "i8" else FLOAT_ACTIVATIONS
    return replace(
        test_case,
        bias=rng.random() < 0.5 and len(test_case.w) > 1,
        residual=rng.random() < 0.3,
        activation=rng.choice(activations) if rng.random() < 0.5 else None,
    )


def randomize_placement(rng, test_case):
    views = ["dense"] * 6 + list(VIEWS)
    # A strided view doubles every axis of its buffer, which is too large for blocked layouts.
    views = [view for view in views if view != "strided" or math.prod(test_case.x) < 2000]
    destination = rng.choice(["new", "new", "out", "resident"])
    has_activation_output = test_case.op != "matmul" and test_case.roles[2] in ("x", "y")
    out_layouts = [None, None, None, "nchw", "nhwc", *["any"] * 3 * (destination == "resident")]
    return replace(
        test_case,
        view=rng.choice(views),
        w_view=rng.choice(
            [view for view in views if view != "strided" or len(test_case.w or ()) < 5]
        ),
        memory=rng.choice(["private", "shared", "resident"]),
        out=rng.choice(views) if destination == "out" else None,
        resident=destination == "resident",
        out_layout=rng.choice(out_layouts) if has_activation_output else None,
        submit=rng.random() < 0.2,
        options=rng.choice(
            [None, None, {"direct": True}, {"priority": 5, "deadline": 600}, {"max_workspace": 0}]
        ),
    )


def generate_case(op, seed):
    rng = random.Random(f"{op} {seed}")
    layout = rng.choice([None, "nchw", "nhwc", "nhwc", "nchw4"])
    if op == "matmul":
        test_case = generate_matmul(rng)
    elif op == "bias_backward":
        test_case = JobCase(op, generate_layer(rng, "conv", layout == "nchw4").x, layout=layout)
    else:
        test_case = replace(generate_layer(rng, op, layout == "nchw4"), layout=layout)
        test_case = randomize_filter_layout(rng, test_case)
    return replace(
        randomize_placement(rng, randomize_types_and_epilogue(rng, test_case)), seed=seed
    )
