"""How the rows of a feature map lie in their frames."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.kernels.patches import find_slots, get_cell_indices

STEM_PADDING = 3


class Layout(NamedTuple):
    patch_count: int
    height: int
    width: int
    table: Tensor | None
    """[patch_count, 9]: each patch's 3x3 neighbors, or -1 where masked or outside. None for whole frames."""

    @property
    def row_count(self) -> int:
        return self.patch_count * self.height * self.width

    @property
    def options(self) -> dict[str, int]:
        return {"HEIGHT": self.height, "WIDTH": self.width}

    def apply_stride(self) -> "Layout":
        """After a padded convolution or maximum at stride 2."""
        return self._replace(height=(self.height + 1) // 2, width=(self.width + 1) // 2)

    def apply_pool(self, size: int) -> "Layout":
        return self._replace(height=self.height // size, width=self.width // size)

    def view_as_maps(self, rows: Tensor) -> Tensor:
        """[row_count, C] to a channels-last [patch_count, C, height, width]."""
        return rows.view(self.patch_count, self.height, self.width, -1).permute(0, 3, 1, 2)


class StemInput(NamedTuple):
    pixels: Tensor
    """[B, C, H + 6, W + 6], zero where padded or masked."""

    origins: Tensor
    """The offset in `pixels` of each patch's first window."""

    layout: Layout


def lay_out_frames(pixels: Tensor) -> StemInput:
    padded = _pad_pixels(pixels)
    origins = torch.arange(len(pixels), device=pixels.device, dtype=torch.int32) * padded[0].numel()
    return StemInput(padded, origins, Layout(len(pixels), pixels.shape[2], pixels.shape[3], None))


def lay_out_patches(pixels: Tensor, visible: Tensor, patch_size: int) -> StemInput:
    """`visible` is [B, K]: the indices of each frame's visible patches, in row-major order over the grid."""
    batch_size, channels, height, width = pixels.shape
    grid_height = height // patch_size
    grid_width = width // patch_size
    cell_count = grid_height * grid_width
    frames = torch.arange(batch_size, device=pixels.device)[:, None]
    slots = find_slots(visible, cell_count).view(batch_size, grid_height, grid_width)
    windows = F.pad(slots, (1, 1, 1, 1), value=-1).unfold(1, 3, 1).unfold(2, 3, 1).reshape(-1, 9)
    table = windows.index_select(0, get_cell_indices(visible, cell_count)).int()
    cells = pixels.reshape(batch_size, channels, grid_height, patch_size, grid_width, patch_size)
    padded = _pad_pixels((cells * (slots >= 0)[:, None, :, None, :, None]).reshape(pixels.shape))
    corners = (visible // grid_width * padded.shape[3] + visible % grid_width) * patch_size
    origins = (frames * padded[0].numel() + corners).int().contiguous()
    return StemInput(padded, origins, Layout(visible.numel(), patch_size, patch_size, table))


def _pad_pixels(pixels: Tensor) -> Tensor:
    return F.pad(pixels, (STEM_PADDING,) * 4).contiguous()
