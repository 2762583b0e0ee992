"""CardiacNet's Consistency Deformation Discriminator for one class, and its hinge losses (Eq. 9)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.kernels.backend import is_gpu_formulation
from echo_pretrain.kernels.convolution import EpilogueConv, convolve
from echo_pretrain.kernels.group_norm import normalize_and_activate
from echo_pretrain.kernels.video_layers import convolve_frames, group_count, to_frames
from echo_pretrain.nets.clip_autoencoder import CELL, ClipNetwork, Design, Standardise

NEGATIVE_SLOPE = 0.2


class PixelsToCells(nn.Module):
    """[B, C, (T,) H, W] -> [B, C * 16, (T,) H / 4, W / 4], with channels last in memory."""

    def forward(self, pixels: Tensor) -> Tensor:
        cells = pixels.unfold(-2, CELL, CELL).unfold(-2, CELL, CELL)
        return cells.movedim(1, -3).flatten(-3).movedim(-1, 1)


class FrameConv(EpilogueConv, nn.Conv2d):
    def apply_convolution(self, features: Tensor, bias: Tensor | None) -> Tensor:
        return convolve_frames(features, self.weight, bias, self.stride, self.padding)


class ClipConv(EpilogueConv, nn.Conv3d):
    def apply_convolution(self, features: Tensor, bias: Tensor | None) -> Tensor:
        padding = [int(margin) for margin in self.padding]
        if is_gpu_formulation(features):
            return convolve(features, self.weight, bias, self.stride, padding)
        if any(
            padding
        ):  # oneDNN's 16-bit weight gradient is wrong when the kernel exceeds the unpadded input
            features = F.pad(features, [margin for margin in padding[::-1] for _ in range(2)])
        return F.conv3d(features, self.weight, bias, self.stride)


class NormLeakyReLU(nn.GroupNorm):
    """GroupNorm then LeakyReLU. BatchNorm would mix real and drawn clips, and differ between ranks."""

    def __init__(self, channels: int) -> None:
        super().__init__(group_count(channels), channels)

    def forward(self, input: Tensor, input_bias: Tensor | None = None) -> Tensor:
        if input_bias is None:
            return F.leaky_relu(super().forward(input), NEGATIVE_SLOPE)
        return normalize_and_activate(input, self, NEGATIVE_SLOPE, input_bias).output


class PatchGan(ClipNetwork):
    """On a GPU, each norm is the epilogue of the convolution before it."""

    @torch.compiler.disable
    def forward_on_gpu(self, features: Tensor) -> Tensor:
        for layer, successor in pairwise(self):
            if isinstance(successor, NormLeakyReLU):
                features = layer(features, successor)
            elif not isinstance(layer, NormLeakyReLU):
                features = layer(features)
        return self[-1](features)


def patch_gan(design: Design, axes: int, channels: int, widths: Sequence[int]) -> nn.Sequential:
    """A grid of scores for frames (`axes=2`) or clips (3). The `fast` one starts from 4 x 4 pixel cells."""
    conv: Any = FrameConv if axes == 2 else ClipConv
    if design == "fast":
        stem = [PixelsToCells(), conv(channels * CELL**2, widths[0], 1)]
        body = [conv(narrow, wide, (3, 4, 4)[-axes:], 2, 1) for narrow, wide in pairwise(widths)]
        head = conv(widths[-1], 1, 1)
    else:
        stem = [conv(channels, widths[0], 4, 2, 2)]
        strides = [2] * (len(widths) - 2) + [1]
        body = [conv(*pair, 4, stride, 2) for pair, stride in zip(pairwise(widths), strides, strict=False)]
        head = conv(widths[-1], 1, 4, 1, 2)
    layers = [Standardise(), *stem, nn.LeakyReLU(NEGATIVE_SLOPE)]
    for layer, width in zip(body, widths[1:], strict=True):
        # The activation keeps its index, because later indices are part of the checkpoint's keys.
        layers += [layer, NormLeakyReLU(width), nn.Identity()]
    return PatchGan(*layers, head)


def tubes(clips: Tensor, side: int) -> Tensor:
    """[B, C, T, H, W] -> [B * regions, C, T, side, side]: each square region through the whole clip."""
    return clips.unfold(3, side, side).unfold(4, side, side).permute(0, 3, 4, 1, 2, 5, 6).flatten(0, 2)


class ClipDiscriminator(nn.Module):
    def __init__(self, design: Design, channels: int, widths: Sequence[int], whole: bool, tube: int | None):
        """`whole` judges frames and whole clips; `tube` is the side of the regions to judge, if any."""
        super().__init__()
        self.tube = tube
        self.spatial = patch_gan(design, 2, channels, widths) if whole else None
        self.temporal = patch_gan(design, 3, channels, widths)

    def forward(self, clips: Tensor) -> list[Tensor]:
        """[B, scores] for each term of Eq. 9 that is switched on: clips, frames, regions."""
        scores = []
        if self.spatial is not None:
            scores += [self.temporal(_channels_last(clips)), self.spatial(to_frames(clips))]
        if self.tube:
            scores.append(self.temporal(_channels_last(tubes(clips, self.tube))))
        return [term.reshape(len(clips), -1).to(clips.dtype) for term in scores]


def _channels_last(clips: Tensor) -> Tensor:
    return clips.contiguous(memory_format=torch.channels_last_3d)


def fooling_loss(drawn: list[Tensor]) -> Tensor:
    """The generator's side: it wants high scores."""
    return -torch.stack([term.mean() for term in drawn]).sum()


def hinge_loss(real: list[Tensor], drawn: list[Tensor]) -> Tensor:
    """The discriminator's side: real clips above 1, drawn ones below -1."""
    terms = [F.relu(1 - high).mean() + F.relu(1 + low).mean() for high, low in zip(real, drawn, strict=True)]
    return torch.stack(terms).sum()
