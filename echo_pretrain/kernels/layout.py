"""Channels-last views. A feature map [B, C, *grid] is stored as [B, *grid, C], the form that kernels take."""

import torch
from torch import Tensor

BLOCK_ELEMENT_COUNT = 4096  # with BLOCK_WARP_COUNT, two 16-byte loads of bf16 for each thread
BLOCK_WARP_COUNT = 8


def to_channels_last(features: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, C, *grid] -> contiguous [B, *grid, C]. Copies only if the layout or the type differs."""
    return features.movedim(1, -1).to(dtype).contiguous()


def divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_to_power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def choose_block(channel_count: int) -> dict[str, int]:
    """Launch options for a kernel whose programs each process BLOCK_ROWS whole rows of a matrix."""
    block_channels = round_to_power_of_two(channel_count)
    return {
        "CHANNELS": channel_count,
        "BLOCK_CHANNELS": block_channels,
        "BLOCK_ROWS": max(BLOCK_ELEMENT_COUNT // block_channels, 1),
        "num_warps": BLOCK_WARP_COUNT,
    }
