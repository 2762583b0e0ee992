"""Convolutions in two or three dimensions, channels-last, arranged so that all of them use tensor cores.

cuDNN's tensor-core kernels need channel counts that are multiples of 8. With fewer input or output channels,
the taps take the place of those channels in a matrix product.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.kernels.backend import get_compute_dtype, select_triton
from echo_pretrain.kernels.group_norm import add_bias
from echo_pretrain.kernels.layout import divide_up, round_to_power_of_two, to_channels_last
from echo_pretrain.kernels.windows import ALIGNMENT, Windows, fold_windows, unfold_windows

TRANSPOSE_BLOCK_SIZE = 64

Epilogue = Callable[[Tensor, Tensor], Tensor]
"""Takes a convolution's output without its bias, and that bias, which it adds in a kernel of its own."""


class EpilogueConv(nn.Module):
    """A convolution layer that accepts an epilogue.

    The epilogue runs inside `forward`, because ZeRO stage 3 partitions the bias again afterwards.
    """

    bias: Any

    def forward(self, input: Tensor, epilogue: Epilogue | None = None) -> Tensor:
        if epilogue is None:
            return self.apply_convolution(input, self.bias)
        return epilogue(self.apply_convolution(input, None), self.bias)

    def apply_convolution(self, features: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


@torch.compiler.disable
def convolve(
    features: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """`F.conv2d` or `F.conv3d`, in the compute type. `stride` and `padding` have one entry for each axis."""
    output_count, input_count, *kernel = weight.shape
    rows = to_channels_last(features, get_compute_dtype(features))
    is_dense = set(stride) == {1} and all(margin < size for margin, size in zip(padding, kernel, strict=True))
    if output_count < min(ALIGNMENT, input_count) and is_dense:
        output = _convolve_to_few_channels(rows, weight, padding)
        return (output if bias is None else output + bias.to(output.dtype)).movedim(-1, 1)
    if is_dense and set(kernel) == {1}:
        return _multiply(rows, weight.flatten(1), bias).movedim(-1, 1)
    if input_count < ALIGNMENT:
        return _convolve_from_few_channels(rows, weight, bias, stride, padding).movedim(-1, 1)
    convolution = F.conv2d if len(kernel) == 2 else F.conv3d
    output = convolution(
        rows.movedim(-1, 1), _pack_weight(weight, rows.dtype), None, tuple(stride), tuple(padding)
    )
    return output if bias is None else add_bias(output, bias)


def _convolve_from_few_channels(
    rows: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    windows = _describe_windows(rows.shape[1:-1], weight.shape[2:], stride, padding, rows.shape[-1])
    columns = unfold_windows(rows.view(len(rows), *windows.size, -1), windows)
    matrix = F.pad(weight.movedim(1, -1).flatten(1), (0, windows.width - windows.entry_count))
    output = _multiply(columns, matrix, bias)
    return output if rows.ndim == 5 else output.squeeze(1)


def _convolve_to_few_channels(rows: Tensor, weight: Tensor, padding: Sequence[int]) -> Tensor:
    """At stride 1, a convolution is the transposed convolution with the flipped kernel."""
    kernel = weight.shape[2:]
    margins = [size - 1 - margin for size, margin in zip(kernel, padding, strict=True)]
    grid = [
        length + before - after
        for length, before, after in zip(rows.shape[1:-1], padding, margins, strict=True)
    ]
    windows = _describe_windows(grid, kernel, (), margins, len(weight))
    matrix = weight.flatten(2).flip(2).permute(2, 0, 1).flatten(0, 1)
    columns = _multiply(rows, F.pad(matrix, (0, 0, 0, windows.width - windows.entry_count)), None)
    return fold_windows(columns.view(len(rows), *windows.counts, -1), windows).view(len(rows), *grid, -1)


def _describe_windows(
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    channel_count: int,
) -> Windows:
    """Missing leading axes have size 1, stride 1 and no padding."""
    size, kernel, stride = ((1, 1, 1, *values)[-3:] for values in (size, kernel, stride))
    return Windows(size, kernel, stride, (0, *padding)[-3:], channel_count)


def _multiply(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(rows, matrix.to(rows.dtype), None if bias is None else bias.to(rows.dtype))


def _pack_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight` as cuDNN reads it: channels-last, in `dtype`."""
    if not select_triton("pack_weight", dtype, weight.numel()):
        return to_channels_last(weight, dtype).movedim(-1, 1)
    packed = _Transpose.apply(weight.flatten(2), dtype)
    return packed.unflatten(1, weight.shape[2:]).movedim(-1, 1)


class _Transpose(torch.autograd.Function):
    """Swaps the last two of three axes and casts, in one coalesced pass."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, dtype: torch.dtype) -> Tensor:
        from echo_pretrain.kernels import convolution_kernels as kernels

        ctx.dtype = source.dtype
        count, row_count, column_count = source.shape
        target = source.new_empty(count, column_count, row_count, dtype=dtype)
        block = [min(round_to_power_of_two(size), TRANSPOSE_BLOCK_SIZE) for size in source.shape[1:]]
        grid = (count, *map(divide_up, source.shape[1:], block))
        kernels.transpose_matrices[grid](source.contiguous(), target, row_count, column_count, *block)
        return target

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Transpose.apply(gradient, ctx.dtype), None
