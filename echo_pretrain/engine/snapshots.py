"""What a method shows of itself over training, from the same few samples each time."""

import re
from copy import deepcopy
from dataclasses import replace

import numpy as np
import safetensors.numpy
import torch

from echo_pretrain.data.corpus import Corpus, NoClips
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.engine import hardware
from echo_pretrain.methods.base import Method
from shards.location import Location

FOLDER = "snapshots"

Snapshot = dict[str, np.ndarray]


class Photographer:
    def __init__(self, method: Method, corpus: Corpus, loader: Loader, precision: str) -> None:
        """Copies the method, so ZeRO must not have partitioned it yet."""
        self.method, self._precision = deepcopy(method).eval(), precision
        count = method.snapshot_samples
        try:
            self._order = corpus.order("val", count, seed=0)
        except NoClips:
            self._order = corpus.order("train", count, seed=0)
        (self._batch,) = loader.batches(self._order, range(1), Share(count), training=False)

    @torch.no_grad()
    def take(self) -> Snapshot:
        device = self._batch.pixels.device
        with hardware.autocast(device, self._precision):
            shown = self.method.to(device).snapshot(replace(self._batch, random=self._order.random(0)))
        return {name: _stored(value) for name, value in shown.items()}


def write_snapshot(run: Location, step: int, snapshot: Snapshot, every: int) -> None:
    """Keeps this one and those after 0, 1, 2, 4, 8... intervals, so a long run has few."""
    folder = run / FOLDER
    (folder / f"{step:09d}.safetensors").write(safetensors.numpy.save(snapshot))
    for other, name in _files(folder).items():
        if other > step or (other < step and (other // every).bit_count() > 1):
            (folder / name).remove()


def read_snapshots(run: Location) -> dict[int, Snapshot]:
    folder = run / FOLDER
    with folder.explained("read"):
        return {step: safetensors.numpy.load((folder / name).read()) for step, name in _files(folder).items()}


def _files(folder: Location) -> dict[int, str]:
    names = sorted(name for name in folder.sizes() if re.fullmatch(r"\d{9,}\.safetensors", name))
    return {int(name.partition(".")[0]): name for name in names}


def _stored(value: torch.Tensor) -> np.ndarray:
    return (value.float() if value.is_floating_point() else value).cpu().contiguous().numpy()
