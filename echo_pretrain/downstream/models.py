"""model.safetensors: what `probe` and `finetune` make, and `predict` runs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from echo_pretrain.data.loader import sample_batches
from echo_pretrain.downstream.features import Extractor, Features, as_input, frames_per_batch
from echo_pretrain.downstream.heads import Head
from echo_pretrain.downstream.targets import Label, Level
from echo_pretrain.engine import hardware, weights_file
from echo_pretrain.engine.checkpoints import Tensors, under
from echo_pretrain.engine.encoder_file import Encoder
from echo_pretrain.engine.inference import run_inference
from echo_pretrain.nets.backbone import Backbone
from echo_pretrain.nets.unet import UNetDecoder
from echo_pretrain.settings import Tree
from shards.dataset import Dataset
from shards.errors import UserError
from shards.location import Location

T = TypeVar("T")

FORMAT = 1
NAME = "model.safetensors"


class Stored(NamedTuple):
    """How the shards that a model learned from were made. New files are prepared alike."""

    size: int
    codec: str


@dataclass
class Predictor:
    """Classes or numbers: a head for each label, on one encoder's features."""

    encoder: Encoder
    labels: Sequence[Label]
    heads: Sequence[Head]
    level: Level
    windowed: bool
    moving: bool  # whether it needs cines

    @property
    def poolings(self) -> list[str]:
        return sorted({"mean", *(head.pooling for head in self.heads)})

    def extractor(self, precision: str) -> Extractor:
        return Extractor(self.encoder, self.level, self.windowed, precision)

    def features(self, dataset: Dataset, rows: np.ndarray, precision: str) -> Features:
        return self.extractor(precision)(dataset, rows, self.poolings)

    def outputs(self, features: Features) -> list[np.ndarray]:
        return [head(features.pooled, label) for head, label in zip(self.heads, self.labels, strict=True)]


class Segmenter(nn.Module):
    def __init__(self, encoder: Encoder, label: Label, width: int) -> None:
        super().__init__()
        self.encoder, self.labels, self.width = encoder.eval(), [label], width
        self.values = np.array(label.classes, np.uint8)
        with torch.no_grad():
            stages = stages_of(encoder, encoder.blank(False)[:, :, 0])
        self.decoder = UNetDecoder([stage.shape[1] for stage in stages], width, label.outputs)

    def forward(self, pixels: Tensor, size: int | None = None) -> Tensor:
        """Frames [B, C, H, W] to logits [B, classes, size, size]."""
        return self.decoder(stages_of(self.encoder, pixels), size or pixels.shape[-1])

    def label_frames(self, frames: Tensor) -> Tensor:
        """Square frames [B, C, H, H] in 0..1, of any size, to their classes' places [B, H, H]."""
        stored = (frames * 255).round().byte().permute(0, 2, 3, 1)
        return self(as_input(stored, self.encoder).transpose(0, 1), frames.shape[-1]).argmax(1)

    @torch.no_grad()
    def masks(self, frames: np.ndarray, precision: str) -> np.ndarray:
        """Stored frames [T, H, H, C] to their labels [T, H, H]."""
        parts = torch.from_numpy(frames).split(frames_per_batch(self.encoder))
        pixels = (as_input(part, self.encoder).transpose(0, 1) for part in parts)
        found = (self._logits(batch, frames.shape[1], precision).argmax(1).cpu().numpy() for batch in pixels)
        return np.concatenate([self.values[places] for places in found])

    @torch.no_grad()
    def probabilities(
        self, dataset: Dataset, frames: Iterable[tuple[int, int, T]], precision: str
    ) -> Iterator[tuple[int, int, T, np.ndarray]]:
        """Each (row, frame number, anything), with its [classes, H, W] at the stored size."""
        device, (asked, answered) = next(self.parameters()).device, tee(frames)
        samples = ((row, [frame]) for row, frame, _ in asked)
        size = frames_per_batch(self.encoder)
        for batch in sample_batches(dataset, samples, self.encoder.inputs, False, device, size):
            for probabilities in self._logits(batch.pixels, dataset.size, precision).softmax(1).cpu().numpy():
                yield *next(answered), probabilities

    def _logits(self, pixels: Tensor, size: int, precision: str) -> Tensor:
        return run_inference(self, hardware.choose_precision(precision, pixels.device), pixels, size)


Model = Predictor | Segmenter


def stages_of(encoder: Encoder, frames: Tensor, all_stages: bool = True) -> list[Tensor]:
    return encoder.net.stages(frames, all_stages) if isinstance(encoder.net, Backbone) else [encoder(frames)]


def labelled_frames(dataset: Dataset, rows: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    for row in rows.tolist():
        with dataset.folder.explained("read"):
            masks = dataset.masks(row)
        yield from ((row, frame, mask) for frame, mask in masks.items())


def model_bytes(model: Model, dataset: Dataset) -> bytes:
    facts: Tree = {
        "format": FORMAT,
        "encoder": model.encoder.facts,
        "stored": Stored(dataset.size, dataset.codec)._asdict(),
    }
    facts["labels"] = [label.model_dump() for label in model.labels]
    if isinstance(model, Segmenter):
        return weights_file.to_bytes(model.state_dict(), facts | {"decoder_width": model.width})
    tensors = model.encoder.state_dict(prefix="encoder.")
    for number, head in enumerate(model.heads):
        tensors |= {f"head{number}.{name}": torch.tensor(array) for name, array in head.arrays.items()}
    heads = [{"kind": head.kind, "pooling": head.pooling, "settings": head.settings} for head in model.heads]
    facts |= {"heads": heads, "level": model.level, "windowed": model.windowed, "moving": model.moving}
    return weights_file.to_bytes(tensors, facts)


def load_model(folder: str, device: torch.device) -> tuple[Model, Stored]:
    file = weights_file.locate(folder, NAME)
    if file.name not in file.parent.sizes():
        raise UserError(f"There is no {file}. Give the --out of a finished `probe` or `finetune`.")
    tensors, facts = weights_file.read(file, "a model that `probe` or `finetune` wrote", FORMAT, "labels")
    encoder, labels = Encoder(facts["encoder"]), [Label(**label) for label in facts["labels"]]
    if "decoder_width" in facts:
        segmenter = Segmenter(encoder, labels[0], facts["decoder_width"])
        segmenter.load_state_dict(tensors)
        return segmenter.to(device).eval(), Stored(**facts["stored"])
    encoder.load_state_dict(under(tensors, "encoder."))
    heads = [
        Head(**head, arrays=_arrays(under(tensors, f"head{n}."))) for n, head in enumerate(facts["heads"])
    ]
    moving = bool(facts.get("moving", facts["windowed"]))
    predictor = Predictor(encoder.to(device).eval(), labels, heads, facts["level"], facts["windowed"], moving)
    return predictor, Stored(**facts["stored"])


def load_segmenter(folder: str, device: torch.device) -> Segmenter:
    model, _ = load_model(folder, device)
    if not isinstance(model, Segmenter):
        raise UserError(f"{Location(folder)} predicts no masks. Make a model with `finetune --target mask`.")
    return model


def _arrays(tensors: Tensors) -> dict[str, np.ndarray]:
    return {name: value.numpy() for name, value in tensors.items()}
