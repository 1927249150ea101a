"""Classifies an image with a pretrained ResNet-18, whose convolutions and classifier
run on the daemon that CONVD_URL names. Exits with 1 unless the logits agree with PyTorch's.

    pip install . timm scikit-image
    python client/examples/resnet18.py [IMAGE]
"""

import argparse
import sys
import time
from typing import Any

import convd
import numpy as np
import skimage.data
import timm
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps

MODEL = "resnet18.a1_in1k"
TOLERANCE = 1e-4


class Layer:
    """A convolution with its batch normalization folded in, and its weights in the daemon."""

    def __init__(self, client: convd.Client, conv: Any, norm: Any) -> None:
        scale = norm.weight / torch.sqrt(norm.running_var + norm.eps)
        self.client = client
        self.filters = client.upload(conv.weight * scale[:, None, None, None])
        self.bias = client.upload(norm.bias - norm.running_mean * scale)
        self.stride, self.padding = conv.stride, conv.padding

    def __call__(self, x: Any, **options: Any) -> Any:
        return self.client.conv(
            x, self.filters, self.bias, stride=self.stride, padding=self.padding, **options
        )


class Block:
    """A residual block whose activations stay in the daemon, in a layout that the engine picks."""

    def __init__(self, client: convd.Client, block: Any) -> None:
        self.first = Layer(client, block.conv1, block.bn1)
        self.second = Layer(client, block.conv2, block.bn2)
        self.shortcut = Layer(client, *block.downsample) if block.downsample else None

    def __call__(self, x: Any) -> Any:
        resident_options = {"resident": True, "out_layout": "any"}
        residual = self.shortcut(x, **resident_options) if self.shortcut else x
        y = self.first(x, activation="relu", **resident_options)
        return self.second(y, residual=residual, activation="relu", **resident_options)


class ResNet:
    def __init__(self, client: convd.Client, model: Any) -> None:
        stages = (model.layer1, model.layer2, model.layer3, model.layer4)
        self.client = client
        self.stem = Layer(client, model.conv1, model.bn1)
        self.blocks = [Block(client, block) for stage in stages for block in stage]
        self.classifier = (
            client.upload(model.fc.weight.detach().T),
            client.upload(model.fc.bias.detach()),
        )

    def __call__(self, image: torch.Tensor) -> NDArray[np.float32]:
        # Pooling is not a standalone operator, so the two pooling layers run here.
        stem = self.stem(image.contiguous(memory_format=torch.channels_last), activation="relu")
        x: Any = torch.nn.functional.max_pool2d(torch.from_numpy(stem), 3, stride=2, padding=1)
        for block in self.blocks:
            x = block(x)
        logits: NDArray[np.float32] = self.client.matmul(
            x.numpy().mean(axis=(2, 3)), *self.classifier
        )
        return logits


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("image", nargs="?", help="default: scikit-image's cat")
    path = parser.parse_args().image
    source_image = (
        ImageOps.exif_transpose(Image.open(path))
        if path
        else Image.fromarray(skimage.data.chelsea())
    )

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)  # idle PyTorch threads spin on the cores that the daemon needs
    model = timm.create_model(MODEL, pretrained=True).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    image = preprocess(source_image.convert("RGB"))[None]
    expected = model(image).numpy()

    with convd.connect() as client:
        network = ResNet(client, model)
        network(image)  # the first pass packs the weights
        start = time.perf_counter()
        logits = network(image)
        elapsed = time.perf_counter() - start

    label = timm.data.ImageNetInfo().index_to_description(int(logits.argmax()))
    error = np.linalg.norm(logits - expected) / np.linalg.norm(expected)
    print(f"{label} ({elapsed * 1e3:.1f} ms)")
    print(f"the logits differ from PyTorch's by {error:.1e} (relative L2)")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except convd.Error as error:
        sys.exit(str(error))
