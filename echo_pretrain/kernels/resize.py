"""Bilinear resizing that is deterministic on a GPU without sorting, and can be captured in a CUDA graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.kernels.backend import is_gpu_formulation, select_triton
from echo_pretrain.kernels.layout import choose_block, divide_up, to_channels_last


def resize_bilinear(images: Tensor, size: Sequence[int]) -> Tensor:
    """`F.interpolate(images, size, mode="bilinear")` for [B, C, H, W].

    On a GPU the result is channels-last, and has the type of `images` under autocast too. There, in
    deterministic mode, `F.interpolate` is decomposed into indexing whose backward pass sorts.
    """
    if is_gpu_formulation(images):
        return _resize_on_gpu(images, *size)
    return F.interpolate(images, tuple(size), mode="bilinear")


@torch.compiler.disable
def _resize_on_gpu(images: Tensor, height: int, width: int) -> Tensor:
    element_count = max(images.numel(), images.shape[:2].numel() * height * width)
    if select_triton("resize_bilinear", images.dtype, element_count):
        return _Resize.apply(to_channels_last(images, images.dtype), height, width).movedim(-1, 1)
    with torch.autocast(images.device.type, enabled=False):
        exact = images.to(torch.promote_types(images.dtype, torch.float32))
        resized = _build_weights(exact, 2, height) @ exact @ _build_weights(exact, 3, width).T
    return resized.to(images.dtype).contiguous(memory_format=torch.channels_last)


def _build_weights(images: Tensor, axis: int, size: int) -> Tensor:
    """[size, images.shape[axis]]: linear interpolation along one axis."""
    original = torch.arange(images.shape[axis], dtype=images.dtype, device=images.device)
    resized = torch.arange(size, dtype=images.dtype, device=images.device)
    coordinates = ((resized + 0.5) * (len(original) / size) - 0.5).clamp(0, len(original) - 1)
    return (1 - (coordinates[:, None] - original).abs()).relu()


class _Resize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, height: int, width: int) -> Tensor:
        ctx.size = images.shape[1:3]
        return _launch_resize(images, height, width, backward=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        height, width = ctx.size
        return _launch_resize(gradient.contiguous(), height, width, backward=True), None, None


def _launch_resize(source: Tensor, height: int, width: int, backward: bool) -> Tensor:
    from echo_pretrain.kernels import resize_kernels

    image_count, read_height, read_width, channel_count = source.shape
    target = source.new_empty(image_count, height, width, channel_count)
    y_taps = divide_up(2 * read_height, height) if backward else 2
    x_taps = divide_up(2 * read_width, width) if backward else 2
    row_count = image_count * height * width
    block = choose_block(channel_count)
    resize_kernels.resize[(divide_up(row_count, block["BLOCK_ROWS"]),)](
        source, target, row_count, height, width, read_height, read_width, y_taps, x_taps, backward, **block
    )
    return target
