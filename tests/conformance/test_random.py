"""Random jobs over every operator, type, layout and option."""

import random
from dataclasses import replace

import numpy as np
import pytest
from job_case import CONVOLUTIONS, DIRECTIONS
from random_cases import generate_case, generate_layer

OPERATORS = (*CONVOLUTIONS, "bias_backward", "matmul")


@pytest.mark.parametrize("op", OPERATORS)
def test_random_jobs(client, transport, op):
    for seed in range(60) if transport == "local" else range(60, 90):
        generate_case(op, seed).check(client)


@pytest.mark.full
@pytest.mark.parametrize("op", OPERATORS)
def test_many_random_jobs(client, transport, op):
    for seed in range(100, 1100) if transport == "local" else range(1100, 1400):
        generate_case(op, seed).check(client)


@pytest.mark.parametrize("layer", ["conv", "deconv"])
def test_forward_and_gradients_are_adjoint(local_client, layer):
    """<y, dy> = <x, dx> = <w, dw>, with no reference involved."""
    for seed in range(30):
        forward = replace(generate_layer(random.Random(seed), layer), seed=seed)
        products, scales = [], []
        for direction in DIRECTIONS:
            test_case = replace(forward, op=layer + direction)
            result = test_case.run(local_client, test_case.generate_operands()).astype(float)
            counterpart = test_case.generate_values(test_case.roles[2], result.shape, np.float32)
            products.append(np.vdot(result, counterpart))
            scales.append(np.linalg.norm(result) * np.linalg.norm(counterpart))
        assert np.ptp(products) <= 2e-5 * max(scales), forward


def test_deconvolution_equals_convolution_with_swapped_directions(local_client):
    client = local_client
    for seed in range(30):
        test_case = generate_layer(random.Random(seed), "deconv")
        # Convolution has no output padding, and defines "same" differently.
        if test_case.padding == "same":
            test_case.padding = 0
        test_case.output_padding = [
            min(extra, step - 1)
            for extra, step in zip(test_case.output_padding, test_case.stride, strict=True)
        ]
        if min(test_case.y) < 1:
            continue
        x, w, _, _ = test_case.generate_operands()
        dy = test_case.generate_values("y", test_case.y, np.float32)
        options = test_case.geometry
        conv_options = {**options, "output_padding": None}
        for transposed, plain in [
            (
                client.deconv(x, w, **options),
                client.conv_backward_data(x, w, dy.shape, **conv_options),
            ),
            (
                client.deconv_backward_data(dy, w, x.shape, **options),
                client.conv(dy, w, **conv_options),
            ),
            (
                client.deconv_backward_filter(x, dy, w.shape, **options),
                client.conv_backward_filter(dy, x, w.shape, **conv_options),
            ),
        ]:
            np.testing.assert_array_equal(transposed, plain, err_msg=str(test_case))


@pytest.mark.parametrize("op", OPERATORS)
def test_repeated_request_is_bitwise_identical(client, op):
    for seed in range(4):
        test_case = generate_case(op, seed)
        first, second = (test_case.run(client, test_case.generate_operands()) for _ in range(2))
        assert first.tobytes() == second.tobytes(), test_case
