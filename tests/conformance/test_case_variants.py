"""Parametrized variants of each defect category in cases.jsonl."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from job_case import CONVOLUTIONS, FLOATS, VIEWS, JobCase

LAYOUTS = ("nchw", "nhwc")


def check_all(client, test_cases):
    test_cases = list(test_cases)
    assert test_cases
    for seed, test_case in enumerate(test_cases):
        replace(test_case, seed=seed).check(client)


def make_layer_case(op, batch, inputs, outputs, sizes, taps, groups=1, **fields):
    """Returns a test case. `inputs` and `outputs` are the channel counts of one group."""
    w = (groups * inputs, outputs) if op.startswith("deconv") else (groups * outputs, inputs)
    return JobCase(op, (batch, groups * inputs, *sizes), (*w, *taps), groups=groups, **fields)


def make_override(role, at, value):
    return {"in": role, "at": at, "value": value}


@pytest.mark.parametrize("dtype", ["f32", "i8"])
@pytest.mark.parametrize("groups", [1, 8])
def test_borders_match_reference(local_client, dtype, groups):
    """Filters larger than the image, padding larger than the filter, and uneven padding."""
    test_cases = (
        make_layer_case(
            "conv",
            1,
            8 // groups,
            8 // groups,
            (size, size + 1),
            (taps, taps),
            groups,
            stride=stride,
            padding=[pad, pad[::-1]],
            dtype=dtype,
            layout=LAYOUTS[(size + taps) % 2],
            bias=True,
        )
        for size, taps, stride, pad in product(
            [1, 2, 14], [1, 2, 3, 5], [1, 2], [(0, 1), (1, 1), (2, 2), (6, 0)]
        )
    )
    check_all(local_client, (test_case for test_case in test_cases if min(test_case.y) > 0))


@pytest.mark.parametrize("op", CONVOLUTIONS[1:])
def test_strided_gradients_and_deconvolution_match_reference(local_client, op):
    """Unused input at the far edge, size-1 axes, and strides and dilations that share factors."""
    test_cases = (
        make_layer_case(
            op,
            2,
            5,
            17,
            (size, 6),
            (taps, 2),
            stride=(stride, 2),
            dilation=(dilation, 1),
            padding=[(taps // 2, 0), (0, 1)],
            output_padding=(max(stride, dilation) - 1, 0) if op.startswith("deconv") else None,
            out="dense",
        )
        for size, taps, stride, dilation in product([1, 2, 10], [1, 3], [2, 3, 4], [1, 2, 3])
    )
    check_all(local_client, (test_case for test_case in test_cases if min(test_case.y) > 0))


@pytest.mark.parametrize("view", VIEWS)
def test_non_contiguous_views_match_reference(client, view):
    base_cases = [
        make_layer_case("conv", 2, 16, 16, (9, 9), (3, 3), bias=True, residual=True),
        make_layer_case("conv", 1, 1, 24, (7, 9), (3, 3), padding=1, layout="nhwc"),
        make_layer_case("conv", 1, 1, 1, (1, 9), (3, 3), 16, padding=1, dtype="f16"),
        make_layer_case("conv", 1, 8, 8, (1, 1), (1, 1), dtype="i8"),
        make_layer_case("deconv", 1, 3, 4, (5,), (4,), stride=2),
        make_layer_case("conv_backward_filter", 2, 3, 4, (6, 5), (3, 2)),
        JobCase("matmul", (1, 96), (96, 20)),
        JobCase("matmul", (2, 17, 1), (2, 1, 9)),
    ]
    check_all(
        client,
        (
            replace(base_case, view=view, w_view=view, out=view, memory=memory)
            for base_case, memory in product(base_cases, ["private", "shared"])
        ),
    )


@pytest.mark.parametrize("shared", [False, True])
def test_broadcast_and_overlapping_operands_match_reference(client, shared):
    signal = client.empty(40) if shared else np.empty(40, np.float32)
    signal[:] = np.arange(40) % 7
    windows = np.lib.stride_tricks.sliding_window_view(signal, 8)
    for a, b in [
        (windows, windows.T),
        (windows[::-3], np.broadcast_to(signal[:5], (8, 5))),
        (np.broadcast_to(signal[3], (2, 4, 8)), windows[:8]),
    ]:
        np.testing.assert_array_equal(client.matmul(a, b), a @ b)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("out_dtype", [None, "f32"])
def test_half_types_sum_in_float32(local_client, dtype, out_dtype):
    ones = {"fill": {"x": 1, "w": 1, "y": 1}, "dtype": dtype, "out_dtype": out_dtype}
    check_all(
        local_client,
        [
            *(
                make_layer_case(op, 1, 300, 300, (3, 3), (3, 3), **ones)
                for op in ("conv", "deconv_backward_data")
            ),
            make_layer_case("conv_backward_filter", 3, 2, 2, (41, 41), (3, 3), **ones),
            make_layer_case("conv", 1, 1, 1, (2600,), (2501,), **ones),
            JobCase("bias_backward", (3, 2, 41, 41), **ones),
            *(JobCase("matmul", (rows, 5001), (5001, 17), **ones) for rows in (1, 16)),
            *(
                JobCase(
                    "matmul",
                    (4, 4096),
                    (4096, 8),
                    dtype=dtype,
                    out_dtype=out_dtype,
                    fill={"x": 1 / 32, "w": 1},
                    poke=[make_override("x", (0, 0), 32768), make_override("x", (0, last), -32768)],
                )
                for last in (300, 2048, 4095)
            ),
        ],
    )


@pytest.mark.parametrize("out_dtype", ["i32", "i16"])
def test_extreme_int8_values_are_exact(local_client, out_dtype):
    base_cases = [
        *(
            JobCase("matmul", (rows, inner), (inner, 17))
            for rows, inner in [(1, 2), (5, 65), (16, 1027)]
        ),
        *(
            make_layer_case("conv", 1, 33, 9, (6, 6), (3, 3), layout=layout, padding=1)
            for layout in LAYOUTS
        ),
        *(
            make_layer_case(
                "conv",
                1,
                1,
                1,
                (9, 21),
                (taps, taps),
                8,
                stride=stride,
                padding=taps // 2,
                layout="nchw4",
                filter_layout="blocked4",
                bias=stride == 1,
            )
            for taps, stride in product([2, 3, 5], [1, 2])
        ),
    ]
    check_all(
        local_client,
        (
            replace(base_case, dtype="i8", out_dtype=out_dtype, fill={"x": x, "w": w})
            for base_case, (x, w) in product(
                base_cases, [(127, 127), (-128, -128), (-128, 127), (127, -128)]
            )
        ),
    )


def test_int16_sums_wrap(client):
    x = np.full((1, 1, 3, 3), 127, np.int8)
    assert client.conv(x, x, out_dtype=np.int16).item() == 14089


def test_zero_sum_filter_on_flat_image_stays_within_bounds(local_client):
    laplacian = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]])
    make_layer_case("conv", 1, 32, 32, (18, 18), (3, 3), fill={"x": 1000.5, "w": laplacian}).check(
        local_client
    )


@pytest.mark.parametrize("op", CONVOLUTIONS[:4])
def test_channel_tails_match_reference(local_client, op):
    """Channel counts on either side of each vector width, dense, grouped and depthwise."""
    counts = [1, 3, 7, 9, 15, 17, 31, 33]
    channels = [
        *((inputs, counts[index - 5], 1) for index, inputs in enumerate(counts)),
        *((1, 1, groups) for groups in counts[1:]),
        (1, 2, 10), (3, 8, 2), (3, 16, 2), (4, 4, 5), (8, 8, 3), (17, 2, 3),
    ]  # fmt: skip
    check_all(
        local_client,
        (
            make_layer_case(
                op,
                2,
                inputs,
                outputs,
                (7, 9),
                (3, 3),
                groups,
                stride=stride,
                padding=1,
                layout=layout,
                memory="shared",
            )
            for (inputs, outputs, groups), (stride, layout) in product(
                channels, [(1, "nchw"), (1, "nhwc"), (2, "nhwc")]
            )
        ),
    )


@pytest.mark.parametrize("value", ["nan", "inf", "-inf"])
def test_non_finite_values_reach_only_their_own_outputs(local_client, value):
    base_cases = [
        (make_layer_case("conv", 1, 32, 32, (24, 24), (3, 3), padding=1), (0, 5, 11, 12)),
        (
            make_layer_case(
                "conv",
                2,
                32,
                32,
                (14, 14),
                (3, 3),
                padding=1,
                layout="nhwc",
                memory="resident",
                activation="relu",
            ),
            (1, 31, 13, 0),
        ),
        (make_layer_case("conv", 1, 16, 16, (20, 20), (3, 3), dilation=2, padding=2), (0, 0, 7, 7)),
        (make_layer_case("conv", 1, 16, 16, (6, 8, 8), (3, 3, 3), padding=1), (0, 3, 2, 4, 4)),
        (make_layer_case("conv", 1, 3, 16, (20, 20), (7, 7), stride=2, padding=3), (0, 2, 9, 9)),
        (
            make_layer_case("conv", 1, 4, 4, (12, 12), (3, 3), 8, padding=1, layout="nhwc"),
            (0, 9, 5, 5),
        ),
        *(
            (
                make_layer_case(
                    "conv", 1, 1, 1, (16, 16), (taps, taps), 19, padding="same", layout=layout
                ),
                (0, 17, 8, 15),
            )
            for taps, layout in product([3, 7], LAYOUTS)
        ),
        (make_layer_case("conv", 1, 1, 2, (3000,), (257,)), (0, 0, 1500)),
        (make_layer_case("deconv", 1, 16, 16, (9, 9), (4, 4), stride=2, padding=1), (0, 3, 4, 4)),
        (make_layer_case("deconv", 1, 8, 8, (9, 9), (3, 3), stride=2), (0, 3, 4, 4)),
        (
            make_layer_case("conv_backward_data", 1, 32, 32, (16, 16), (3, 3), padding=1),
            (0, 1, 8, 8),
        ),
        (make_layer_case("conv_backward_filter", 2, 32, 32, (18, 18), (3, 3)), (1, 7, 0, 17)),
        *((JobCase("matmul", (40, 35), (35, 48), dtype=dtype), (1, 0)) for dtype in FLOATS),
    ]
    check_all(
        local_client,
        (
            replace(base_case, poke=[make_override(base_case.roles[0], at, value)])
            for base_case, at in base_cases
        ),
    )
    check_all(
        local_client,
        [
            make_layer_case(
                "conv", 1, 32, 32, (18, 18), (3, 3), poke=[make_override("w", (3, 4, 0, 2), value)]
            ),
            JobCase("matmul", (24, 33), (33, 17), poke=[make_override("w", (32, 16), value)]),
        ],
    )


@pytest.mark.parametrize(
    "activation", ["relu", ("clamp", 0, 6), "leaky_relu", "sigmoid", "silu", "hard_swish", "gelu"]
)
def test_activations_propagate_nan(local_client, activation):
    JobCase(
        "matmul", (9, 8), (8, 33), activation=activation, poke=[make_override("x", (4, 0), "nan")]
    ).check(local_client)


@pytest.mark.parametrize("out", [None, "pitched"])
def test_empty_batches_and_sums_match_reference(client, out):
    """The output array is initialized to NaN, so an unwritten element is detected."""
    check_all(
        client,
        (
            replace(base_case, out=out, memory=memory)
            for memory in ("shared", "resident")
            for base_case in [
                *(
                    make_layer_case(op, 0, 4, 6, (9, 7), (3, 3), layout=layout)
                    for op, layout in product(CONVOLUTIONS, LAYOUTS)
                ),
                make_layer_case("conv", 2, 0, 3, (5, 5), (3, 3), bias=True, activation="relu"),
                make_layer_case("conv", 2, 3, 0, (5, 5), (3, 3)),
                make_layer_case("conv_backward_data", 2, 3, 0, (5, 5), (3, 3)),
                make_layer_case("deconv", 2, 0, 3, (5,), (3,), bias=True),
                JobCase("bias_backward", (0, 4, 3)),
                *(
                    JobCase("matmul", (2, 5, 0), (2, 0, 7), dtype=dtype, bias=True)
                    for dtype in ("f32", "bf16", "i8")
                ),
                JobCase("matmul", (0, 3), (3, 4)),
                JobCase("matmul", (0, 2, 3), (1, 3, 4)),
                JobCase("matmul", (0,), (0,)),
            ]
        ),
    )


@pytest.mark.parametrize("dtype", ["f32", "i8"])
def test_matmul_broadcasts(local_client, dtype):
    batches = [(), (1,), (3,), (2, 1), (1, 3), (2, 3), (4, 1, 1)]
    shapes = [((*a, 5, 6), (*b, 6, 7)) for a, b in product(batches, batches)]
    shapes += [
        ((6,), (2, 6, 7)),
        ((2, 5, 6), (6,)),
        ((6,), (6,)),
        ((2, 1, 2, 1, 2, 1, 5, 6), (2, 1, 2, 1, 2, 6, 7)),
    ]
    check_all(
        local_client, (JobCase("matmul", a, b, dtype=dtype, residual=True) for a, b in shapes)
    )


LONG_AXIS = 65539


@pytest.mark.parametrize(
    "test_case",
    [
        make_layer_case("conv", LONG_AXIS, 1, 2, (3,), (2,)),
        make_layer_case("conv", 1, 1, LONG_AXIS, (2,), (1,), layout="nhwc"),
        make_layer_case("conv", 1, LONG_AXIS, 2, (2,), (2,)),
        make_layer_case("conv", 1, 1, 1, (LONG_AXIS, 2), (3, 1), padding="same"),
        make_layer_case("conv", 1, 1, 1, (LONG_AXIS, 1, 2), (2, 1, 1)),
        make_layer_case("conv_backward_data", 1, 1, 1, (4,), (2,), LONG_AXIS, stride=2),
        make_layer_case("conv_backward_filter", 1, 1, 1, (4,), (2,), LONG_AXIS),
        make_layer_case("conv_backward_filter", 1, 2, 2, (LONG_AXIS,), (3,)),
        make_layer_case("deconv", 1, 1, 2, (LONG_AXIS,), (3,), stride=2),
        JobCase("bias_backward", (LONG_AXIS, 2, 3)),
        JobCase("bias_backward", (2, LONG_AXIS, 1)),
        JobCase("matmul", (LONG_AXIS, 3), (3, 2)),
        JobCase("matmul", (2, LONG_AXIS), (LONG_AXIS, 2)),
        JobCase("matmul", (2, 3), (3, LONG_AXIS), dtype="i8"),
    ],
    ids=lambda test_case: f"{test_case.op}-{test_case.x}-{test_case.w}".replace(" ", ""),
)
def test_axes_longer_than_65535_match_reference(client, test_case):
    test_case.check(client)


@pytest.mark.full
def test_indices_past_2_to_the_31_do_not_overflow(local_client):
    """The last rows of the input are at offsets above 2^31 elements."""
    rows, width = 2**15 + 8, 2**16
    x = local_client.empty((1, 1, rows, width), np.int8)
    x[0, 0] = (np.arange(width) % 251 - 125).astype(np.int8)
    x[0, 0, :, ::64] = (np.arange(rows) % 241 - 120).astype(np.int8)[:, None]
    w = np.array([[[[3, -5], [7, 11]]]], np.int8)
    y = local_client.conv(x, w, stride=(1, 64))
    taps = [
        w[0, 0, i, j] * x[0, 0, i : rows - 1 + i, j::64].astype(np.int32)
        for i, j in product(range(2), range(2))
    ]
    np.testing.assert_array_equal(y[0, 0], sum(taps))
