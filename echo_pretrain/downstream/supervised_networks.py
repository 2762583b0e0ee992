"""What a fine-tuning optimises: an encoder with a head or a decoder, and their loss."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from echo_pretrain.downstream.features import POOLINGS
from echo_pretrain.downstream.heads import Head
from echo_pretrain.downstream.models import Segmenter, stages_of
from echo_pretrain.downstream.supervised_config import FineTuneConfig
from echo_pretrain.downstream.targets import Label
from echo_pretrain.engine.encoder_file import Encoder, frames_of, maps_as_clips
from echo_pretrain.nets.class_losses import dice_loss, focal_loss
from shards.masks import UNLABELLED


class ClassLoss(nn.Module):
    weights: Tensor
    gamma: float

    def __init__(self, config: FineTuneConfig, label: Label) -> None:
        super().__init__()
        self.gamma, alpha = (config.gamma, config.alpha) if config.loss == "focal" else (0, 1)
        self.register_buffer("weights", alpha * config.weights_of(label), persistent=False)

    def forward(self, logits: Tensor, truth: Tensor) -> Tensor:
        return focal_loss(logits, truth, self.weights, self.gamma)


class LabelNetwork(nn.Module):
    """One linear layer on the pooled features gives every label's outputs."""

    def __init__(self, encoder: Encoder, config: FineTuneConfig, windowed: bool) -> None:
        super().__init__()
        self.encoder, self.labels = encoder.eval(), config.task.labels
        self.pooling = config.pooling or ("motion" if windowed else "mean")
        with torch.no_grad():
            width = self._pooled(encoder.blank(windowed)).numel()
        self.sizes = [label.outputs for label in self.labels]
        self.head = nn.Linear(width, sum(self.sizes))
        # A random head would send noise into the pretrained weights.
        nn.init.zeros_(self.head.weight)
        self.losses = nn.ModuleList(ClassLoss(config, label) for label in self.labels)

    def forward(self, pixels: Tensor, values: Tensor) -> dict[str, Tensor]:
        """`values` are [B, labels], and NaN where a label is missing."""
        pooled = self._pooled(pixels if pixels.ndim == 5 else pixels[:, :, None])
        with torch.autocast(pixels.device.type, enabled=False):
            outputs = self.head(pooled.flatten(1)).split(self.sizes, 1)
        terms = list(map(_label_loss, self.labels, self.losses, outputs, values.T))
        return {"loss": torch.stack(terms).mean(), "features": pooled.detach().mean(1)}

    def heads(self) -> list[Head]:
        weights, biases = (
            part.detach().cpu().split(self.sizes) for part in (self.head.weight, self.head.bias)
        )
        arrays = (
            {
                "centre": torch.zeros(1),
                "weight": weight * label.spread,
                "bias": bias * label.spread + label.mean,
            }
            for label, weight, bias in zip(self.labels, weights, biases, strict=True)
        )
        return [Head("linear", self.pooling, {}, {k: v.numpy() for k, v in each.items()}) for each in arrays]

    def _pooled(self, clips: Tensor) -> Tensor:
        if self.encoder.video:
            return POOLINGS[self.pooling](self.encoder(clips).float())
        maps = stages_of(self.encoder, frames_of(clips), all_stages=False)[-1]
        return POOLINGS[self.pooling](maps_as_clips(maps.float(), len(clips)))


def _label_loss(label: Label, class_loss: Callable[..., Tensor], outputs: Tensor, values: Tensor) -> Tensor:
    if label.classes:
        return class_loss(outputs, values.nan_to_num(-1).long())
    standard = (values.nan_to_num() - label.mean) / label.spread
    return (F.smooth_l1_loss(outputs[:, 0], standard, reduction="none") * values.isfinite()).mean()


class MaskNetwork(nn.Module):
    classes_of: Tensor

    def __init__(self, encoder: Encoder, config: FineTuneConfig) -> None:
        super().__init__()
        (label,) = config.task.labels
        self.segmenter = Segmenter(encoder, label, config.decoder_width)
        self.pixel_loss, self.dice_weight = ClassLoss(config, label), config.dice
        classes_of = torch.full([UNLABELLED + 1], -1)
        classes_of[self.segmenter.values.tolist()] = torch.arange(label.outputs)
        self.register_buffer("classes_of", classes_of, persistent=False)

    @property
    def encoder(self) -> Encoder:
        return self.segmenter.encoder

    def forward(self, pixels: Tensor, masks: Tensor) -> dict[str, Tensor]:
        stages, truth = stages_of(self.encoder, pixels), self.classes_of[masks.long()]
        logits = self.segmenter.decoder(stages, pixels.shape[-1])
        terms = {"pixel_loss": self.pixel_loss(logits, truth)}
        if self.dice_weight:
            terms["dice_loss"] = dice_loss(logits, truth)
        loss = terms["pixel_loss"] + self.dice_weight * terms.get("dice_loss", 0)
        return {"loss": loss, **terms, "features": stages[-1].detach().mean((2, 3))}
