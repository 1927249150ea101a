"""The solver that skips zeros, above and below the density at which it falls back to dense sums."""

import numpy as np
import pytest
from reference import assert_matches

RNG = np.random.default_rng(0)


@pytest.fixture(params=["", "avx2", "generic"])
def client(request, start_daemon):
    with start_daemon(devices=["cpu"], env={"CONVD_ISA": request.param}).connect() as client:
        yield client


def make_sparse_array(density, *shape):
    return RNG.standard_normal(shape, np.float32) * (RNG.random(shape) < density)


def check_sparse_conv(client, x, w, **options):
    nhwc_options = {key: value for key, value in options.items() if key != "residual"}
    if "residual" in options:
        nhwc_options["residual"] = np.moveaxis(options["residual"], 1, -1).copy()
    y = client.conv(
        np.moveaxis(x, 1, -1).copy(),
        client.upload(w),
        layout="nhwc",
        solver="sparse(indirect)",
        **nhwc_options,
    )
    assert_matches(np.moveaxis(y, -1, 1), "conv", x, w, **options)


@pytest.mark.parametrize("density", [0, 0.15, 1])
def test_shapes_and_epilogues_match_reference(client, density):
    for x_shape, w_shape, options in [
        ((2, 130, 13, 23), (250, 130, 1, 1), {"activation": "silu"}),
        ((1, 64, 15, 14), (170, 64, 3, 3), {"stride": 2, "padding": 1, "activation": "relu"}),
        ((1, 64, 60), (1290, 64, 1), {"activation": "sigmoid"}),
        ((3, 70, 90), (330, 70, 5), {"dilation": 3, "padding": 9}),
        ((1, 100, 5, 6, 7), (128, 100, 2, 3, 1), {"padding": 1}),
    ]:
        w, bias = make_sparse_array(1, *w_shape), make_sparse_array(1, w_shape[0])
        check_sparse_conv(client, make_sparse_array(density, *x_shape), w, bias=bias, **options)
    x, w = make_sparse_array(density, 1, 128, 14, 14), make_sparse_array(1, 200, 128, 1, 1)
    check_sparse_conv(
        client, x, w, residual=make_sparse_array(1, 1, 200, 14, 14), activation="relu"
    )


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", [0, 1])
def test_non_finite_values_propagate_as_in_dense_sum(client, operand, value):
    operands = make_sparse_array(0.1, 1, 128, 14, 14), make_sparse_array(1, 256, 128, 1, 1)
    operands[operand][0, 77, 0, 0] = value
    check_sparse_conv(client, *operands)


@pytest.mark.parametrize("densities", [(0.05, 1, 0.05), (1, 0.05, 1)])
def test_image_result_is_independent_of_batch_density(client, densities):
    images = [make_sparse_array(density, 14, 14, 128) for density in densities]
    w = client.upload(make_sparse_array(1, 128, 128, 3, 3))

    def convolve(batch):
        return client.conv(np.stack(batch), w, layout="nhwc", solver="sparse(indirect)")

    mixed = convolve(images)
    for index, image in enumerate(images):
        np.testing.assert_array_equal(mixed[index], convolve([image] * len(images))[index])
