"""Moving patches between a grid of cells and a packed list, with gathers only.

In deterministic mode a GPU sorts before it scatters, which includes the backward pass of `index_select`. No
cell is listed twice here, so each direction's backward pass is the other direction.

`patches` is [B, K]: each frame's cell indices.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def get_cell_indices(patches: Tensor, cell_count: int) -> Tensor:
    """[B * K]: each patch's cell, counted over the whole batch."""
    return (patches + cell_count * torch.arange(len(patches), device=patches.device)[:, None]).flatten()


def find_slots(patches: Tensor, cell_count: int) -> Tensor:
    """[B, cell_count]: the index of each cell's patch, counted over the whole batch, or -1."""
    matches = patches[:, None] == torch.arange(cell_count, device=patches.device)[:, None]
    offsets = patches.shape[1] * torch.arange(len(patches), device=patches.device)[:, None]
    return (matches.byte().argmax(2) + offsets).where(matches.any(2), -1)


def gather_patches(cells: Tensor, patches: Tensor, cell_count: int) -> Tensor:
    """[B * cell_count, D] to [B * K, D]."""
    return _MoveRows.apply(cells, patches, cell_count, True)


def scatter_patches(rows: Tensor, patches: Tensor, cell_count: int) -> Tensor:
    """[B * K, D] to [B * cell_count, D], zero in the other cells."""
    return _MoveRows.apply(rows, patches, cell_count, False)


class _MoveRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, patches: Tensor, cell_count: int, pack: bool) -> Tensor:
        ctx.save_for_backward(patches)
        ctx.cell_count = cell_count
        ctx.pack = pack
        return _move_rows(rows, patches, cell_count, pack)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (patches,) = ctx.saved_tensors
        return _move_rows(gradient, patches, ctx.cell_count, not ctx.pack), None, None, None


def _move_rows(rows: Tensor, patches: Tensor, cell_count: int, pack: bool) -> Tensor:
    if pack:
        return rows.index_select(0, get_cell_indices(patches, cell_count))
    return F.pad(rows, (0, 0, 1, 0)).index_select(0, find_slots(patches, cell_count).flatten() + 1)
