"""Losses on logits [B, classes, ...], whose truth [B, ...] is negative where it is unknown."""

import torch
from torch import Tensor


def focal_loss(logits: Tensor, truth: Tensor, weights: Tensor, gamma: float) -> Tensor:
    """Lin et al. 2017; cross-entropy at gamma 0. Unknown cases count as 0, so that micro-batches add up."""
    classes = truth.clamp(min=0)
    # Not `gather`, whose backward pass sorts on a GPU in deterministic mode.
    is_target = classes[..., None] == torch.arange(logits.shape[1], device=logits.device)
    log_chance = logits.float().log_softmax(1).where(is_target.movedim(-1, 1), 0).sum(1)
    focus = (1 - log_chance.exp()).clamp(min=1e-8) ** gamma if gamma else 1
    return -(focus * log_chance * weights[classes] * (truth >= 0)).mean()


def dice_loss(logits: Tensor, truth: Tensor) -> Tensor:
    """One less the soft Dice of each structure over the batch. Class 0 is background."""
    chances = logits.float().softmax(1)[:, 1:] * (truth >= 0)[:, None]
    actual = truth[:, None] == torch.arange(1, logits.shape[1], device=truth.device).view(-1, 1, 1)
    shared, areas = (chances * actual).sum((0, 2, 3)), (chances + actual).sum((0, 2, 3))
    return 1 - ((2 * shared + 1) / (areas + 1)).mean()
