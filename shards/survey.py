"""Read the header of every file, and fingerprint every mask."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from shards.archive import Entry
from shards.location import Location
from shards.masks import mask_digest
from shards.sources import read_header
from shards.sources.clip import Header, Rejected
from shards.workers import Pool, Worker

LARGEST_TASK = 256


def read_headers(root: Location, entries: list[Entry], pool: Pool) -> None:
    files = [(entry.path, entry.size) for entry in entries]
    for number, outcome in spread(partial(_header, root), files, pool):
        if isinstance(outcome, Rejected):
            entries[number].failure = outcome
        else:
            entries[number].header = outcome


def read_masks(entries: list[Entry], pool: Pool) -> None:
    for number, outcome in spread(mask_digest, [entry.facts.mask for entry in entries], pool):
        if isinstance(outcome, Rejected):
            entries[number].failure = outcome
        else:
            entries[number].mask_digest = outcome


def spread(function: Callable[[Any], Any], items: Sequence[Any], pool: Pool) -> Iterator[tuple[int, Any]]:
    """Each item's position and outcome, in any order."""
    step = min(LARGEST_TASK, max(1, len(items) // (4 * pool.size)))
    tasks = (dict(enumerate(items[start : start + step], start)) for start in range(0, len(items), step))
    for outcomes in pool.map(partial(_run, function), tasks):
        yield from outcomes


def _run(function: Callable[[Any], Any], task: dict[int, Any], worker: Worker) -> list[tuple[int, Any]]:
    return list(zip(task, worker.map(function, list(task.values())), strict=True))


def _header(root: Location, file: tuple[str, int]) -> Header:
    return read_header(root / file[0], file[1])
