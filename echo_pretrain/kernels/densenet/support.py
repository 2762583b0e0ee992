"""The DenseNets and inputs that the kernels cover."""

from itertools import zip_longest
from typing import Any

from torch import Tensor

from echo_pretrain.kernels.backend import get_compute_dtype, select_triton

GROWTH_RATES = (16, 32)  # a bottleneck, four times as wide, must fit one tile
CHANNEL_MULTIPLE = 8


def list_levels(layers: Any) -> list[tuple[Any, Any]]:
    """Each dense block of timm's `DenseNet.features` with the transition after it, or None for the last."""
    blocks, transitions = (
        [layer for name, layer in layers.named_children() if name.startswith(prefix)]
        for prefix in ("denseblock", "transition")
    )
    return list(zip_longest(blocks, transitions))


def list_layer_parameters(block: Any) -> list[Tensor]:
    """Six for each layer of timm's `DenseBlock`, read as attributes because that makes ZeRO-3 gather them."""
    parameters = []
    for layer in block.values():
        parameters += [layer.norm1.weight, layer.norm1.bias, layer.conv1.weight]
        parameters += [layer.norm2.weight, layer.norm2.bias, layer.conv2.weight]
    return parameters


def select_densenet_kernels(layers: Any, pixels: Tensor, visible_pixel_count: int) -> bool:
    """Whether the kernels encode `pixels`, of which `visible_pixel_count` are visible in the whole batch."""
    levels = list_levels(layers)
    first_layer = levels[0][0].denselayer1
    output_widths = [
        (transition.norm if transition else layers.norm5).num_features for _, transition in levels
    ]
    input_widths = [block.denselayer1.norm1.num_features for block, _ in levels]
    supported = (
        first_layer.conv2.out_channels in GROWTH_RATES
        and all(width % CHANNEL_MULTIPLE == 0 for width in input_widths)
        and min(pixels.shape[2:]) >= 2 ** (len(levels) + 1)
        and not pixels.requires_grad
    )
    # The stem has a row for every 4 pixels and the first block for every 16. The factor 1.5 covers padding.
    elements_per_pixel = max(
        pixels.shape[1] * pixels[:, 0].numel() / visible_pixel_count,
        layers.conv0.out_channels / 4,
        *(width / 4 ** (level + 2) for level, width in enumerate(output_widths)),
    )
    element_count = int(1.5 * elements_per_pixel * visible_pixel_count)
    return select_triton("DenseNet", get_compute_dtype(pixels), element_count, supported)
