"""Real networks, as PyTorch's two exporters write them."""

import functools

import numpy as np
import pytest
from onnx_builder import assert_close, make_random_array

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
ort = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
torch_models = pytest.importorskip("torch_models", reason="timm is not installed")
model_zoo = pytest.importorskip("model_zoo")
nn, F = torch.nn, torch.nn.functional

MAX_RELATIVE_ERROR = 1e-4
# Two correct runs of a quantized model round some activations differently, so their errors differ.
ROUNDING_NOISE_FACTOR = 1.1
SMALL_MODELS = ["detector.torchscript", "detector.dynamo", "segmenter.dynamo", "lcnet_050.dynamo"]
# ImageNet's classes for the images of a cat and of a cup of coffee.
CATS, ESPRESSO = range(281, 286), 967
build_network = functools.lru_cache(maxsize=1)(torch_models.build_model)


@pytest.fixture(params=["torchscript", "dynamo"])
def export(request, tmp_path):
    if request.param == "dynamo":
        pytest.importorskip("onnxscript", reason="the torch.export exporter needs onnxscript")
    path = tmp_path / "network.onnx"
    return functools.partial(torch_models.export_model, path=path, dynamo=request.param == "dynamo")


@pytest.mark.full
@pytest.mark.parametrize("name", torch_models.PRETRAINED)
def test_pretrained_network_classifies_images_like_pytorch(local_client, devices, export, name):
    images = torch_models.load_sample_images()
    model = local_client.load_onnx(export(build_network(name), torch.from_numpy(images[:2])))
    with torch.no_grad():
        expected = build_network(name)(torch.from_numpy(images)).numpy()
    actual = model(images)
    assert_close(actual, expected, MAX_RELATIVE_ERROR)
    np.testing.assert_array_equal(actual.argsort()[:, -5:], expected.argsort()[:, -5:])
    assert actual[0].argmax() in CATS and actual[1].argmax() == ESPRESSO
    assert_close(model(images[:1]), expected[:1], MAX_RELATIVE_ERROR)
    plans = [layer["plan"] for layer in model.explain(images, timed=False)]
    assert devices != ["cpu"] or sum("winograd" in plan for plan in plans) >= 10


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [name for name in torch_models.NAMES if name not in torch_models.PRETRAINED]
)
def test_networks_match_onnx_runtime(local_client, export, name):
    example = torch.randn(torch_models.get_input_shape(name, batch=2, size=64))
    path = export(build_network(name), example, dynamic_axes=(0,) if name == "dcgan" else (0, 2, 3))
    model, session = local_client.load_onnx(path), ort.InferenceSession(path)
    for batch, size in ((1, None), (3, 96)):
        x = make_random_array(*torch_models.get_input_shape(name, batch, size))
        (expected,) = session.run(None, {"x": x})
        assert_close(model(x), expected, MAX_RELATIVE_ERROR)
    # An output that hardly depends on the input would hide errors in the early layers.
    difference = np.linalg.norm(expected[0] - expected[1])
    assert difference > 100 * MAX_RELATIVE_ERROR * np.linalg.norm(expected[0])


def read_arrays(identifier, role):
    paths = sorted(model_zoo.get_model_directory(identifier).glob(f"{role}-*.npz"))
    return [dict(np.load(path)) for path in paths]


def measure_error(actual, expected):
    assert actual.shape == expected.shape
    expected = np.float64(expected)
    return np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(expected)


def check_deployed_model(client, identifier):
    """Compares with ONNX Runtime, or a half or quantized model with its float32 original."""
    model = client.load_onnx(model_zoo.get_model_directory(identifier) / "model.onnx")
    actual = [y for x in read_arrays(identifier, "inputs") for y in model.run(x).values()]
    expected = [y for outputs in read_arrays(identifier, "expected") for y in outputs.values()]
    assert [y.dtype for y in actual] == [y.dtype for y in expected]
    if identifier.startswith("segmenter"):
        # Some pixels have two logits within rounding error, so their labels may differ.
        for logits, labels in zip(actual[::2], actual[1::2], strict=True):
            np.testing.assert_array_equal(labels, logits.argmax(1))
        actual, expected = actual[::2], expected[::2]
    # An output that hardly depends on the input would hide errors in the early layers.
    assert measure_error(expected[0][0], expected[0][1]) > 100 * MAX_RELATIVE_ERROR
    if original := model_zoo.get_float32_identifier(identifier):
        exact = [y for outputs in read_arrays(original, "expected") for y in outputs.values()]
        error, peer_error = (
            np.mean([*map(measure_error, outputs, exact)]) for outputs in (actual, expected)
        )
        print(f"{identifier}: error {error:.4g}; ONNX Runtime's {peer_error:.4g}")
        assert error <= ROUNDING_NOISE_FACTOR * peer_error
    else:
        error = max(map(measure_error, actual, expected))
        print(f"{identifier}: error {error:.2g}")
        assert error <= MAX_RELATIVE_ERROR


@pytest.mark.full
@pytest.mark.parametrize("identifier", model_zoo.list_identifiers())
def test_deployed_model_matches_onnx_runtime(local_client, identifier):
    check_deployed_model(local_client, identifier)


@pytest.mark.full
@pytest.mark.parametrize("identifier", SMALL_MODELS)
def test_small_model_matches_onnx_runtime_on_emulator(start_daemon, identifier):
    with start_daemon(devices=["emulator"]).connect() as client:
        check_deployed_model(client, identifier)


class MixedOperationNetwork(nn.Module):
    """The operations that custom networks commonly use between convolutions."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(16), nn.PReLU(16)
        )
        self.norms = nn.Sequential(
            nn.GroupNorm(4, 16), nn.GELU(), nn.InstanceNorm2d(16, affine=True)
        )
        self.up = nn.Sequential(nn.ConvTranspose2d(20, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ReLU6())
        self.head = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 6), nn.Dropout(), nn.Hardswish())

    def forward(self, x):
        x = self.stem(x)
        left, right = x.chunk(2, 1)
        x = self.norms(torch.cat([right, F.silu(left)], 1))
        batch, channels, height, width = x.shape
        x = x.view(batch, 2, channels // 2, height, width).transpose(1, 2).flatten(1, 2)
        small = F.pixel_shuffle(F.avg_pool2d(F.max_pool2d(x, 3, 2, 1), 3, 1, 1), 2)
        small = F.interpolate(small, size=(height, width), mode="bilinear", align_corners=False)
        x = self.up(torch.cat([x, small], 1))
        mask = F.pad(F.interpolate(x[:, :1, 1:, ::2], scale_factor=2.0), (1, 0, 0, 2), value=0.5)
        features = self.head(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        pooled = F.adaptive_avg_pool2d(features, 1)
        return pooled.reshape(batch, -1).softmax(1), mask


@pytest.mark.parametrize("opset", [13, None])
def test_common_pytorch_operations_match_pytorch(local_client, export, opset):
    if opset and export.keywords["dynamo"]:
        pytest.skip("the torch.export exporter starts at opset 18")
    torch.manual_seed(0)
    network = MixedOperationNetwork()
    network(torch.randn(4, 3, 8, 8))
    example = torch.randn(2, 3, 12, 16)
    path = export(network.eval(), example, dynamic_axes=(0, 2, 3), opset_version=opset)
    model = local_client.load_onnx(path)
    for x in (torch.randn(1, 3, 10, 14), torch.randn(3, 3, 20, 8)):
        for actual, expected in zip(model(x), network(x), strict=True):
            assert_close(actual, expected.detach().numpy(), MAX_RELATIVE_ERROR)
