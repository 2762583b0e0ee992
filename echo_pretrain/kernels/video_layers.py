"""Layers for clips [B, C, T, H, W]. Each has the parameters and the result of the stock one that it extends.

They keep channels last in memory, where a clip is also a batch of frames and a matrix of T rows, for free.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.kernels.backend import is_gpu_formulation
from echo_pretrain.kernels.convolution import EpilogueConv, convolve
from echo_pretrain.kernels.group_norm import normalize_and_activate
from echo_pretrain.kernels.resize import resize_bilinear


def to_frames(clips: Tensor) -> Tensor:
    """[B, C, T, H, W] -> [B * T, C, H, W]"""
    return clips.permute(0, 2, 3, 4, 1).contiguous().flatten(0, 1).permute(0, 3, 1, 2)


def to_clips(frames: Tensor, batch: int) -> Tensor:
    return frames.permute(0, 2, 3, 1).contiguous().unflatten(0, (batch, -1)).permute(0, 4, 1, 2, 3)


def convolve_frames(frames: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> Tensor:
    """`F.conv2d`, in the formulation for the device."""
    if is_gpu_formulation(frames):
        return convolve(frames, weight, bias, stride, padding)
    return F.conv2d(frames, weight, bias, stride, padding)


class SpaceConv(EpilogueConv, nn.Conv3d):
    """A convolution within each frame."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1, kernel: int = 3, padding: int = 1) -> None:
        super().__init__(inputs, outputs, (1, kernel, kernel), (1, stride, stride), (0, padding, padding))

    def apply_convolution(self, features: Tensor, bias: Tensor | None) -> Tensor:
        frames = convolve_frames(
            to_frames(features), self.weight.squeeze(2), bias, self.stride[1:], self.padding[1:]
        )
        return to_clips(frames, features.shape[0])


class TimeConv(EpilogueConv, nn.Conv3d):
    """A convolution over three frames at each pixel."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, (3, 1, 1), padding=(1, 0, 0))

    def apply_convolution(self, features: Tensor, bias: Tensor | None) -> Tensor:
        output = convolve_frames(features.flatten(3), self.weight.flatten(3), bias, (1, 1), (1, 0))
        return output.unflatten(3, features.shape[3:])


class Upsample(nn.Module):
    """Trilinear upsampling by (1, 2, 2), which is bilinear on each frame."""

    def forward(self, clips: Tensor) -> Tensor:
        return upsample_frames(clips)


def upsample_frames(clips: Tensor) -> Tensor:
    size = (2 * clips.shape[3], 2 * clips.shape[4])
    return to_clips(resize_bilinear(to_frames(clips), size), clips.shape[0])


class NormSiLU(nn.GroupNorm):
    """GroupNorm then SiLU, keeping only its input for the backward pass."""

    def __init__(self, channels: int) -> None:
        super().__init__(group_count(channels), channels, eps=1e-6)

    def forward(self, input: Tensor) -> Tensor:
        if is_gpu_formulation(input):
            return normalize_and_activate(input, self).output
        return self.with_recipe(input)[0]

    def with_recipe(self, clips: Tensor) -> tuple[Tensor, Callable[[], Tensor]]:
        """The output, and a way to make it again from what the backward pass keeps anyway."""
        batch, channels, *grid = clips.shape
        rows = clips.permute(0, 2, 3, 4, 1).contiguous().view(batch, -1, channels)
        output, *parts = _NormSiLU.apply(rows, self.weight, self.bias, self.num_groups, self.eps)

        def as_clips(rows: Tensor) -> Tensor:
            return rows.view(batch, *grid, channels).permute(0, 4, 1, 2, 3)

        return as_clips(output), lambda: as_clips(_activate(*parts))


def group_count(channels: int) -> int:
    """32 groups, or fewer in a narrow network, so that a group has at least two channels."""
    return max(count for count in range(1, 33) if channels % count == 0 and count <= max(channels // 2, 1))


class _NormSiLU(torch.autograd.Function):
    """On rows [B, N, C]. All statistics are column sums, which the stock channels-last kernel is slow at."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Any:
        mean = _group_mean(rows, groups, weight.dtype)
        centred = rows - mean.to(rows.dtype)
        inverse = (_group_mean(centred.square(), groups, weight.dtype) + eps).rsqrt()
        parts = centred, inverse * weight, bias.clone()
        ctx.save_for_backward(*parts, inverse, weight)
        ctx.mark_non_differentiable(*parts)
        ctx.set_materialize_grads(False)
        ctx.groups = groups
        return _activate(*parts), *parts

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        centred, scale, bias, inverse, weight = ctx.saved_tensors
        scratch = _affine(centred, scale, bias)
        grad = torch.ops.aten.silu_backward(grad, scratch)
        shifts = grad.sum(1, keepdim=True).to(weight.dtype)
        scales = torch.mul(grad, centred, out=scratch).sum(1, keepdim=True) * inverse
        offset, slope = (
            -inverse * _group_mean(total * weight, ctx.groups, weight.dtype) / centred.shape[1]
            for total in (shifts, scales * inverse)
        )
        torch.addcmul(offset.to(grad.dtype), grad, scale.to(grad.dtype), out=grad)
        return (
            grad.addcmul_(centred, slope.to(grad.dtype)),
            scales.sum((0, 1)),
            shifts.sum((0, 1)),
            None,
            None,
        )


def _activate(rows: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.silu(_affine(rows, scale, shift), inplace=True)


def _affine(rows: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return torch.addcmul(shift.to(rows.dtype), rows, scale.to(rows.dtype))


def _group_mean(rows: Tensor, groups: int, dtype: torch.dtype) -> Tensor:
    """[B, N, C] -> [B, 1, C]: for each channel, the mean over its whole group."""
    # Not `mean`, which first copies 16-bit rows to 32 bits.
    columns = (rows.sum(1, keepdim=True).to(dtype) / rows.shape[1]).unflatten(2, (groups, -1))
    return columns.mean(3, keepdim=True).expand_as(columns).flatten(2)
