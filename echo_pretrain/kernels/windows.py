"""im2col and its transpose, between a volume [B, T, H, W, C] and its columns [B, T', H', W', width].

A column holds one window's taps in row-major order with their channels, then zeros up to `width`.
"""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.kernels.backend import select_triton
from echo_pretrain.kernels.layout import divide_up, round_to_power_of_two

ALIGNMENT = 8  # tensor cores need rows of whole 16-byte vectors
GATHER_ELEMENT_COUNT = 1024  # for each program: these loads are scalar, and each takes an address register


class Windows(NamedTuple):
    """A convolution's geometry. Each tuple is for T, H and W."""

    size: tuple[int, ...]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    channel_count: int

    @property
    def counts(self) -> tuple[int, ...]:
        axes = zip(self.size, self.kernel, self.stride, self.padding, strict=True)
        return tuple((size + 2 * padding - kernel) // stride + 1 for size, kernel, stride, padding in axes)

    @property
    def entry_count(self) -> int:
        return prod(self.kernel) * self.channel_count

    @property
    def width(self) -> int:
        return divide_up(self.entry_count, ALIGNMENT) * ALIGNMENT


def unfold_windows(volume: Tensor, windows: Windows) -> Tensor:
    if _select_kernels(volume, windows):
        return _WindowCopy.apply(volume, windows, False)
    columns = F.pad(volume, [0, 0, *(padding for padding in windows.padding[::-1] for _ in range(2))])
    for axis, (kernel, stride) in enumerate(zip(windows.kernel, windows.stride, strict=True), 1):
        columns = columns.unfold(axis, kernel, stride)
    return F.pad(columns.movedim(4, -1).flatten(4), (0, windows.width - windows.entry_count))


def fold_windows(columns: Tensor, windows: Windows) -> Tensor:
    """The transpose of `unfold_windows`: each element is the sum of its entries in all columns."""
    if _select_kernels(columns, windows):
        return _WindowCopy.apply(columns, windows, True)
    volume = columns[..., : windows.entry_count].unflatten(4, (*windows.kernel, -1)).movedim(-1, 4)
    volume = volume.to(torch.promote_types(columns.dtype, torch.float32))
    for axis in (3, 2, 1):
        size, kernel, stride, padding = (values[axis - 1] for values in windows[:4])
        shape = [*volume.shape[:axis], size + 2 * padding, *volume.shape[axis + 1 : -1]]
        volume = torch.ops.aten.unfold_backward(volume, shape, axis, kernel, stride).narrow(
            axis, padding, size
        )
    return volume.to(columns.dtype)


def _select_kernels(tensor: Tensor, windows: Windows) -> bool:
    sample_size = max(prod(windows.counts) * windows.width, prod(windows.size) * windows.channel_count)
    return select_triton("im2col", tensor.dtype, len(tensor) * sample_size)


class _WindowCopy(torch.autograd.Function):
    """Folds or unfolds. Each is the other's backward pass."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, windows: Windows, fold: bool) -> Tensor:
        from echo_pretrain.kernels import convolution_kernels as kernels

        ctx.windows = windows
        ctx.fold = fold
        if fold:
            columns = source.contiguous()
            volume = source.new_empty(len(source), *windows.size, windows.channel_count)
            row_count = volume.numel()
            column_count = prod(map(divide_up, windows.kernel, windows.stride))
        else:
            volume = source.contiguous()
            columns = source.new_empty(len(source), *windows.counts, windows.width)
            row_count = columns.numel() // windows.width
            column_count = windows.width
        block_columns = round_to_power_of_two(column_count)
        block_rows = max(GATHER_ELEMENT_COUNT // block_columns, 1)
        geometry = (*windows.size, *windows.counts, *windows.kernel, *windows.stride, *windows.padding)
        kernel = kernels.fold_windows if fold else kernels.unfold_windows
        kernel[(divide_up(row_count, block_rows),)](
            volume,
            columns,
            row_count,
            *geometry,
            windows.channel_count,
            windows.width,
            block_rows,
            block_columns,
        )
        return volume if fold else columns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _WindowCopy.apply(gradient, ctx.windows, not ctx.fold), None, None
