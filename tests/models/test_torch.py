"""Compares convd.torch with PyTorch."""

import copy
import pickle
import subprocess
import sys

import convd
import pytest
import reference

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
remote = pytest.importorskip("convd.torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def use_local_client(local_client):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    remote.use(local_client)
    yield
    remote.use(None)


def assert_close(actual, expected, max_relative_error=reference.RELATIVE_L2):
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm()
    assert error <= max_relative_error * expected.double().norm()


def make_network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.Conv2d(8, 8, 3, padding=1, groups=4, padding_mode="reflect"),
        nn.SiLU(inplace=True),
        nn.ConvTranspose2d(8, 3, 3, stride=2, padding=1, output_padding=1),
        nn.Linear(12, 12),
        nn.ELU(inplace=True),
    )


CALLS = [
    ("conv1d", (2, 4, 11), (6, 2, 3), 6, {"stride": 2, "padding": 1, "groups": 2}),
    ("conv1d", (4, 11), (6, 4, 3), 6, {"padding": "valid"}),
    ("conv2d", (2, 3, 9, 8), (5, 3, 3, 2), 5, {"stride": (2, 1), "dilation": (1, 2)}),
    ("conv2d", (2, 3, 9, 8), (5, 3, 2, 4), 5, {"padding": "same"}),
    ("conv3d", (1, 2, 5, 6, 7), (3, 2, 2, 3, 3), 3, {"padding": (0, 1, 2)}),
    ("conv_transpose1d", (2, 4, 7), (4, 3, 4), 6, {"stride": 3, "groups": 2}),
    ("conv_transpose2d", (3, 5, 4), (3, 2, 3, 3), 2, {"stride": 2, "output_padding": (1, 0)}),
    ("conv_transpose3d", (1, 2, 3, 4, 3), (2, 3, 2, 2, 3), 3, {"stride": 2, "padding": 1}),
    ("linear", (2, 3, 7), (5, 7), 5, {}),
    ("linear", (7,), (5, 7), 5, {}),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "x", "w", "bias", "options"), CALLS)
def test_values_and_first_and_second_gradients_match_pytorch(name, x, w, bias, options):
    operands = [torch.randn(shape) for shape in (x, w, bias)]

    def compute_derivatives(module, dtype):
        leaves = [operand.to(dtype).requires_grad_() for operand in operands]
        y = getattr(module, name)(*leaves, **options)
        first = torch.autograd.grad(y.square().sum(), leaves, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), leaves)

    expected_values = compute_derivatives(F, torch.float64)
    for actual, expected in zip(
        compute_derivatives(remote, torch.float32), expected_values, strict=True
    ):
        assert_close(actual, expected)


def test_training_losses_match_pytorch(local_client):
    native = make_network()
    offloaded = copy.deepcopy(native)
    batches = torch.rand(40, 4, 3, 12, 12)

    def train_model(model, prepare_model):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
        prepare_model(model)
        for batch in batches:
            optimizer.zero_grad()
            loss = F.mse_loss(model(batch), batch)
            loss.backward()
            optimizer.step()
            yield loss.item()

    initial_job_count = local_client.status()["jobs_done"]
    actual, expected = list(train_model(offloaded, remote.offload)), list(train_model(native, id))
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual[-1] < actual[0] / 2
    # Four layers of three jobs each, minus the gradient of the network's input.
    assert local_client.status()["jobs_done"] - initial_job_count == 11 * len(batches)


WEIGHT_MUTATIONS = {
    "in place": lambda w: w.mul_(2),
    "through data": lambda w: w.data.view(-1)[-1:].add_(1),
    "through numpy": lambda w: w.detach().numpy().fill(3),
    "new data": lambda w: setattr(w, "data", torch.randn_like(w)),
}


@pytest.mark.parametrize("mutation", WEIGHT_MUTATIONS)
@torch.no_grad()
def test_weights_are_never_stale(local_client, mutation):
    offloaded, native = remote.offload(make_network().eval()), make_network().eval()
    x = torch.randn(1, 3, 12, 12)
    offloaded(x)
    initial_job_count = local_client.status()["jobs_done"]
    offloaded(x)
    assert local_client.status()["jobs_done"] - initial_job_count == 4, (
        "unchanged weights were sent again"
    )
    for index in (0, 5, 6):
        WEIGHT_MUTATIONS[mutation](offloaded[index].weight)
        native.load_state_dict(offloaded.state_dict())
        assert_close(offloaded(x), native(x))


@torch.no_grad()
def test_module_copies_have_independent_weights():
    offloaded, x = remote.offload(nn.Conv2d(2, 2, 1, bias=False)), torch.randn(1, 2, 3, 3)
    y = offloaded(x)
    for duplicate in (copy.deepcopy(offloaded), pickle.loads(pickle.dumps(offloaded))):
        duplicate.weight.mul_(2)
        assert_close(duplicate(x), 2 * y)
    assert_close(offloaded(x), y)


@torch.no_grad()
def test_offloaded_layers_survive_restart(start_daemon):
    daemon = start_daemon()
    remote.use(daemon.connect())
    offloaded, x = remote.offload(nn.Linear(4, 4)), torch.randn(2, 4)
    y = offloaded(x)
    daemon.stop()
    daemon.start()
    assert torch.equal(offloaded(x), y)


def test_offload_skips_layers_with_overridden_forward():
    class Doubled(nn.Conv1d):
        def _conv_forward(self, *operands):
            return 2 * super()._conv_forward(*operands)

    normed = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(2, 2, 3, stride=2))
    custom, x = Doubled(2, 2, 3), torch.randn(1, 2, 8)
    expected = normed(custom(x), output_size=[14])
    with pytest.warns(UserWarning, match="Doubled"):
        remote.offload(nn.ModuleList([custom, normed]))
    assert "forward" in vars(normed) and "forward" not in vars(custom)
    assert_close(normed(custom(x), output_size=[14]), expected)


def test_autocast_computes_in_bfloat16():
    native, x = make_network(), torch.randn(2, 3, 12, 12)
    offloaded = remote.offload(copy.deepcopy(native))
    with torch.autocast("cpu", torch.bfloat16):
        y = offloaded(x)
    y.float().sum().backward()
    assert y.dtype == torch.bfloat16 and offloaded[0].weight.grad.dtype == torch.float32
    assert_close(y, native(x), 0.02)


def test_invalid_operands_are_rejected():
    with pytest.raises(convd.Error, match=r"2D layer.*\[4, 3, 3\]"):
        remote.conv2d(torch.zeros(1, 3, 8), torch.zeros(4, 3, 3))
    with pytest.raises(convd.Error, match=r"\[2, 3\] and \[4, 5\]"):
        remote.linear(torch.zeros(2, 3), torch.zeros(4, 5))
    with torch.no_grad(), pytest.raises(convd.Error, match=r"float64.*float32"):
        remote.offload(nn.Linear(2, 2).double())(torch.zeros(2).double())


class Features(torch.utils.data.Dataset):
    def __init__(self):
        self.layer = remote.offload(nn.Conv2d(3, 4, 3).requires_grad_(False))
        self.images = torch.randn(8, 3, 6, 6)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.layer(self.images[index])


@pytest.mark.filterwarnings("ignore:This process.*fork")
@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.full)])
def test_offloaded_layer_runs_in_data_loader_workers(daemon, monkeypatch, start_method):
    monkeypatch.setenv("CONVD_URL", daemon.url)
    features = Features()
    features[0]
    loader = torch.utils.data.DataLoader(
        features, 2, num_workers=2, multiprocessing_context=start_method
    )
    expected = F.conv2d(features.images, features.layer.weight, features.layer.bias)
    assert_close(torch.cat(list(loader)), expected)


def test_importing_convd_does_not_import_pytorch(daemon):
    code = "import convd, sys; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=daemon.make_client_env(), check=True)


def test_offload_warns_about_layers_that_it_skips():
    with pytest.warns(UserWarning, match=r"cannot offload 1 \(LSTM\)$"):
        remote.offload(nn.Sequential(remote.offload(nn.Linear(2, 2)), nn.LSTM(2, 2)))


@pytest.mark.parametrize("is_training", [False, True])
def test_transformer_is_offloaded_and_restored(local_client, is_training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    native = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).train(is_training)
    offloaded = copy.deepcopy(native)
    offloaded.use_nested_tensor = True
    x, mask = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    def count_jobs():
        initial_job_count = local_client.status()["jobs_done"]
        with torch.set_grad_enabled(is_training):
            actual, expected = (net(x, src_key_padding_mask=mask) for net in (offloaded, native))
        assert_close(actual[~mask], expected[~mask])
        job_count = local_client.status()["jobs_done"] - initial_job_count
        if is_training:
            weights = [net.layers[0].self_attn.in_proj_weight for net in (offloaded, native)]
            losses = [(y * x).sum() for y in (actual, expected)]
            assert_close(*torch.autograd.grad(losses, weights), 1e-4)
        return job_count

    remote.offload(offloaded)
    count_jobs()
    assert count_jobs() == 2 * 4, "each layer has two projections and two linear layers"
    assert remote.restore(offloaded) is offloaded
    assert not any("forward" in vars(layer) for layer in offloaded.modules())
    offloaded.use_nested_tensor = False
    assert count_jobs() == 0


@pytest.mark.full
def test_load_torch_exports_dynamic_batch(local_client):
    pytest.importorskip("onnxscript")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout())

        def forward(self, image, offset):
            return self.layers(image + offset).flatten(1)

    network, example = remote.offload(Network()), torch.randn(1, 3, 6, 6)
    model = local_client.load_torch(network, (example, example))
    assert network.training and "forward" in vars(network.layers[0])
    assert [port.name for port in model.inputs] == ["image", "offset"]
    image, offset = torch.randn(2, 5, 3, 6, 6)
    expected = remote.restore(network).eval()(image, offset)
    assert_close(torch.from_numpy(model(image, offset)), expected)
