"""ResNet-50 with seeded weights and its batch norms folded, for PyTorch and for convd."""

from typing import Any

import convd
import torch
from torch import nn

FULL_STAGES, FULL_WIDTH, FULL_SIZE = (3, 4, 6, 3), 64, 224


def create_convolution(
    input_channels: int, output_channels: int, kernel_size: int, stride: int, gain: float
) -> nn.Conv2d:
    layer = nn.Conv2d(input_channels, output_channels, kernel_size, stride, kernel_size // 2)
    layer.weight.normal_(0, gain * (2 / (input_channels * kernel_size * kernel_size)) ** 0.5)
    return layer


def add_convolution(graph: convd.Graph, layer: nn.Conv2d, x: Any) -> Any:
    arrays = (parameter.detach().cpu().numpy() for parameter in (layer.weight, layer.bias))
    return graph.node("conv", x, *arrays, stride=layer.stride, padding=layer.padding)


def add_relu(graph: convd.Graph, x: Any) -> Any:
    return graph.node("activation", x, activation="relu")


class Bottleneck(nn.Module):
    def __init__(self, input_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce = create_convolution(input_channels, width, 1, 1, 1)
        self.spatial = create_convolution(width, width, 3, stride, 1)
        self.expand = create_convolution(width, 4 * width, 1, 1, 0.4)
        is_projected = stride > 1 or input_channels != 4 * width
        self.shortcut = (
            create_convolution(input_channels, 4 * width, 1, stride, 0.7) if is_projected else None
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.expand(self.spatial(self.reduce(x).relu_()).relu_())
        return y.add_(self.shortcut(x) if self.shortcut else x).relu_()

    def add_nodes(self, graph: convd.Graph, x: Any) -> Any:
        y = add_relu(graph, add_convolution(graph, self.reduce, x))
        y = add_relu(graph, add_convolution(graph, self.spatial, y))
        y = add_convolution(graph, self.expand, y)
        shortcut = add_convolution(graph, self.shortcut, x) if self.shortcut else x
        return add_relu(graph, graph.node("add", y, shortcut))


class ResNet(nn.Module):
    """With `is_tiny` it has the same kinds of layer, at a size that the emulator can run."""

    def __init__(self, is_tiny: bool) -> None:
        super().__init__()
        stages, width, self.size = (
            ((2, 1), 4, 16) if is_tiny else (FULL_STAGES, FULL_WIDTH, FULL_SIZE)
        )
        torch.manual_seed(0)
        self.stem, input_channels = create_convolution(3, width, 7, 2, 1), width
        self.blocks = nn.Sequential()
        for stage, block_count in enumerate(stages):
            for index in range(block_count):
                self.blocks.append(
                    Bottleneck(input_channels, width << stage, 2 if stage and not index else 1)
                )
                input_channels = 4 * width << stage
        self.classifier = nn.Linear(input_channels, 10 if is_tiny else 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.stem(x).relu_(), 3, 2, 1)
        return self.classifier(self.blocks(x).mean((2, 3)))

    def load(self, client: convd.Client, name: str | None = None) -> convd.Model:
        graph = convd.Graph()
        x = graph.input((-1, 3, self.size, self.size))
        x = add_relu(graph, add_convolution(graph, self.stem, x))
        x = graph.node("max_pool", x, window=(3, 3), stride=2, padding=1)
        for block in self.blocks:
            x = block.add_nodes(graph, x)
        weight, bias = (
            parameter.detach().cpu().numpy() for parameter in self.classifier.parameters()
        )
        y = graph.node("matmul", graph.node("mean", x, [2, 3]), weight.T.copy())
        return client.load_graph(graph, graph.node("add", y, bias), name=name)
