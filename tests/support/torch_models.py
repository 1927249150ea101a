"""Builds the PyTorch models that tests and benchmarks run, and exports them to ONNX."""

import warnings

import numpy as np
import timm
import torch
from torch import nn

PRETRAINED = {"resnet18": "resnet18.a1_in1k", "resnet50": "resnet50.a1_in1k"}
SEEDED = {
    "mobilenetv2": "mobilenetv2_100",
    "mobilenetv3": "mobilenetv3_large_100",
    "efficientnet": "efficientnet_b0",
    "regnet": "regnety_008",
    "convnext": "convnext_tiny",
    "densenet": "densenet121",
}
NAMES = [*PRETRAINED, *SEEDED, "unet", "dcgan"]


def make_double_convolution(input_channels, output_channels):
    layers = []
    for channels in (input_channels, output_channels):
        layers += [nn.Conv2d(channels, output_channels, 3, padding=1, bias=False)]
        layers += [nn.BatchNorm2d(output_channels), nn.ReLU()]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """A U-Net with four pooling levels, four deconvolution levels and skip connections."""

    def __init__(self, width=32):
        super().__init__()
        widths = [width << level for level in range(5)]
        self.down = nn.ModuleList(map(make_double_convolution, [3, *widths], widths))
        self.upsample = nn.ModuleList(nn.ConvTranspose2d(2 * w, w, 2, 2) for w in widths[3::-1])
        self.up = nn.ModuleList(make_double_convolution(2 * w, w) for w in widths[3::-1])
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for upsample, block in zip(self.upsample, self.up, strict=True):
            x = block(torch.cat([skips.pop(), upsample(x)], 1))
        return self.head(x)


def make_dcgan():
    """Returns a DCGAN generator of 64 x 64 images."""
    layers = []
    for input_channels, output_channels in [(100, 512), (512, 256), (256, 128), (128, 64)]:
        geometry = (4, 2, 1) if layers else (4, 1, 0)
        layers += [nn.ConvTranspose2d(input_channels, output_channels, *geometry, bias=False)]
        layers += [nn.BatchNorm2d(output_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.ConvTranspose2d(64, 3, 4, 2, 1, bias=False), nn.Tanh())


def get_input_shape(name, batch=1, size=None):
    if name == "dcgan":
        return (batch, 100, 1, 1)
    size = size or (256 if name == "unet" else 224)
    return (batch, 3, size, size)


@torch.no_grad()
def randomize_normalization(network, example):
    """Randomizes scales and biases, and takes batch-norm statistics from a run on `example`."""
    # Default initialization scales whole branches by 0 or 1e-6, which would hide their errors.
    for key, parameter in network.named_parameters():
        if parameter.ndim == 1 and key.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif parameter.ndim == 1:
            parameter.uniform_(0.5, 1)
        elif not parameter.any():
            parameter.normal_(0, 0.02)
    # Statistics from real activations keep the signal from vanishing.
    for module in network.modules():
        if isinstance(module, (nn.BatchNorm1d, nn.BatchNorm2d)):
            module.momentum = 1
    network.train()(example)


def build_model(name):
    torch.manual_seed(1)
    if name in PRETRAINED:
        return timm.create_model(PRETRAINED[name], pretrained=True).eval()
    if name in SEEDED:
        network = timm.create_model(SEEDED[name])
    else:
        network = {"unet": UNet, "dcgan": make_dcgan}[name]()
    # With smaller images the statistics are so inaccurate that activations explode, and no two
    # float32 runs agree.
    randomize_normalization(network, torch.randn(get_input_shape(name, batch=4, size=128)))
    return network.eval()


def export_model(network, example, path, dynamo, dynamic_axes=(0,), **options):
    """Writes `network` with the torch.export exporter if `dynamo`, else the TorchScript one."""
    if dynamo:
        options["dynamic_shapes"] = (dict.fromkeys(dynamic_axes, torch.export.Dim.DYNAMIC),)
        options["verbose"] = False
    else:
        options["dynamic_axes"] = {"x": {axis: f"axis{axis}" for axis in dynamic_axes}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (example,), path, input_names=["x"], dynamo=dynamo, **options)
    return path


def load_sample_images(size=224):
    """Returns four photographs from scikit-image, cropped and normalized for ImageNet."""
    from skimage import data, transform

    images = []
    for image in (data.chelsea(), data.coffee(), data.astronaut(), data.rocket()):
        side = min(image.shape[:2])
        top, left = ((extent - side) // 2 for extent in image.shape[:2])
        square = transform.resize(image[top : top + side, left : left + side], (size, size))
        images.append((square - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])
    return np.ascontiguousarray(np.stack(images).transpose(0, 3, 1, 2), np.float32)
