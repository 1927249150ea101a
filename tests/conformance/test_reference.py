"""The reference check must detect the errors that the other tests rely on it to find."""

import contextlib

import ml_dtypes
import numpy as np
import pytest
import reference

A, B = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)


def replace_element(array, value):
    array = array.copy()
    array[3, 5] = value
    return array


def test_wrong_float32_results_are_caught():
    correct = A @ B
    reference.assert_matches(correct, "matmul", A, B)
    for wrong in [
        correct * np.float32(1 + 2e-5),
        replace_element(correct, correct[3, 5] + 0.01),
        replace_element(correct, np.nan),
        replace_element(correct, np.inf),
        correct[:1],
    ]:
        with pytest.raises(AssertionError):
            reference.assert_matches(wrong, "matmul", A, B)


@pytest.mark.parametrize(
    ("value", "error", "is_wrong"),
    [
        (1e-6, 9e-12, False),
        (1e-6, 2e-11, True),
        (0, 1e-30, True),
        (1.5, 1e-6, False),
        (2, 1e-6, True),
    ],
)
def test_each_output_has_its_own_bound(value, error, is_wrong):
    a, b = np.array([[value], [255]], np.float32), np.ones((1, 1), np.float32)
    result = a + np.array([[error], [0]], np.float32)
    with pytest.raises(AssertionError) if is_wrong else contextlib.nullcontext():
        reference.assert_matches(result, "matmul", a, b)


@pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])
def test_rounding_twice_is_caught(half):
    a, b = A.astype(half), B.astype(half)
    first, second = (
        a[:, k].astype(np.float32) @ b[k].astype(np.float32) for k in (np.s_[:32], np.s_[32:])
    )
    reference.assert_matches((first + second).astype(half), "matmul", a, b)
    with pytest.raises(AssertionError):
        reference.assert_matches(first.astype(half) + second.astype(half), "matmul", a, b)


def test_saturation_is_caught():
    a = np.full((1, 9), 127, np.int8)
    reference.assert_matches(np.array([[14089]], np.int16), "matmul", a, a.T)
    with pytest.raises(AssertionError):
        reference.assert_matches(np.array([[32767]], np.int16), "matmul", a, a.T)
