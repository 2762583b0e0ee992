"""Two numbers that fall when an encoder gives every input the same features."""

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_SAMPLES = 256
COLLAPSED_SPREAD = 1e-3


def collapse_metrics(features: Tensor) -> dict[str, float]:
    """Of a step's features [B, D].

    `feature_spread` is the distance of the unit-length features from their mean: 0 when all are alike, and
    at most 1. `feature_rank` is the exponential of the singular values' entropy: at most B - 1.
    """
    if len(features) < 2 or not features.isfinite().all():
        return {}
    unit = F.normalize(features[:MAX_SAMPLES].cpu().double())
    centred = unit - unit.mean(0)
    # Through the Gram matrix, as a direct decomposition would outlast a GPU's step.
    singular_values = torch.linalg.eigvalsh(centred @ centred.T).clamp(min=0).sqrt()
    shares = F.normalize(singular_values, p=1, dim=0)
    return {
        "feature_spread": centred.square().sum(1).mean().sqrt().item(),
        "feature_rank": torch.special.entr(shares).sum().exp().item(),
    }
