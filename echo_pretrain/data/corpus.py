"""The data sets of a run, and which of their clips a method trains on."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from echo_pretrain.data.config import MOVING, DataConfig, Reads
from echo_pretrain.data.order import Order, Pool
from shards.dataset import Dataset
from shards.errors import UserError
from shards.format.removal_log import read_removals

log = logging.getLogger(__name__)


class Pin(NamedTuple):
    """The revision that a run started on. Later appends and relabels leave it as it was.

    A removal rewrites the revision, whose manifest then lists `fingerprint` among its previous ones.
    """

    revision: int
    fingerprint: str


class NoClips(UserError):
    """Nothing is left of a split."""


class Corpus:
    def __init__(self, config: DataConfig, reads: Reads, pins: Sequence[Pin] = ()) -> None:
        self.config, self.reads = config, reads
        if reads == "pairs" and not config.domain:
            raise UserError(
                "This method needs normal and abnormal clips. Name the column that tells them apart, "
                "as in data.domain=asd, or data.domain=ef 'data.normal=>=55' 'data.abnormal=<=50'."
            )
        self.datasets = [
            open_pinned(entry.path, pins[number] if pins else None)
            for number, entry in enumerate(config.entries)
        ]
        self.pins = list(pins) or [Pin(dataset.revision, dataset.fingerprint) for dataset in self.datasets]
        self._kept: dict[int, np.ndarray] = {}

    def describe_removals(self) -> list[dict[str, Any]]:
        """Return a record for each data set that has lost clips to `remove` since the run started."""
        records = []
        for dataset, pin in zip(self.datasets, self.pins, strict=True):
            removals = read_removals(dataset.folder) if dataset.fingerprint != pin.fingerprint else []
            if clip_count := sum(sum(r.clip_counts.get(pin.fingerprint, {}).values()) for r in removals):
                identity = {"revision": dataset.revision, "fingerprint": dataset.fingerprint}
                records.append({"data": str(dataset.folder), **identity, "removed_clips": clip_count})
        return records

    def keep(self, source: int, rows: np.ndarray) -> None:
        """Use no other rows of this data set, such as those without a label."""
        self._kept[source] = rows

    def order(self, split: str, batch: int, seed: int, describe: bool = False) -> Order:
        """With `describe`, also logs what training reads and what it leaves out."""
        found = [self._usable(source, split) for source in range(len(self.datasets))]
        usable = [chosen for chosen, _ in found]
        if self.reads == "pairs":
            classes = self._classes(usable, split)
        else:
            classes = [[self._pool(source, rows) for source, rows in enumerate(usable)]]
        if describe:
            for record in self.describe_removals():
                log.info(
                    "Continuing without %(removed_clips)d clips that were removed from %(data)s.", record
                )
            for dataset, (chosen, stills) in zip(self.datasets, found, strict=True):
                self._describe(dataset, chosen, stills)
        identity = " ".join([str(seed), *(pin.fingerprint for pin in self.pins)])
        return Order(
            classes, batch, self.config.draws, int(hashlib.sha256(identity.encode()).hexdigest(), 16)
        )

    def _usable(self, source: int, split: str) -> tuple[np.ndarray, int]:
        """Which rows are, and how many stills are not."""
        dataset = self.datasets[source]
        filters = [where for where in (self.config.where, self.config.entries[source].where) if where]
        chosen = dataset.in_split(split)
        if source in self._kept:
            chosen &= np.bincount(self._kept[source], minlength=len(dataset)) > 0
        if self.reads == "masks":
            chosen &= dataset.column("mask_frames").to_numpy() > 0
        if not chosen.any():
            raise NoClips(
                f"The {split} split of {dataset.folder} is empty. "
                "Shard more patients, or check the `split` column of the label table."
            )
        for where in filters:
            chosen &= dataset.passing(where)
            if not chosen.any():
                raise NoClips(
                    f"No clip in the {split} split of {dataset.folder} passes `{where}`. Loosen it."
                )
        stills = _drop_stills(dataset, chosen, split) if self.reads in MOVING else 0
        return chosen, stills

    def _describe(self, dataset: Dataset, chosen: np.ndarray, stills: int) -> None:
        notes = [f"Training on {np.count_nonzero(chosen):,} clips of {dataset.folder}."]
        if stills:
            notes.append(f"{stills:,} stills are left out.")
        coloured = np.count_nonzero(chosen & dataset.column("colour").to_numpy())
        if coloured and self.config.channels == 1:
            notes.append(f"{coloured:,} colour clips lose their colour; data.channels=3 keeps it.")
        log.info(" ".join(notes))

    def _classes(self, usable: list[np.ndarray], split: str) -> list[list[Pool]]:
        column, rules = (
            str(self.config.domain),
            {"normal": self.config.normal, "abnormal": self.config.abnormal},
        )
        members = [
            [chosen & _matching(dataset, column, *rule) for rule in rules.items()]
            for dataset, chosen in zip(self.datasets, usable, strict=True)
        ]
        if both := sum(np.count_nonzero(normal & abnormal) for normal, abnormal in members):
            raise UserError(
                f"{both:,} clips fit both data.normal and data.abnormal. Make the rules exclusive."
            )
        classes = []
        for number, (name, rule) in enumerate(rules.items()):
            pools = [
                self._pool(source, pair[number]) for source, pair in enumerate(members) if pair[number].any()
            ]
            if not pools:
                raise NoClips(
                    f"There are no {name} clips: none in the {split} split has {column} {rule}. "
                    f"Set data.{name} to a value, or to a rule such as '>=55'."
                )
            classes.append(pools)
        return classes

    def _pool(self, source: int, chosen: np.ndarray) -> Pool:
        rows = np.flatnonzero(chosen).astype(np.int32)
        shards = self.datasets[source].column("shard").to_numpy()[rows]
        if (shards[1:] < shards[:-1]).any():
            rows = rows[shards.argsort(kind="stable")]
        sizes = np.bincount(shards)
        return Pool(source, rows, sizes[sizes > 0], self.config.entries[source].weight)


def _matching(dataset: Dataset, column: str, name: str, rule: str) -> np.ndarray:
    column = dataset.index.resolve(column)  # first, since a wrong column is no fault of the rule
    try:
        return dataset.matching(column, rule)
    except UserError as error:
        raise UserError(
            f"data.{name} is {rule}. {error} Set data.normal and data.abnormal to two values, or to rules, "
            "as in 'data.normal=>=55' 'data.abnormal=<=50'."
        ) from error


def _drop_stills(dataset: Dataset, chosen: np.ndarray, split: str) -> int:
    before = np.count_nonzero(chosen)
    chosen &= dataset.column("frames").to_numpy() > 1
    if not chosen.any():
        raise NoClips(
            f"The {split} split of {dataset.folder} holds only stills, and this method needs moving clips. "
            "Shard cines, or use edmae."
        )
    return int(before - np.count_nonzero(chosen))


def open_pinned(path: str, pin: Pin | None) -> Dataset:
    dataset = Dataset(path)
    if pin and pin.revision < dataset.revision:
        log.info(
            "%s has changed since the run began. The run keeps to revision %d.", dataset.folder, pin.revision
        )
        dataset = Dataset(path, pin.revision)
    if pin and not _is_pinned_revision(dataset, pin):
        raise UserError(
            f"data.path: {dataset.folder} is not the data set that this run began on. "
            "Give that one, or a copy of it, or choose a new run.dir."
        )
    return dataset


def find_pinned(path: str, pin: Pin) -> Dataset | None:
    """Open the pinned revision at `path`, or return None if that is missing or another data set."""
    try:
        dataset = Dataset(path, pin.revision)
    except UserError:
        return None
    return dataset if _is_pinned_revision(dataset, pin) else None


def _is_pinned_revision(dataset: Dataset, pin: Pin) -> bool:
    return pin.fingerprint in (dataset.fingerprint, *dataset.manifest.previous_fingerprints)
