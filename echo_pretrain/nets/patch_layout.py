"""Where the kept patches lie, and which packed rows are neighbours in the image.

A packed feature map is a matrix [N, C] with N = B * K * side * side: image by image, kept patch by kept
patch, then the patch's pixels in reading order. K is fixed, so every shape is static.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.kernels.patches import find_slots


class PatchLayout:
    def __init__(self, kept: Tensor, grid: tuple[int, int]) -> None:
        """`kept` is [B, K]: each image's patch numbers, in reading order over the grid."""
        self._kept = kept
        self._grid = grid
        image = torch.arange(len(kept), device=kept.device)[:, None].expand_as(kept)
        self._places = (image.flatten(), kept.flatten() // grid[1], kept.flatten() % grid[1])
        slots = find_slots(kept, grid[0] * grid[1])
        # [B, rows, columns]: which packed patch lies at each place. One past the last stands for hidden.
        self._slots = slots.where(slots >= 0, kept.numel()).unflatten(1, grid)

    def cut(self, images: Tensor, margin: int = 0) -> Tensor:
        """The kept patches of [B, H, W, C] as [B * K, h, w, C]. `images` is padded by `margin` in all."""
        side = (images.shape[1] - margin) // self._grid[0]
        patches = images.unfold(1, side + margin, side).unfold(2, side + margin, side)
        return patches.permute(0, 1, 2, 4, 5, 3)[self._places]

    def widen(self, patches: Tensor, before: int, after: int, fill: int = 0) -> Tensor:
        """[B * K, side, side, C] with a margin taken from the neighbours, or `fill` where none is kept."""
        # A gather: in deterministic mode a GPU sorts before it scatters.
        tiles = F.pad(patches, (0, 0, 0, 0, 0, 0, 0, 1), value=fill)[self._slots]
        whole = tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)
        padded = F.pad(whole, (0, 0, before, after, before, after), value=fill)
        return self.cut(padded, before + after)

    def neighbours(self, side: int) -> Tensor:
        """[N, 9]: the rows under a 3x3 kernel centred on each row. N stands for hidden or outside."""
        numbers = self._row_numbers(side)
        return self.widen(numbers, 1, 1, fill=numbers.numel()).unfold(1, 3, 1).unfold(2, 3, 1).reshape(-1, 9)

    def pooling_rows(self, side: int) -> Tensor:
        """The rows of each patch widened up and left by one, as the stem's max-pool reads it.

        A missing row is replaced by the nearest of the patch's own, which changes no maximum.
        """
        numbers = self._row_numbers(side)
        widened = self.widen(numbers, 1, 0, fill=-1)
        nearest = torch.arange(-1, side, device=numbers.device).clamp(min=0)
        return torch.where(widened < 0, numbers[:, nearest][:, :, nearest], widened).flatten()

    def _row_numbers(self, side: int) -> Tensor:
        rows = self._kept.numel() * side * side
        return torch.arange(rows, device=self._kept.device).view(-1, side, side, 1)
