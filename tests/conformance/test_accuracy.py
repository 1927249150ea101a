"""Per-output error bounds, on data that is ill-conditioned for Winograd's method and FFT."""

from dataclasses import replace

import numpy as np
import pytest
from job_case import DIRECTIONS, DISTRIBUTIONS, JobCase
from reference import assert_matches

# Shapes for which the CPU chooses Winograd's method or FFT, and a few for direct sums.
LAYERS = [
    JobCase("conv", (2, 32, 32, 32), (32, 32, 3, 3), padding=1, layout="nhwc"),
    JobCase("conv", (2, 48, 200), (32, 48, 5), padding=2, layout="nhwc"),
    JobCase("conv", (2, 1, 1500), (1, 1, 200), padding=[(199, 0)]),
    JobCase("conv", (2, 2, 40, 40), (2, 1, 17, 17), padding=8, groups=2),
    JobCase("conv", (2, 32, 12, 12), (32, 1, 7, 7), padding=3, groups=32, layout="nhwc"),
    JobCase("deconv", (2, 64, 8, 8), (64, 32, 4, 4), stride=2, padding=1, layout="nhwc"),
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def check_conv(client, x, w, **options):
    x, w = x.astype(np.float32), w.astype(np.float32)
    y = client.conv(x, w, **options)
    assert_matches(y, "conv", x, w, **options)
    return y


@pytest.mark.parametrize("distribution", list(DISTRIBUTIONS)[1:])
@pytest.mark.parametrize("direction", DIRECTIONS)
def test_non_normal_distributions_stay_within_bounds(local_client, direction, distribution):
    for seed, layer in enumerate(LAYERS):
        test_case = replace(layer, op=layer.op + direction, seed=seed)
        first, second, _ = test_case.roles
        for roles in ([first], [second], [first, second]):
            replace(test_case, distributions=dict.fromkeys(roles, distribution)).check(local_client)


@pytest.mark.parametrize("is_box_filter", [False, True])
@pytest.mark.parametrize("fill_value", [-9999, 1e20, 9.96921e36])
def test_large_fill_value_does_not_corrupt_neighbors(local_client, rng, fill_value, is_box_filter):
    x = rng.random((1, 32, 32, 32))
    x[:, :, 10:21, 13:19] = fill_value
    w = np.ones((32, 32, 3, 3)) if is_box_filter else rng.random((32, 32, 3, 3))
    check_conv(local_client, x, w / 288, padding=1)


@pytest.mark.parametrize(("channels", "taps", "groups"), [(32, 3, 1), (2, 512, 2)])
def test_causal_filter_ignores_later_samples(local_client, rng, channels, taps, groups):
    x = rng.standard_normal((1, channels, 1024))
    x[..., 501:] *= 1e4
    w = rng.standard_normal((channels, channels // groups, taps))
    check_conv(local_client, x, w, padding=[(taps - 1, 0)], groups=groups)


def test_mean_square_of_quiet_audio_is_positive(local_client, rng):
    audio = rng.standard_normal((1, 1, 6000))
    audio[..., 2500:] *= 1e-4
    assert check_conv(local_client, audio**2, np.ones((1, 1, 1024)) / 1024).min() > 0


@pytest.mark.parametrize("brightness", [1e6, 1e30])
def test_bright_pixel_does_not_corrupt_faint_background(local_client, rng, brightness):
    image = rng.random((1, 1, 80, 80)) * 0.01 + 0.01
    image[0, 0, 30, 30] = brightness
    profile = np.exp(-(np.arange(-12, 13) ** 2) / 18)
    check_conv(local_client, image, np.outer(profile, profile)[None, None] / 57, padding=12)


@pytest.mark.parametrize(("channels", "taps"), [(1, 11), (32, 3)])
def test_counts_over_a_mask_are_exact(local_client, rng, channels, taps):
    mask = rng.random((1, channels, 64, 64)) < 0.002
    w = np.ones((channels, channels, taps, taps))
    counts = check_conv(local_client, mask, w, padding=taps // 2)
    np.testing.assert_array_equal(counts, np.rint(counts))


@pytest.mark.parametrize("scale", [0, 65535, 1e20, np.nan])
@pytest.mark.parametrize(("channels", "taps"), [(1, 21), (32, 3)])
def test_batch_item_does_not_affect_others(local_client, rng, channels, taps, scale):
    x = rng.standard_normal((3, channels, 32, 32))
    w = rng.standard_normal((channels, channels, taps, taps))
    expected = check_conv(local_client, x, w)
    x[1] *= scale
    np.testing.assert_array_equal(check_conv(local_client, x, w)[::2], expected[::2])


@pytest.mark.parametrize(
    ("direction", "solver", "direct_solver"),
    [
        ("", "winograd", "indirect"),
        ("_backward_data", "phases(winograd)", "phases(indirect)"),
        ("_backward_filter", "winograd_gradient", "outer_gradient"),
    ],
)
def test_ordinary_data_is_not_summed_directly(start_daemon, direction, solver, direct_solver):
    """If the guard fell back to direct sums, most outputs would equal `direct_solver`'s bitwise."""
    test_case = replace(LAYERS[0], op="conv" + direction)
    with start_daemon(devices=["cpu"]).connect() as client:
        fast, direct = (
            replace(test_case, options={"solver": name}).check(client)
            for name in (solver, direct_solver)
        )
    assert np.mean(fast == direct) < 0.2
