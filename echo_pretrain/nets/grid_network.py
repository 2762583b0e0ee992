"""EDMAE's two small convolutional networks, which work on the grid of patches."""

from torch import nn


def grid_network(inputs: int, width: int, depth: int, outputs: int) -> nn.Sequential:
    """[B, inputs, h, w] to [B, outputs, h, w]. Each of `depth` layers sees one patch further."""
    layers: list[nn.Module] = [nn.Conv2d(inputs, width, 1)]
    for _ in range(depth):
        layers += [nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(1, width), nn.GELU()]
    return nn.Sequential(*layers, nn.Conv2d(width, outputs, 1))
