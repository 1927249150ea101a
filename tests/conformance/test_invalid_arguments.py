"""Invalid jobs are rejected with a message that names the operand and its values."""

import convd
import numpy as np
import pytest


def make_ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, W = make_ones(1, 6, 9, 9), make_ones(4, 6, 3, 3)
X8, W8 = X.astype(np.int8), W.astype(np.int8)
READ_ONLY = np.broadcast_to(make_ones(1, 4, 7, 7), (1, 4, 7, 7))

# The operator, its arguments, its options, and a pattern for the message.
INVALID_CALLS = [
    ("conv", (X, W), {"groups": 0}, "groups is 0"),
    ("conv", (X, W), {"groups": -2}, "groups is -2"),
    ("conv", (X, make_ones(7, 2, 3, 3)), {"groups": 3}, "3.* 7 filters in w"),
    ("conv", (X, make_ones(4, 5, 3, 3)), {}, "x has 6 channels, but w takes 5"),
    ("conv", (X, W), {"stride": 0}, "stride is 0"),
    ("conv", (X, W), {"stride": (1, -1)}, "stride is -1"),
    ("conv", (X, W), {"stride": (1, 1, 1)}, "stride has 3 values.* 2 spatial"),
    ("conv", (X, W), {"stride": (1,) * 5}, "stride has 5 values"),
    ("conv", (X, W), {"stride": ()}, "stride has 0 values"),
    ("conv", (X, W), {"stride": 1.5}, "stride .*1.5"),
    ("conv", (X, W), {"stride": 2**64}, "stride"),
    ("conv", (X, W), {"dilation": (1, 0)}, "dilation is 0"),
    ("conv", (X, W), {"dilation": 5}, "w spans 11 elements, but x has only 9"),
    ("conv", (X, W), {"dilation": 2**62}, "dilation"),
    ("conv", (X, W), {"padding": -1}, "padding is -1"),
    ("conv", (X, W), {"padding": 2**62}, "padding"),
    ("conv", (X, W), {"padding": "full"}, "padding is 'full'"),
    ("conv", (X, W), {"padding": [(1, 2, 3), (1, 1)]}, "padding takes .* pairs"),
    ("conv", (X, W), {"output_padding": 1, "stride": 2}, "only for deconvolution"),
    ("conv", (X, make_ones(4, 6, 3)), {}, "w has 3 axes, but needs 4"),
    ("conv", (X[0], make_ones(4, 6, 3, 3)), {}, "needs a batch axis"),
    ("conv", (X, make_ones(4, 6, 0, 3)), {}, "w spans 0"),
    ("conv", (make_ones(6, 9), make_ones(4, 6)), {}, "x has 2 axes"),
    ("conv", (make_ones(*[1] * 9), W), {}, "x has 9 axes"),
    ("conv", (X, None), {}, "needs w"),
    ("conv", (X, W, make_ones(5)), {}, r"bias has shape \[5\], but needs \[4\]"),
    (
        "conv",
        (X, W, make_ones(4, dtype=np.float16)),
        {},
        "bias is float16, but the result is float32",
    ),
    ("conv", (X, W.astype(np.float16)), {}, "x is float32, but w is float16"),
    ("conv", (X.astype(float), W), {}, "x is float64.*astype"),
    ("conv", (X, W.astype(np.uint8)), {}, "w is uint8"),
    ("conv", (X.tolist(), W), {}, "x is a list"),
    ("conv", (X, W), {"out_dtype": np.int32}, "float32.*int32"),
    ("conv", (X, W), {"out_dtype": np.float64}, "out_dtype"),
    ("conv", (X8, W8), {"out_dtype": np.float32}, "int8.*float32"),
    ("conv", (X8, W8), {"activation": "gelu"}, "integer result"),
    ("conv", (X, W), {"activation": "tanh"}, "'tanh'.*relu"),
    ("conv", (X, W), {"activation": "clamp"}, "low, high"),
    ("conv", (X, W), {"activation": ("clamp", 2, 1)}, "2 and 1"),
    ("conv", (X, W), {"activation": ("relu", 2)}, "takes no numbers"),
    ("conv", (X, W), {"residual": make_ones(1, 4, 7, 6)}, r"residual has shape \[1, 4, 7, 6\]"),
    ("conv", (X, W), {"layout": "chwn"}, "'chwn'.*nhwc"),
    ("conv", (make_ones(1, 2, 9, 9, 3), W), {"layout": "nchw4"}, "size 3.*needs 4"),
    ("conv", (X, W), {"filter_layout": "blocked4"}, "w has 4 axes"),
    ("conv", (X, W), {"out_layout": "any"}, "resident"),
    ("conv", (X, W), {"out": make_ones(1, 4, 7, 8)}, r"out has shape \[1, 4, 7, 8\]"),
    ("conv", (X, W), {"out": make_ones(1, 4, 7, 7, dtype=np.int32)}, "int32"),
    ("conv", (X, W), {"out": READ_ONLY}, "out is read-only"),
    ("conv", (X, W), {"out": make_ones(1, 4, 7, 7, dtype=">f4")}, "byte order"),
    ("conv", (X, W), {"out": X[:, :4, :7, :7]}, "out overlaps x"),
    ("conv", (X, W), {"out": make_ones(1, 4, 7, 7), "resident": True}, "out.*resident"),
    ("conv", (X, W), {"deadline": -1}, "deadline"),
    ("conv", (X, W), {"priority": 1000}, "priority"),
    ("conv", (X, W), {"max_workspace": -1}, "max_workspace is -1"),
    ("conv_backward_data", (make_ones(1, 4, 8, 7), W, X.shape), {}, "dy has a height of 8.* 7"),
    ("conv_backward_data", (make_ones(1, 4, 7, 7), W, (1, 6, -9, 9)), {}, "x_shape.*-9"),
    ("conv_backward_data", (make_ones(1, 4, 7, 7), W, (2**40, 6, 9, 9)), {}, "x_shape.*limit"),
    (
        "conv_backward_data",
        (make_ones(1, 4, 7, 7), W, X.shape),
        {"activation": "relu"},
        "no activation",
    ),
    ("conv_backward_filter", (X, make_ones(2, 4, 7, 7), W.shape), {}, "dy has a batch size of 2"),
    (
        "conv_backward_filter",
        (X8, make_ones(1, 4, 7, 7, dtype=np.int8), W.shape),
        {},
        "int8.*floating",
    ),
    ("deconv", (X8, make_ones(6, 4, 3, 3, dtype=np.int8)), {}, "int8.*floating"),
    (
        "deconv",
        (X, make_ones(6, 4, 3, 3)),
        {"stride": 2, "output_padding": 2},
        "output_padding is 2",
    ),
    ("deconv", (X, make_ones(6, 4, 3, 3)), {"padding": 6}, "no output"),
    ("matmul", (make_ones(5, 8), make_ones(6, 4)), {}, "a has 8 columns, but b has 6 rows"),
    ("matmul", (make_ones(2, 5, 8), make_ones(3, 8, 4)), {}, "2 in a and 3 in b"),
    ("matmul", (make_ones(), make_ones(3)), {}, "a is a scalar"),
]


@pytest.mark.parametrize(
    ("op", "arguments", "options", "pattern"),
    INVALID_CALLS,
    ids=[call[3] for call in INVALID_CALLS],
)
def test_invalid_argument_is_reported(local_client, op, arguments, options, pattern):
    for operators in (local_client, local_client.submit):
        with pytest.raises(convd.Error, match=pattern) as error:
            getattr(operators, op)(*arguments, **options)
        assert error.value.code == "invalid_argument"


@pytest.mark.parametrize("option", ["solver", "device"])
def test_unknown_solver_or_device_is_reported(client, option):
    with pytest.raises(convd.Error, match="nonesuch"):
        client.conv(X, W, **{option: "nonesuch"})
    assert client.conv(X, W)[0, 0, 0, 0] == 54
