"""CardiacNet's deformation codebook: a code for each frame, then vector quantisation (Eq. 2 to 4)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

# Use is measured against an even share. A fresh code that nothing picks dies again in 69 steps.
DEAD, FRESH = 0.05, 0.1


class Quantised(NamedTuple):
    features: Tensor  # [B, D, T, h, w]: the nearest codes, passing gradients straight through
    commitment: Tensor
    queries: Tensor  # [N, D], detached
    codes: Tensor  # [N]


class CodeStatistics(NamedTuple):
    """One micro-batch's contribution to the update of K codes."""

    counts: Tensor  # [K, 1]
    sums: Tensor  # [K, D]
    restart_vectors: Tensor  # [K, D]: replaces the code if it is dead
    priorities: Tensor  # [K, 1]: the micro-batch with the highest priority supplies the restart vector


class Codebook(nn.Module):
    vectors: Tensor
    use: Tensor

    def __init__(self, size: int, width: int, frames: int | None, decay: float) -> None:
        """`frames=None` leaves the position code out."""
        super().__init__()
        self.decay = decay
        self.position = nn.Parameter(0.02 * torch.randn(frames, width)) if frames else None
        # Every code starts dead, so the first step fills the codebook from its own features.
        self.register_buffer("vectors", torch.zeros(size, width))
        self.register_buffer("use", torch.zeros(size, 1))

    def forward(self, features: Tensor) -> Quantised:
        grid = features.permute(0, 2, 3, 4, 1).to(self.vectors.dtype)
        if self.position is not None:
            grid = grid + self.position[:, None, None]
        queries = grid.detach().flatten(0, 3)
        with torch.autocast(grid.device.type, enabled=False):
            codes = torch.addmm(self.vectors.square().sum(1), queries, self.vectors.T, alpha=-2).argmin(1)
        nearest = torch.where(self.use.any(), self.vectors[codes], queries).view(grid.shape)  # Eq. 2
        passed = grid + (nearest - grid).detach()
        return Quantised(passed.permute(0, 4, 1, 2, 3), F.mse_loss(grid, nearest), queries, codes)  # Eq. 3

    def compute_statistics(
        self, queries: Tensor, codes: Tensor, restart_indices: Tensor, priorities: Tensor
    ) -> CodeStatistics:
        """Summarize one micro-batch for `update_codebooks`.

        Args:
            queries: [N, D], from `forward`.
            codes: [N], from `forward`.
            restart_indices: [2, K] random indices into `queries`.
            priorities: [K, 1] random numbers.
        """
        one_hot = (torch.arange(len(self.vectors), device=codes.device)[:, None] == codes).to(queries.dtype)
        with torch.autocast(queries.device.type, enabled=False):
            sums = one_hot @ queries  # a deterministic index_add_ would sort on a GPU
        # Interpolated, because there may be fewer queries than codes, and duplicate codes would tie.
        near, far = queries[restart_indices]
        return CodeStatistics(one_hot.sum(1, keepdim=True), sums, near.lerp(far, 0.1), priorities)


def update_codebooks(codebooks: Sequence[Codebook], statistics: CodeStatistics, applied: Tensor) -> None:
    """Eq. 4, weighted by counts, from the statistics of all ranks.

    Args:
        codebooks: With equal sizes and decay. They share kernel launches and collectives.
        statistics: Stacked to [micro-batches, codebooks, K, ...].
        applied: A boolean on the device. If false, nothing changes.
    """
    counts, sums, restart_vectors = _reduce_statistics(statistics)
    decay = codebooks[0].decay
    old_vectors = torch.stack([codebook.vectors for codebook in codebooks])
    old_use = torch.stack([codebook.use for codebook in codebooks])
    rate = (1 - decay) * counts.shape[1] / counts.sum(1, keepdim=True) * old_use.any(1, keepdim=True)
    kept = decay * old_use
    use = kept + rate * counts
    dead = use < DEAD
    vectors = torch.where(dead, restart_vectors, (kept * old_vectors + rate * sums) / use)
    torch._foreach_copy_(
        [codebook.vectors for codebook in codebooks] + [codebook.use for codebook in codebooks],
        [*vectors.where(applied, old_vectors), *use.masked_fill(dead, FRESH).where(applied, old_use)],
    )


def _reduce_statistics(statistics: CodeStatistics) -> Sequence[Tensor]:
    """The counts, sums and restart vectors over all micro-batches and ranks."""
    priorities, indices = statistics.priorities.max(0, keepdim=True)
    restart_vectors = statistics.restart_vectors.take_along_dim(indices, 0)[0]
    counts = statistics.counts.sum(0)
    sums = statistics.sums.sum(0)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return counts, sums, restart_vectors
    highest = priorities.clone()
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    parts = [counts, sums, restart_vectors * (priorities == highest)[0]]
    joined = torch.cat(parts, 2)
    dist.all_reduce(joined)
    return joined.split([part.shape[2] for part in parts], 2)


def compute_perplexity(counts: Tensor) -> Tensor:
    """The number of evenly used codes that has the same entropy as `counts`."""
    return torch.special.entr(counts / counts.sum()).sum().exp()
