"""The Fréchet distance between two sets of frames, which with one particular Inception network is the FID."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import Inception3

from shards.errors import UserError

FID_CLASSES = 1008  # torchvision's own weights have 1000, and give other numbers


def frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    """Between Gaussians fitted to two [N, D] sets. Exact also with fewer samples than dimensions."""
    sets = [features.astype(np.float64) for features in (first, second)]
    # With each covariance as R'R, the trace of the root of their product is a sum of singular values.
    one, other = (np.linalg.qr(rows - rows.mean(0), "r") / np.sqrt(len(rows) - 1) for rows in sets)
    spread = np.square(one).sum() + np.square(other).sum() - 2 * np.linalg.norm(one @ other.T, "nuc")
    return float(np.square(sets[0].mean(0) - sets[1].mean(0)).sum() + spread)


class FidInception(nn.Module):
    """The 2015 TensorFlow Inception that defines the FID: frames [N, C, H, W] in 0..1 to [N, 2048]."""

    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.net: Any = Inception3(FID_CLASSES, aux_logits=False, init_weights=False)
        try:
            self.net.load_state_dict(safetensors.torch.load_file(weights))
        except (OSError, SafetensorError, RuntimeError):
            raise UserError(
                f"{weights} is not the FID's Inception network as a safetensors file. "
                "docs/cardiacnet.md says how to make one from pt_inception-2015-12-05."
            ) from None
        self.net.fc = nn.Identity()
        # It differs from torchvision's only in how its blocks pool.
        for name, block in self.net.named_children():
            if hasattr(block, "branch_pool"):
                _pool_with(block, _largest if name == "Mixed_7c" else _mean_without_padding)
        self.eval()

    def forward(self, frames: Tensor) -> Tensor:
        return self.net(2 * F.interpolate(frames, (299, 299), mode="bilinear").expand(-1, 3, -1, -1) - 1)


def _pool_with(block: Any, pool: Callable[[Tensor], Tensor]) -> None:
    entering: list[Tensor] = []
    block.register_forward_pre_hook(lambda _, inputs: entering.append(inputs[0]))
    block.branch_pool.register_forward_pre_hook(lambda *_: pool(entering.pop()))


def _largest(maps: Tensor) -> Tensor:
    return F.max_pool2d(maps, 3, 1, 1)


def _mean_without_padding(maps: Tensor) -> Tensor:
    return F.avg_pool2d(maps, 3, 1, 1, count_include_pad=False)
