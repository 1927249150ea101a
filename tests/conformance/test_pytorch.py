"""Compares the meaning of each option with PyTorch, and passes PyTorch tensors through DLPack."""

import random

import convd
import numpy as np
import pytest
import reference
from random_cases import generate_layer

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
F = torch.nn.functional
torch.manual_seed(0)


def assert_close(actual, expected):
    expected = expected.detach().numpy()
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= reference.RELATIVE_L2 * np.linalg.norm(expected)


@pytest.mark.parametrize("op", ["conv", "deconv"])
def test_layers_and_gradients_match_pytorch(local_client, op):
    checked_count = 0
    for seed in range(40):
        test_case = generate_layer(random.Random(seed), op)
        test_case.bias = True
        test_case.padding = [random.Random(seed).randint(0, taps) for taps in test_case.w[2:]]
        if min(test_case.y) < 1 or np.prod(test_case.y) < 8:
            continue
        x, w, bias, _ = test_case.generate_operands()
        dy, options = test_case.generate_values("y", test_case.y, np.float32), test_case.geometry
        leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, w, bias)]
        name = f"conv{'_transpose' if op == 'deconv' else ''}{x.ndim - 2}d"
        y = getattr(F, name)(*leaves, **options)
        dx, dw, dbias = torch.autograd.grad(y, leaves, torch.tensor(dy, dtype=torch.float64))

        client = local_client
        assert_close(getattr(client, op)(x, w, bias, **options), y)
        assert_close(getattr(client, op + "_backward_data")(dy, w, x.shape, **options), dx)
        assert_close(getattr(client, op + "_backward_filter")(x, dy, w.shape, **options), dw)
        assert_close(client.bias_backward(dy), dbias)
        checked_count += 1
    assert checked_count > 20


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_same_padding_matches_pytorch(local_client):
    x, w = torch.randn(1, 3, 9, 8), torch.randn(4, 3, 2, 4)
    assert_close(
        local_client.conv(x, w, padding="same", dilation=(3, 1)),
        F.conv2d(x.double(), w.double(), padding="same", dilation=(3, 1)),
    )


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        ("relu", F.relu),
        (("clamp", 0, 6), F.relu6),
        ("leaky_relu", F.leaky_relu),
        ("sigmoid", torch.sigmoid),
        ("silu", F.silu),
        ("hard_swish", F.hardswish),
        ("gelu", F.gelu),
    ],
)
def test_activations_match_pytorch(local_client, activation, function):
    x = torch.linspace(-9, 9, 500)[:, None]
    assert_close(
        local_client.matmul(x, torch.ones(1, 1), activation=activation), function(x.double())
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8])
def test_tensors_of_each_dtype_are_accepted(client, dtype):
    a, b = torch.randint(-3, 4, (5, 7)), torch.randint(-3, 4, (8, 7)).T[:, 2:]
    y = client.matmul(a.to(dtype), b.to(dtype))
    np.testing.assert_array_equal(y.astype(int), (a @ b).numpy())


def test_channels_last_stays_channels_last(client):
    x, w = torch.randn(2, 8, 9, 9).to(memory_format=torch.channels_last), torch.randn(6, 8, 3, 3)
    y = client.conv(x, w)
    assert torch.from_numpy(y).is_contiguous(memory_format=torch.channels_last)
    assert_close(y, F.conv2d(x.double(), w.double()))


def test_out_may_be_a_tensor(client):
    out = torch.zeros(3, 3)
    assert client.matmul(torch.eye(3), torch.ones(3, 3), out=out) is out
    assert out.sum() == 9


def test_unsupported_tensor_error_suggests_fix(local_client):
    with pytest.raises(convd.Error, match=r"b cannot be exported.*detach"):
        local_client.matmul(torch.eye(2), torch.eye(2, requires_grad=True))
    with pytest.raises(convd.Error, match=r"a is float64.*float32"):
        local_client.matmul(torch.eye(2).double(), torch.eye(2))
