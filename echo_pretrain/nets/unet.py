"""The decoder that makes an encoder a U-Net. On a DenseNet that is EDMAE's DenseUNet."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from echo_pretrain.kernels.resize import resize_bilinear

NARROWEST = 16


class UNetDecoder(nn.Module):
    def __init__(self, stage_widths: Sequence[int], width: int, classes: int) -> None:
        """`width` is that of the coarsest level. Each finer one has half as many channels."""
        super().__init__()
        widths = [max(width >> level, NARROWEST) for level in range(len(stage_widths))]
        self.entries = nn.ModuleList(map(_convolution, reversed(stage_widths), widths, [1] * len(widths)))
        self.levels = nn.ModuleList(
            nn.Sequential(_convolution(coarser + own, own, 3), _convolution(own, own, 3))
            for coarser, own in zip([0, *widths], widths, strict=False)
        )
        self.classify = nn.Conv2d(widths[-1], classes, 1)

    def forward(self, stages: Sequence[Tensor], size: int) -> Tensor:
        """An encoder's maps, finest first, to logits [B, classes, size, size]."""
        features = None
        for stage, entry, level in zip(reversed(stages), self.entries, self.levels, strict=True):
            skip = entry(stage)
            features = level(skip if features is None else torch.cat([_resized(features, skip), skip], 1))
        return resize_bilinear(self.classify(features).float(), (size, size))


def _convolution(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _resized(features: Tensor, like: Tensor) -> Tensor:
    return resize_bilinear(features, like.shape[-2:]).to(like.dtype)
