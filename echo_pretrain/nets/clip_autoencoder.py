"""CardiacNet's generator, in two designs. Neither shortens time, and neither has skips.

`paper` has the released layers: 3x3x3 convolutions from full resolution down. `fast` works on 4 x 4 pixel
cells from the first layer to the last, and convolves over space and time in turn.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.kernels.backend import is_gpu_formulation
from echo_pretrain.kernels.conv3d import FullConv, UpConv
from echo_pretrain.kernels.group_norm import add_bias, normalize_and_activate
from echo_pretrain.kernels.video_layers import NormSiLU, SpaceConv, TimeConv, Upsample, to_clips, to_frames
from echo_pretrain.nets.codebook import Codebook, Quantised

Design = Literal["paper", "fast"]
CELL = 4
GREY, CONTRAST = 0.2, 0.2  # round figures for the mean and the deviation of echo pixels
MOTION_GAIN = 3  # brings motion to about the contrast of the picture


class Generator(nn.Module):
    """Redraws a clip, in pixels of 0 to 1, through a codebook."""

    def __init__(self, design: Design, channels: int, widths: Sequence[int], codebook: Codebook) -> None:
        super().__init__()
        self.encoder = clip_encoder(design, channels, widths)
        self.codebook = codebook
        self.decoder = (_fast_decoder if design == "fast" else _paper_decoder)(channels, widths)

    def forward(self, clips: Tensor) -> tuple[Tensor, Quantised]:
        quantised = self.codebook(self.encoder(clips))
        return self.decode(quantised.features), quantised

    def decode(self, features: Tensor) -> Tensor:
        """Quantized features to pixels, in the type of `features`."""
        return self.decoder(features).to(features.dtype) * CONTRAST + GREY


def clip_encoder(design: Design, channels: int, widths: Sequence[int]) -> nn.Sequential:
    """[B, channels, T, H, W] -> [B, widths[-1], T, H / stride, W / stride]"""
    return (_fast_encoder if design == "fast" else _paper_encoder)(channels, widths)


def total_stride(design: Design, widths: Sequence[int]) -> int:
    return (CELL if design == "fast" else 1) * 2 ** (len(widths) - 1)


class ClipNetwork(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        return self.forward_on_gpu(input) if is_gpu_formulation(input) else super().forward(input)

    @torch.compiler.disable  # tracing would compile dozens of graphs of the views between the kernels
    def forward_on_gpu(self, features: Tensor) -> Tensor:
        return super().forward(features)


class Standardise(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels - GREY) / CONTRAST


class Residual(nn.Sequential):
    """Adds (NormSiLU, convolution) twice to its input. Each pair is two layers, or one `FullConv`."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_gpu_formulation(input):
            return input + super().forward(input)
        layers: list[Any] = []
        for layer in self:
            layers += [layer.norm, layer] if isinstance(layer, FullConv) else [layer]
        first_norm, first_conv, second_norm, second_conv = layers
        features, shortcut = normalize_and_activate(input, first_norm)
        features = first_conv(
            features, lambda output, bias: normalize_and_activate(output, second_norm, input_bias=bias).output
        )
        return second_conv(features, partial(add_bias, shortcut=shortcut))


def _paper_block(width: int) -> Residual:
    return Residual(FullConv(width, width, normalise=True), FullConv(width, width, normalise=True))


def _paper_encoder(channels: int, widths: Sequence[int]) -> nn.Sequential:
    layers = [Standardise(), FullConv(channels, widths[0])]
    for narrow, wide in pairwise(widths):
        layers += [FullConv(narrow, wide, stride=2), _paper_block(wide)]
    return ClipNetwork(*layers, FullConv(widths[-1], widths[-1], normalise=True))


def _paper_decoder(channels: int, widths: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = [NormSiLU(widths[-1])]
    for wide, narrow in pairwise(reversed(widths)):
        layers += [UpConv(wide, narrow), _paper_block(narrow), _paper_block(narrow)]
    return ClipNetwork(*layers, FullConv(widths[0], channels, normalise=True))


class AddMotion(nn.Module):
    """Appends each frame's departure from the clip's mean, which a small network is slow to find unaided."""

    def forward(self, clips: Tensor) -> Tensor:
        return torch.cat([clips, MOTION_GAIN * (clips - clips.mean(2, keepdim=True))], 1)


class CellsToPixels(nn.Module):
    def forward(self, clips: Tensor) -> Tensor:
        return to_clips(F.pixel_shuffle(to_frames(clips), CELL), clips.shape[0])


def _fast_block(width: int) -> Residual:
    return Residual(NormSiLU(width), SpaceConv(width, width), NormSiLU(width), TimeConv(width, width))


def _fast_encoder(channels: int, widths: Sequence[int]) -> nn.Sequential:
    stem = SpaceConv(2 * channels, widths[0], stride=CELL, kernel=2 * CELL, padding=CELL // 2)
    layers = [Standardise(), AddMotion(), stem, _fast_block(widths[0])]
    for narrow, wide in pairwise(widths):
        layers += [SpaceConv(narrow, wide, stride=2), _fast_block(wide)]
    return ClipNetwork(*layers, NormSiLU(widths[-1]), SpaceConv(widths[-1], widths[-1]))


def _fast_decoder(channels: int, widths: Sequence[int]) -> nn.Sequential:
    layers = [NormSiLU(widths[-1]), _fast_block(widths[-1])]
    for wide, narrow in pairwise(reversed(widths)):
        layers += [SpaceConv(wide, narrow), Upsample(), _fast_block(narrow)]
    head = SpaceConv(widths[0], channels * CELL**2)
    return ClipNetwork(*layers, NormSiLU(widths[0]), head, CellsToPixels())
