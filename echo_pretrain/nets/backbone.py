"""Any timm network as an encoder of whole frames, or of some of their patches."""

from difflib import get_close_matches
from typing import Any, Self

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.kernels.patches import find_slots, gather_patches, scatter_patches


class Backbone(nn.Module):
    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net
        self.width: int = net.num_features

    @classmethod
    @torch.enable_grad()
    def from_timm(cls, name: str, size: int, channels: int) -> Self:
        sized: Any = {"img_size": size} if timm.get_pretrained_cfg_value(name, "fixed_input_size") else {}
        backbone = cls(timm.create_model(name, in_chans=channels, num_classes=0, **sized))
        # Some heads keep layers without a classifier. ZeRO expects a gradient for whatever is trainable.
        backbone.eval()(torch.zeros(1, channels, size, size)).sum().backward()
        for parameter in backbone.parameters():
            parameter.requires_grad_(parameter.grad is not None)
        backbone.zero_grad()
        return backbone.train()

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, C, H, W] to [B, width, h, w]."""
        return self._as_map(self.net.forward_features(self._as_input(pixels)))

    def stages(self, pixels: Tensor, all_stages: bool = True) -> list[Tensor]:
        """The last map at each resolution, finest first. The coarsest is what `forward` gives.

        Without `all_stages`, the others may be left out.
        """
        if not hasattr(self.net, "forward_intermediates"):
            return [self(pixels)]
        last, earlier = self.net.forward_intermediates(self._as_input(pixels))
        return list({stage.shape[-1]: stage for stage in [*earlier, self._as_map(last)]}.values())

    def _as_input(self, pixels: Tensor) -> Tensor:
        # `contiguous` would leave one channel as it is, and the stem would run channels-first.
        return pixels.to(memory_format=torch.channels_last)

    def _as_map(self, features: Tensor) -> Tensor:
        if features.ndim == 3:
            tokens = features[:, getattr(self.net, "num_prefix_tokens", 0) :]
            return tokens.transpose(1, 2).unflatten(2, (round(tokens.shape[1] ** 0.5), -1))
        channels_last = getattr(self.net, "output_fmt", "NCHW") == "NHWC"
        return features.permute(0, 3, 1, 2) if channels_last else features

    def patches(self, pixels: Tensor, kept: Tensor, patch: int) -> Tensor:
        """[B, K, width]: the features of the patches numbered in `kept` [B, K], the others being black."""
        grid = (pixels.shape[2] // patch, pixels.shape[3] // patch)
        features = self(pixels * pixel_mask(kept, grid, patch))
        return take_patches(F.adaptive_avg_pool2d(features, grid), kept)


class PublishedBackbone(Backbone):
    """For weights from elsewhere, which expect RGB standardised as their publishers did it."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: Any) -> None:
        super().__init__(net)
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(net.pretrained_cfg[name]).view(-1, 1, 1))

    def _as_input(self, pixels: Tensor) -> Tensor:
        return super()._as_input((pixels - self.mean) / self.std)


def nearest_timm_name(name: str) -> str:
    return get_close_matches(name, timm.list_models(), n=1, cutoff=0)[0]


def pixel_mask(kept: Tensor, grid: tuple[int, int], patch: int) -> Tensor:
    """[B, 1, H, W]: true inside the kept patches."""
    mask = find_slots(kept, grid[0] * grid[1]) >= 0
    return mask.view(-1, 1, *grid).repeat_interleave(patch, 2).repeat_interleave(patch, 3)


def take_patches(grid: Tensor, kept: Tensor) -> Tensor:
    """[B, D, h, w] to [B, K, D]."""
    rows = grid.permute(0, 2, 3, 1).flatten(0, 2)
    return gather_patches(rows, kept, grid.shape[2] * grid.shape[3]).unflatten(0, kept.shape)


def place_patches(patches: Tensor, kept: Tensor, side: int) -> Tensor:
    """[B, K, D] to [B, D, side, side], zero elsewhere."""
    rows = scatter_patches(patches.flatten(0, 1), kept, side * side)
    return rows.unflatten(0, (-1, side, side)).permute(0, 3, 1, 2)
