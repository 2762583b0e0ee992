"""EDMAE, the efficient decoupled masked autoencoder (arXiv 2302.13869).

The online encoder sees a quarter of the patches. A regressor predicts, from its features, what the target
encoder finds in the other patches, and a decoder turns those predictions into pixels. docs/edmae.md gives
each choice that the paper leaves open.
"""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, Literal

import numpy as np
import timm
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.nn import functional as F

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import Inputs
from echo_pretrain.methods.base import Method, MethodConfig, Optimise, StepResult, Whole, prepare_batch
from echo_pretrain.nets.backbone import Backbone, nearest_timm_name, pixel_mask, place_patches, take_patches
from echo_pretrain.nets.grid_network import grid_network
from echo_pretrain.nets.packed_densenet import PackedDenseNet, densenet_stride
from shards.errors import UserError

# Round figures for echo frames. Standardised pixels put both losses near 1, so that 1:1 means it.
PIXEL_MEAN, PIXEL_STD = 0.2, 0.2
# A patch lies in the sector if this share of its pixels is brighter than black.
BLACK, LEAST_LIT = 0.01, 0.25
LEAST_SPREAD = 0.02


class EDMAEConfig(MethodConfig):
    encoder: str = Field("densenet", description="densenet, which is packed, or any timm model's name.")
    growth: PositiveInt = Field(32, description="densenet: channels that each layer adds.")
    blocks: tuple[PositiveInt, ...] = Field((6, 12, 24, 16), min_length=1, description="densenet: layers.")
    patch: PositiveInt = Field(32, description="Side of a masked patch, in pixels.")
    mask_ratio: float = Field(0.75, gt=0, lt=1, description="Share of the patches that are hidden.")
    masking: Literal["random", "block"] = Field(
        "random", description="block: the visible patches adjoin each other, and lie in the sector."
    )
    standardise: Literal["fixed", "frame"] = Field(
        "fixed", description="frame: draw each frame as if its sector had one brightness and contrast."
    )
    momentum: float = Field(0.99, ge=0, le=1, description="Of the target encoder; 0 shares the weights.")
    alignment: float = Field(1.0, ge=0, description="Weight of the alignment loss; 0 drops the target.")
    head_width: PositiveInt = Field(192, description="Channels in the regressor and the decoder.")
    regressor_depth: PositiveInt = Field(3, description="3x3 layers in the regressor.")
    decoder_depth: NonNegativeInt = Field(1, description="3x3 layers in the decoder.")

    def visible_count(self, patches: int) -> int:
        return round(patches * (1 - self.mask_ratio))

    def check(self, inputs: Inputs, micro_batch: int) -> None:
        patches, stride = (inputs.size // self.patch) ** 2, densenet_stride(len(self.blocks))
        if self.encoder != "densenet" and not timm.is_model(self.encoder):
            nearest = nearest_timm_name(self.encoder)
            raise UserError(f"timm has no model {self.encoder}. Did you mean method.encoder={nearest}?")
        if inputs.size % self.patch:
            raise UserError(f"data.size={inputs.size} must be a multiple of method.patch={self.patch}.")
        if self.encoder == "densenet" and self.patch % stride:
            raise UserError(
                f"method.patch={self.patch} must be a multiple of this DenseNet's stride, {stride}."
            )
        if not 0 < self.visible_count(patches) < patches:
            raise UserError(
                f"method.mask_ratio={self.mask_ratio} leaves {self.visible_count(patches)} of {patches} "
                "patches visible. Change it, or make method.patch smaller."
            )


class Online(nn.Module):
    """Everything that is trained."""

    def __init__(self, encoder: Backbone, config: EDMAEConfig, channels: int) -> None:
        super().__init__()
        self.patch, self.alignment = config.patch, config.alignment
        self.encoder, self.standardise = encoder, config.standardise
        self.regressor = grid_network(encoder.width, config.head_width, config.regressor_depth, encoder.width)
        patch_pixels = channels * config.patch**2
        self.decoder = grid_network(encoder.width, config.head_width, config.decoder_depth, patch_pixels)

    def forward(
        self, pixels: Tensor, visible: Tensor, hidden: Tensor, target: Tensor | None
    ) -> dict[str, Tensor]:
        side = pixels.shape[-1] // self.patch
        seen = self.encoder.patches(pixels, visible, self.patch)  # [B, visible, D]
        predicted = take_patches(self.regressor(place_patches(seen, visible, side)), hidden)  # [B, hidden, D]
        # Decoupled: the decoder gets neither the visible features nor the target's.
        drawn = take_patches(self.decoder(place_patches(predicted, hidden, side)), hidden).float()
        mean, spread = self.scale(pixels)
        truth = F.pixel_unshuffle((pixels - mean) / spread, self.patch)
        losses = {"reconstruction": F.mse_loss(drawn, take_patches(truth, hidden))}  # Eq. 2
        total = losses["reconstruction"]
        if target is not None:
            losses["alignment"] = F.mse_loss(predicted.float(), target)  # Eq. 5
            total = total + self.alignment * losses["alignment"]
        return {"loss": total, **losses, "features": seen.detach().mean(1), "drawn": drawn.detach()}

    def scale(self, pixels: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """The mean and the spread that standardise the pixels to be drawn."""
        if self.standardise == "fixed":
            return PIXEL_MEAN, PIXEL_STD
        # A scanner's gain then earns nothing, and what is left to learn is where the structures lie.
        lit = pixels > BLACK
        count = lit.sum((1, 2, 3), keepdim=True).clamp(min=1)
        mean = lit * (pixels * lit).sum((1, 2, 3), keepdim=True) / count
        variance = (lit * (pixels - mean).square()).sum((1, 2, 3), keepdim=True) / count
        return mean, variance.sqrt().clamp(min=LEAST_SPREAD)


class EDMAE(Method):
    Config = EDMAEConfig
    reads = "frames"

    def __init__(self, config: EDMAEConfig, inputs: Inputs) -> None:
        super().__init__(config, inputs)
        self.side = inputs.size // config.patch
        self.visible_count = config.visible_count(self.side**2)
        self.online = Online(self.build_encoder(config, inputs), config, inputs.channels)
        # Outside every group, so ZeRO never partitions it.
        self.target = deepcopy(self.online.encoder).requires_grad_(False) if config.alignment else None
        # Listed once: walking both networks would keep a GPU waiting at every step.
        self._leading: list[Tensor] = list(self.online.encoder.parameters())
        self._following: list[Tensor] = list(self.target.parameters()) if self.target else []

    @staticmethod
    def build_encoder(config: EDMAEConfig, inputs: Inputs) -> Backbone:
        if config.encoder == "densenet":
            net = timm.models.DenseNet(config.growth, config.blocks, num_classes=0, in_chans=inputs.channels)
            return PackedDenseNet(net)
        return Backbone.from_timm(config.encoder, inputs.size, inputs.channels)

    def encoder(self) -> nn.Module:
        return self.online.encoder

    def groups(self) -> dict[str, nn.Module]:
        return {"online": self.online}

    def prepare_inputs(self, batch: Batch) -> dict[str, np.ndarray]:
        """A random order of each frame's patches, in which the first are visible."""
        batch_size = len(batch.pixels)
        keys = batch.random.random((batch_size, self.side**2))
        if self.config.masking == "block":
            centers = (self.side - 1) * (1 + 4 * batch.random.random((batch_size, 2, 1))) / 6
            keys = np.abs(np.indices((self.side, self.side)).reshape(2, -1) - centers).max(1) + keys / 10
        return {"patch_ranks": keys.argsort().argsort()}

    def step(self, batch: Batch, optimise: Optimise) -> StepResult:
        visible, hidden = self._split_patches(batch)
        outputs = optimise("online", batch.pixels, visible, hidden, self._target(batch.pixels, hidden))
        losses = {name: value for name, value in outputs.items() if value.ndim == 0}
        return StepResult(losses, outputs["features"])

    @torch.no_grad()
    def finish_step(self, applied: Tensor, observations: Mapping[str, Tensor], whole: Whole) -> None:
        if self.target is None:
            return
        # As vectors, because `_foreach_lerp_` takes a weight on the device one tensor at a time.
        target = _flatten_dense_tensors(self._following)
        with whole(self.online.encoder):  # Eq. 1
            target.lerp_(
                _flatten_dense_tensors(self._leading), applied.to(target) * (1 - self.config.momentum)
            )
        torch._foreach_copy_(self._following, _unflatten_dense_tensors(target, self._following))

    def compile_with(self, compiler: Callable[[Callable[..., Any]], Any]) -> None:
        super().compile_with(compiler)
        self._target = compiler(self._target)  # type: ignore[method-assign]

    def snapshot(self, batch: Batch) -> dict[str, Tensor]:
        visible, hidden = self._split_patches(prepare_batch(self, batch))
        drawn = self.online(batch.pixels, visible, hidden, None)["drawn"]
        mean, spread = self.online.scale(batch.pixels)
        filled = F.pixel_shuffle(place_patches(drawn, hidden, self.side), self.config.patch) * spread + mean
        shown = pixel_mask(visible, (self.side, self.side), self.config.patch)
        return {
            "original": batch.pixels,
            "masked": torch.where(shown, batch.pixels, 0.5),
            "reconstructed": torch.where(shown, batch.pixels, filled.clamp(0, 1)),
        }

    @torch.no_grad()
    def _target(self, pixels: Tensor, hidden: Tensor) -> Tensor | None:
        if self.target is None:
            return None
        features = self.target.patches(pixels, hidden, self.config.patch).float()
        return F.layer_norm(features, features.shape[-1:])

    def _split_patches(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The indices of each frame's visible patches, and of its masked ones."""
        ranks = batch.prepared["patch_ranks"]
        if self.config.masking == "block":
            foreground = (batch.pixels.amax(1, keepdim=True) > BLACK).float()
            ranks = ranks + self.side**2 * (
                F.avg_pool2d(foreground, self.config.patch).flatten(1) < LEAST_LIT
            )
        visible, hidden = ranks.argsort().tensor_split([self.visible_count], 1)
        return visible.sort().values, hidden.sort().values
