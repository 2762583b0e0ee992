"""encoder.safetensors: the trained encoder, with all that is needed to rebuild and feed it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import MOVING, Inputs
from echo_pretrain.data.corpus import Pin
from echo_pretrain.engine import weights_file
from echo_pretrain.engine.config import Config
from echo_pretrain.methods import find_method
from echo_pretrain.nets.backbone import PublishedBackbone
from echo_pretrain.settings import Tree, validate
from shards.dataset import Dataset
from shards.errors import UserError
from shards.location import Location

FORMAT = 1
NAME = "encoder.safetensors"
STATISTICS_SAMPLES = 512
TIMM = "timm"  # in place of a method, for weights that were trained elsewhere


class Encoder(nn.Module):
    """Pixels in 0..1, [B, C, H, W] or [B, C, T, H, W], to a feature map with the same axes.

    A `video` encoder takes only clips. Any other encodes a clip frame by frame.
    """

    def __init__(self, facts: Tree) -> None:
        """Untrained. `facts` is what `_describe` gives."""
        super().__init__()
        self.facts, self.inputs, design = facts, validate(Inputs, facts["inputs"]), facts["method"]
        self.net: nn.Module
        if design["name"] == TIMM:
            self.video = False
            self.net = PublishedBackbone.from_timm(design["model"], self.inputs.size, self.inputs.channels)
        else:
            method = find_method(design["name"])
            self.video = method.reads in MOVING
            self.net = method.build_encoder(validate(method.Config, design), self.inputs)

    def forward(self, pixels: Tensor) -> Tensor:
        if self.video or pixels.ndim == 4:
            return self.net(pixels)
        return maps_as_clips(self.net(frames_of(pixels)), len(pixels))

    def blank(self, windowed: bool) -> Tensor:
        """A black clip, of one frame unless `windowed`, from which to learn the shapes."""
        inputs, like = self.inputs, next(self.parameters())
        return like.new_zeros(1, inputs.channels, inputs.frames if windowed else 1, inputs.size, inputs.size)

    def to_bytes(self) -> bytes:
        return weights_file.to_bytes(self.net.state_dict(), self.facts)


def frames_of(clips: Tensor) -> Tensor:
    """[B, C, T, H, W] to [B * T, C, H, W]."""
    return clips.transpose(1, 2).flatten(0, 1)


def maps_as_clips(maps: Tensor, count: int) -> Tensor:
    return maps.unflatten(0, (count, -1)).transpose(1, 2)


def running_norms(module: nn.Module) -> list[Any]:
    """The layers that keep running statistics."""
    return [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]


@torch.no_grad()
def estimate_statistics(network: nn.Module, batches: Iterable[Batch]) -> None:
    """Measure the normalisation statistics on whole inputs: those of masked ones do not fit them."""
    network.eval()
    momenta = {norm: norm.momentum for norm in running_norms(network)}
    for norm in momenta:
        norm.reset_running_stats()
        norm.momentum, norm.training = None, True
    for batch in batches if momenta else ():
        network(batch.pixels)
    for norm, momentum in momenta.items():
        norm.momentum, norm.training = momentum, False


def from_weights(config: Config, step: int, weights: dict[str, Tensor], data: Iterable[Tree] = ()) -> Encoder:
    """A method's encoder as training left it. Its statistics are still to be estimated."""
    encoder = Encoder(_describe(config, step, data))
    encoder.net.load_state_dict(weights)
    return encoder


def _describe(config: Config, step: int, data: Iterable[Tree]) -> Tree:
    start = config.method.inherited()
    return {
        "format": FORMAT,
        "method": start.get("method") or config.method.model_dump(mode="json"),
        "inputs": config.data.model_dump(mode="json", include=set(Inputs.model_fields)),
        "step": start.get("step", 0) + step,
        "data": [*start.get("data", ()), *data],
        "continued": bool(config.run.init_from or start.get("continued")),
    }


def data_facts(dataset: Dataset, pin: Pin) -> Tree:
    """Name the revision as the run first read it, since the weights have seen anyone removed later."""
    return {"fingerprint": pin.fingerprint, "revision": pin.revision, "key_id": dataset.manifest.key_id}


def encoder_location(run: str) -> Location:
    return weights_file.locate(run, NAME)


def load(run: str) -> Encoder:
    file = encoder_location(run)
    if file.name not in file.parent.sizes():
        raise UserError(f"There is no {file}. Give the run.dir of a finished run, or an encoder file.")
    tensors, facts = weights_file.read(file, "an encoder that `pretrain` wrote", FORMAT, "inputs")
    with torch.random.fork_rng([]):
        encoder = Encoder(facts)
    encoder.net.load_state_dict(tensors)
    return encoder.eval()
