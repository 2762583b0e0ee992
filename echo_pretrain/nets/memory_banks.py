"""The latest embeddings of each class, and CardiacNet's two losses on them (Eq. 5 to 7)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

Distance = Callable[[Tensor, Tensor], Tensor]
"""Of two sets [2, J, D] and a mask [J] that is true for the leading entries, which alone count."""


def embed(pooled: Tensor) -> Tensor:
    """[2, B, D], normal then abnormal: each dimension standardised over the micro-batch, then over √D.

    That bounds the transport distance, and keeps a few wide dimensions (pose, gain) from drowning the rest.
    It takes two pairs: one alone would always give +1 and -1, and no gradient.
    """
    centred = pooled - pooled.mean((0, 1))
    return centred * (pooled.shape[2] * centred.square().mean((0, 1)) + 1e-10).rsqrt()


class _Sort(torch.autograd.Function):
    """Sorts along axis 1. The stock gradient is a scatter, which is slow in deterministic mode on a GPU."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ordered, permutation = values.sort(dim=1, stable=True)
        ctx.save_for_backward(permutation.argsort(1))
        return ordered

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.gather(1, ctx.saved_tensors[0])


def sorted_distance(sets: Tensor, valid: Tensor) -> Tensor:
    """Eq. 5 and 6 over the valid entry count. In one dimension the best matching pairs equal ranks."""
    first, second = _Sort.apply(sets.where(valid[:, None], torch.inf))
    return (first - second).where(valid[:, None], 0).square().sum() / valid.sum()


def sinkhorn_distance(sets: Tensor, valid: Tensor, halvings: int = 6, iterations: int = 8) -> Tensor:
    """The same with Sinkhorn's soft matching, whose blur starts at the mean cost and is halved in stages."""
    first, second = sets.transpose(1, 2)
    count = valid.sum()
    costs = (first[:, :, None] - second[:, None]).where(valid[:, None] & valid, 0).square()  # [D, J, J]
    with torch.no_grad():
        log_plan = -costs / (costs.sum((1, 2), keepdim=True) / count.square() + 1e-12)
        # Invalid entries match only each other, at no cost.
        log_plan.masked_fill_(valid[:, None] != valid, -torch.inf)
        for _ in range(halvings):
            log_plan *= 2
            for _ in range(iterations):
                log_plan = log_plan.log_softmax(1).log_softmax(2)
    return (log_plan.exp() * costs).sum() / count


class MemoryBanks(nn.Module):
    """Bank 0 holds normal clips and bank 1 abnormal ones, newest first. Unfilled slots are zero."""

    slots: Tensor
    filled: Tensor
    centroids: Tensor

    def __init__(self, size: int, width: int, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("slots", torch.zeros(2, size, width))
        self.register_buffer("filled", torch.tensor(0))
        self.register_buffer("centroids", torch.zeros(2, 1, width))

    def transport(self, live: Tensor, distance: Distance) -> Tensor:
        """The distance between the banks once `live` [2, B, D] has replaced their oldest entries.

        The value is a mean over the banks, at most 4. The gradient is that of Eq. 5's sum divided by B, like
        any loss over a batch: a longer bank must not weaken it.
        """
        pairs = live.shape[1]
        stored = self.slots[:, : max(self.slots.shape[1] - pairs, 0)]
        stored_count = self.filled.clamp(max=stored.shape[1])
        valid = torch.arange(-pairs, stored.shape[1], device=live.device) < stored_count
        live = live + (live - live.detach()) * stored_count / pairs
        return distance(torch.cat([live, stored], 1), valid)

    def spread(self, live: Tensor) -> Tensor:
        """Eq. 7 for both classes: the mean squared distance of a clip from its bank's centroid.

        The centroids are scaled to unit length, like the clips. Until the classes part, both lie so near
        zero that they would pull nowhere.
        """
        return (live - F.normalize(self.centroids, dim=2)).square().sum(2).mean(1).sum() * (self.filled > 0)

    def update(self, embeddings: Tensor, applied: Tensor) -> None:
        """Insert the embeddings of all ranks, in the order of the global batch.

        Args:
            embeddings: This rank's, [micro-batches, 2, B, D].
            applied: A boolean on the device. If false, nothing changes.
        """
        shares = [embeddings]
        if dist.is_initialized() and dist.get_world_size() > 1:
            shares = [torch.empty_like(embeddings) for _ in range(dist.get_world_size())]
            dist.all_gather(shares, embeddings)
        entries = torch.cat([*(micro_batch for share in shares for micro_batch in share), self.slots], 1)
        size = self.slots.shape[1]
        slots = entries[:, :size]
        filled = (self.filled + (entries.shape[1] - size)).clamp(max=size)
        means = slots.sum(1, keepdim=True) / filled
        centroids = self.centroids.lerp(means, 1 - self.decay).where(self.filled > 0, means)
        for buffer, value in ((self.slots, slots), (self.filled, filled), (self.centroids, centroids)):
            torch.where(applied, value, buffer, out=buffer)
