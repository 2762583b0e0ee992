"""A 3x3 convolution on packed rows [N, C]: of scattered patches, or of whole square maps.

`backward` gives the gradients of the rows and of the kernel.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.nets.product import product

TAPS = 9


class Scattered(NamedTuple):
    """Multiplies every row by all nine taps, then adds up the nine products that meet at each."""

    taps: Tensor  # [N, 9]: the products that meet at each row. Tap t of row r is product 9r + t
    present: Tensor  # [N, 9]: 1, or 0 where the neighbour is hidden or outside
    mirrored: Tensor  # row r is tap t of exactly the row that is its own tap 8 - t

    @classmethod
    def of(cls, neighbours: Tensor, dtype: torch.dtype) -> "Scattered":
        present = neighbours < len(neighbours)
        taps = neighbours * present * TAPS + torch.arange(TAPS, device=neighbours.device)
        return cls(taps, present.to(dtype), neighbours.flip(1).flatten())

    def forward(self, rows: Tensor, kernel: Tensor) -> Tensor:
        products = product(rows, _by_tap(kernel, rows).T).view(-1, len(kernel))
        return F.embedding_bag(self.taps, products, mode="sum", per_sample_weights=self.present)

    def backward(self, gradient: Tensor, rows: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
        # A gather, so no atomics.
        d_products = F.pad(gradient, (0, 0, 0, 1)).index_select(0, self.mirrored).view(len(rows), -1)
        d_kernel = product(rows.T, d_products).view(-1, 3, 3, len(kernel)).permute(3, 0, 1, 2)
        return product(d_products, _by_tap(kernel, rows)), d_kernel


class Whole(NamedTuple):
    """With nothing hidden, the library's convolution is faster."""

    side: int

    def forward(self, rows: Tensor, kernel: Tensor) -> Tensor:
        return as_rows(F.conv2d(as_patches(rows, self.side), _channels_last(kernel, rows), padding=1))

    def backward(self, gradient: Tensor, rows: Tensor, kernel: Tensor) -> tuple[Tensor, Tensor]:
        maps, ones = (as_patches(gradient, self.side), as_patches(rows, self.side)), [1, 1]
        d_maps, d_kernel, _ = torch.ops.aten.convolution_backward(
            *maps, _channels_last(kernel, rows), None, ones, ones, ones, False, [0, 0], 1, [True, True, False]
        )
        return as_rows(d_maps), d_kernel


Convolution = Scattered | Whole


def as_rows(patches: Tensor) -> Tensor:
    return patches.permute(0, 2, 3, 1).flatten(0, 2)


def as_patches(rows: Tensor, side: int) -> Tensor:
    return rows.view(-1, side, side, rows.shape[1]).permute(0, 3, 1, 2)


def _by_tap(kernel: Tensor, like: Tensor) -> Tensor:
    """[9 * outputs, inputs]"""
    return kernel.permute(2, 3, 0, 1).to(like.dtype, memory_format=torch.contiguous_format).flatten(0, 2)


def _channels_last(kernel: Tensor, like: Tensor) -> Tensor:
    return kernel.to(like.dtype, memory_format=torch.channels_last)
