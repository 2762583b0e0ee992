"""Checkpoints: STEP.safetensors, then STEP.json. A step counts only once its JSON is there."""

import hashlib
import json
import logging
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from math import isfinite
from typing import Any, NamedTuple

import safetensors.torch
from torch import Tensor

from echo_pretrain.engine.schedule import Plateau
from shards.errors import UserError
from shards.location import Location

log = logging.getLogger(__name__)

FORMAT = 2
WEIGHTS, OPTIMISER = "weights/", "optimiser/"

Tensors = dict[str, Tensor]


@dataclass
class Progress:
    """A run's whole state besides its tensors. The loader's is `step`."""

    step: int = 0
    skipped: int = 0
    skipped_in_a_row: int = 0
    damaged: int = 0
    plateau: Plateau = field(default_factory=Plateau)
    best_step: int = 0  # of the least validation error, for a method that has one
    best_error: float | None = None
    stale: int = 0  # validations since then

    def validated(self, error: float) -> None:
        if isfinite(error) and (self.best_error is None or error < self.best_error):
            self.best_step, self.best_error, self.stale = self.step, error, 0
        else:
            self.stale += 1

    def has_stalled(self, patience: int | None) -> bool:
        return patience is not None and self.stale >= patience

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Progress":
        return replace(cls(**fields), plateau=Plateau(**fields["plateau"]))


class Checkpoint(NamedTuple):
    progress: Progress
    data: bytes

    def tensors(self) -> Tensors:
        return safetensors.torch.load(self.data) if self.data else {}


class Checkpoints:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        return sorted(int(name[:-5]) for name in self.folder.sizes() if re.fullmatch(r"\d{9,}\.json", name))

    def write(self, progress: Progress, tensors: Tensors) -> None:
        data, fields = safetensors.torch.save(tensors), asdict(progress)
        self._file(progress.step, "safetensors").write(data)
        record = {"format": FORMAT, "progress": fields, "sha256": _checksum(fields, data)}
        self._file(progress.step, "json").write(json.dumps(record, indent=1).encode())

    def newest(self) -> Checkpoint | None:
        """The newest that is whole. None if there has never been one."""
        steps = self.steps()
        for step in reversed(steps):
            if checkpoint := self._read(step):
                return checkpoint
            log.warning(
                "WARNING: the checkpoint of step %d in %s is damaged. Trying an older one.", step, self.folder
            )
        if steps:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one from a copy, "
                "or delete that folder to train again from the start."
            )
        return None

    def best(self) -> Checkpoint | None:
        """The one with the least validation error; without validation, the newest."""
        newest = self.newest()
        if newest is None or newest.progress.best_step in (0, newest.progress.step):
            return newest
        if best := self._read(newest.progress.best_step):
            return best
        raise UserError(
            f"The best checkpoint in {self.folder}, of step {newest.progress.best_step}, is damaged. "
            "Restore it from a copy, or delete that folder to train again from the start."
        )

    def prune(self, newest: int, keep: int) -> None:
        """Keep the last ones up to step `newest`, and the best that each names. Later ones are damaged."""
        kept = [step for step in self.steps() if step <= newest][-keep:]
        for step in list(kept):
            with self.folder.explained("read"), suppress(ValueError, KeyError, TypeError):
                kept.append(json.loads(self._file(step, "json").read())["progress"]["best_step"])
        names = {self._file(step, kind).name for step in kept for kind in ("json", "safetensors")}
        # Sorted, each JSON goes before its tensors, so no step is ever listed without them.
        for name in sorted(self.folder.sizes().keys() - names):
            if re.match(r"\d{9,}\.(json|safetensors)($|\..*partial$)", name):
                (self.folder / name).remove()

    def _read(self, step: int) -> Checkpoint | None:
        with self.folder.explained("read"):
            try:
                record = json.loads(self._file(step, "json").read())
                if record["format"] > FORMAT:
                    raise UserError(f"{self.folder} is in a newer checkpoint format. Upgrade echo-pretrain.")
                data = self._file(step, "safetensors").read()
                if record["sha256"] != _checksum(record["progress"], data):
                    return None
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                return None
        return Checkpoint(Progress.from_json(record["progress"]), data)

    def _file(self, step: int, kind: str) -> Location:
        return self.folder / f"{step:09d}.{kind}"


def under(tensors: Tensors, prefix: str) -> Tensors:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def _checksum(progress: dict[str, Any], data: bytes) -> str:
    digest = hashlib.sha256(json.dumps(progress, sort_keys=True).encode())
    digest.update(data)
    return digest.hexdigest()
