"""GroupNorm with its activation, fused with the additions around it, on channels-last features [B, C, *grid].

On CUDA, stock GroupNorm runs in fp32 under autocast and transposes to channels-first, and a convolution's
bias and that bias's gradient each take a pass over the features.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.kernels.backend import get_compute_dtype, select_triton
from echo_pretrain.kernels.layout import (
    BLOCK_ELEMENT_COUNT,
    choose_block,
    divide_up,
    round_to_power_of_two,
    to_channels_last,
)

REDUCTION_PROGRAM_COUNT = 512  # about four for each multiprocessor of an H100
MAX_SAMPLE_COUNT = 65535  # CUDA's limit on grid axis 1


class Normalized(NamedTuple):
    output: Tensor
    shortcut: Tensor
    """The input. A residual connection from here has its gradient added inside the norm's backward kernel."""


@torch.compiler.disable
def normalize_and_activate(
    features: Tensor,
    norm: nn.GroupNorm,
    negative_slope: float | None = None,
    input_bias: Tensor | None = None,
) -> Normalized:
    """`activation(norm(features + input_bias))`, in the compute type.

    Args:
        features: [B, C, *grid].
        norm: Supplies the parameters, the group count and eps.
        negative_slope: That of a LeakyReLU, or None for SiLU.
        input_bias: [C], the bias of the convolution that produced `features`.
    """
    dtype = get_compute_dtype(features)
    rows = to_channels_last(features, dtype)
    if select_triton("group_norm", dtype, rows.numel(), len(rows) <= MAX_SAMPLE_COUNT):
        output, rows = _GroupNorm.apply(
            rows, norm.weight, norm.bias, input_bias, norm.num_groups, norm.eps, negative_slope
        )
    else:
        biased = (rows if input_bias is None else rows + input_bias).to(norm.weight.dtype)
        output = F.group_norm(biased.movedim(-1, 1), norm.num_groups, norm.weight, norm.bias, norm.eps)
        output = F.silu(output) if negative_slope is None else F.leaky_relu(output, negative_slope)
        output = to_channels_last(output, dtype)
    return Normalized(output.movedim(-1, 1), rows.movedim(-1, 1))


@torch.compiler.disable
def add_bias(features: Tensor, bias: Tensor, shortcut: Tensor | None = None) -> Tensor:
    """`features + bias + shortcut` in one pass, in the type of `features`. `bias` is [C]."""
    rows = to_channels_last(features, features.dtype)
    shortcut = None if shortcut is None else to_channels_last(shortcut, rows.dtype)
    if select_triton("add_bias", rows.dtype, rows.numel()):
        return _AddBias.apply(rows, bias, shortcut).movedim(-1, 1)
    rows = rows + bias.to(rows.dtype)
    return (rows if shortcut is None else rows + shortcut).movedim(-1, 1)


class _Partition:
    """How the kernels divide features [sample_count, row_count, channel_count] among their programs."""

    def __init__(self, features: Tensor, sample_count: int) -> None:
        self.sample_count = sample_count
        self.channel_count = features.shape[-1]
        self.row_count = features.numel() // (sample_count * self.channel_count)
        self.block = choose_block(self.channel_count)
        block_count = divide_up(self.row_count, self.block["BLOCK_ROWS"])
        blocks_per_split = divide_up(block_count, divide_up(REDUCTION_PROGRAM_COUNT, sample_count))
        self.split_size = blocks_per_split * self.block["BLOCK_ROWS"]
        self.split_count = divide_up(block_count, blocks_per_split)
        self.block_grid = (block_count, sample_count)
        self.split_grid = (self.split_count, sample_count)

    def choose_group_block(self, group_count: int) -> dict[str, int]:
        """The trailing arguments of the kernels that combine one group's partials."""
        group_size = self.channel_count // group_count
        block_group = round_to_power_of_two(group_size)
        block_splits = 1
        while block_splits < self.split_count:
            block_splits *= 8  # not 2, since each value is another compilation
        return {
            "sample_count": self.sample_count,
            "split_count": self.split_count,
            "channel_count": self.channel_count,
            "GROUP_SIZE": group_size,
            "BLOCK_GROUP": block_group,
            "BLOCK_SPLITS": block_splits,
            "BLOCK_SAMPLES": max(BLOCK_ELEMENT_COUNT // 2 // (block_group * block_splits), 1),
        }


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        input_bias: Tensor | None,
        group_count: int,
        eps: float,
        negative_slope: float | None,
    ) -> tuple[Tensor, Tensor]:
        from echo_pretrain.kernels import group_norm_kernels as kernels

        partition = _Partition(features, len(features))
        group_block = partition.choose_group_block(group_count)
        partials = _allocate(features, len(features), partition.split_count, 2)
        statistics = _allocate(features, len(features), 3)
        output = torch.empty_like(features)
        kernels.reduce_moments[partition.split_grid](
            features, partials, partition.row_count, partition.split_size, **partition.block
        )
        kernels.combine_moments[group_count, divide_up(len(features), group_block["BLOCK_SAMPLES"])](
            partials, input_bias, statistics, partition.row_count, partition.split_size, eps, **group_block
        )
        kernels.normalize_forward[partition.block_grid](
            features, statistics, weight, bias, output, partition.row_count, negative_slope, **partition.block
        )
        ctx.save_for_backward(features, statistics, weight, bias)
        ctx.set_materialize_grads(False)
        ctx.partition = partition
        ctx.group_count = group_count
        ctx.negative_slope = negative_slope
        return output, features

    @staticmethod
    def backward(ctx: Any, d_output: Tensor | None, d_shortcut: Tensor | None) -> tuple[Tensor | None, ...]:
        from echo_pretrain.kernels import group_norm_kernels as kernels

        if d_output is None:
            return d_shortcut, *[None] * 6
        saved = ctx.saved_tensors
        features, statistics, weight, _ = saved
        partition = ctx.partition
        row_count = partition.row_count
        d_output = d_output.contiguous()
        d_shortcut = None if d_shortcut is None else d_shortcut.contiguous()
        partials = _allocate(features, len(features), partition.split_count, 2)
        coefficients = _allocate(features, len(features), 2)
        d_parameters = [_allocate(features) for _ in range(3)]
        d_features = torch.empty_like(features)
        kernels.reduce_gradients[partition.split_grid](
            d_output, *saved, partials, row_count, partition.split_size, ctx.negative_slope, **partition.block
        )
        group_block = partition.choose_group_block(ctx.group_count)
        kernels.combine_gradients[(ctx.group_count,)](
            partials, statistics, weight, coefficients, *d_parameters, row_count, **group_block
        )
        kernels.normalize_backward[partition.block_grid](
            d_output,
            d_shortcut,
            *saved,
            coefficients,
            d_features,
            row_count,
            ctx.negative_slope,
            **partition.block,
        )
        d_weight, d_bias, d_input_bias = d_parameters
        return (
            d_features,
            d_weight,
            d_bias,
            d_input_bias if ctx.needs_input_grad[3] else None,
            None,
            None,
            None,
        )


class _AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, bias: Tensor, shortcut: Tensor | None) -> Tensor:
        from echo_pretrain.kernels import group_norm_kernels as kernels

        partition = _Partition(features, 1)
        output = torch.empty_like(features)
        kernels.add_bias[partition.block_grid](
            features, bias, shortcut, output, partition.row_count, **partition.block
        )
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        from echo_pretrain.kernels import group_norm_kernels as kernels

        gradient = gradient.contiguous()
        partition = _Partition(gradient, 1)
        sums = _allocate(gradient, partition.split_count)
        kernels.reduce_columns[partition.split_grid](
            gradient, sums, partition.row_count, partition.split_size, **partition.block
        )
        return gradient, sums.sum(0), gradient if ctx.needs_input_grad[2] else None


def _allocate(features: Tensor, *shape: int) -> Tensor:
    """An uninitialized float32 tensor [*shape, C]."""
    return features.new_empty(*shape, features.shape[-1], dtype=torch.float32)
