"""Files that are in no data set, read as a model would have seen them in one. Nothing is written."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from shards.archive import Archive, Entry
from shards.errors import UserError
from shards.glance import Glance, Reading
from shards.identity import study_name
from shards.labels.identifiers import is_usable_id
from shards.layouts import recognise
from shards.location import Location
from shards.plan import order_for
from shards.sources.clip import Rejected, Skipped
from shards.summary import Watcher
from shards.workers import FILE_SECONDS, ProcessPool, usable_cores

AHEAD = 32  # clips that are prepared while the caller works, if only some frames of each are wanted


class LooseClip(NamedTuple):
    name: str
    study: tuple[str, str]  # equal for the files of one study
    glance: Glance


class LooseFiles:
    """`failures` holds the files that gave no clip, so far. What is no echo counts only if it was named."""

    def __init__(self, sources: Sequence[str], out: Location) -> None:
        """`sources` are files or folders, and `out` the caller's own folder, which may lie among them."""
        self.failures: dict[str, Rejected] = {}
        self._files: dict[str, tuple[Location, Entry]] = {}
        self._named: set[str] = set()
        for source in sources:
            place = Location(source)
            self._list(place, os.fspath(source) if place.is_local else str(place), out)
        self.names = list(self._files)

    def read(self, reading: Reading, watcher: Watcher) -> Iterator[LooseClip]:
        """In the order given. Raises `UserError` at the end if no file could be read."""
        files = ((root, entry.size, order_for(entry)) for root, entry in self._files.values())
        found = False
        watcher.stage("Reading", len(self.names))
        with closing(ProcessPool(usable_cores(), FILE_SECONDS, watcher.advance)) as pool:
            ahead = 2 * pool.size + (AHEAD if reading.pick else 0)
            outcomes = pool.in_order(reading.glance, files, ahead)
            for (name, (_, entry)), outcome in zip(self._files.items(), outcomes, strict=True):
                if isinstance(outcome, Rejected):
                    self._fail(name, outcome)
                else:
                    found = True
                    yield LooseClip(name, _study(name, replace(entry, header=outcome.header)), outcome)
        if not found:
            listed = "".join(f"\n  {name}: {why}" for name, why in list(self.failures.items())[:10])
            raise UserError(f"None of the files is an echo that can be read.{listed}")

    def _list(self, place: Location, shown: str, out: Location) -> None:
        try:
            archive = Archive(place, leave_out=[out])
        except UserError as error:
            self.failures[shown] = Rejected("missing file", str(error))
            return
        recognise(archive)
        alone = archive.root is not place
        if alone:
            self._named.add(shown)
        for entry in archive:
            name = shown + entry.path.removeprefix(place.name) if alone else posixpath.join(shown, entry.path)
            if entry.failure:
                self._fail(name, entry.failure)
            else:
                entry.facts = replace(entry.facts, mask=None)
                self._files.setdefault(name, (archive.root, entry))

    def _fail(self, name: str, why: Rejected) -> None:
        if name in self._named or not isinstance(why, Skipped):
            self.failures[name] = why


def _study(name: str, entry: Entry) -> tuple[str, str]:
    """As `shard` tells studies apart. Files that name neither a study nor a patient go by their folder."""
    patient, study = entry.facts.patient or entry.header.patient, study_name(entry)
    return patient, study or (entry.header.date if is_usable_id(patient) else posixpath.dirname(name))
