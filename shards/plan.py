"""Cut the clips into shards. The plan depends on the files and the key, never on the workers."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from shards.archive import Entry
from shards.location import Location
from shards.manifest import SPLITS
from shards.samples import Order

# In frames, which at 256 pixels take about 12 kB.
# A small archive gets small shards, so that there is work for every core.
SMALLEST_SHARD, LARGEST_SHARD, WANTED_SHARDS = 1024, 20_000, 128
CLIP_OVERHEAD = 8


SavedPlan = dict[str, list[str]]  # shard name -> the tags of its orders


@dataclass(frozen=True)
class Batch:
    """All that is needed to build one shard, anywhere."""

    root: Location
    target: Location
    split: str
    size: int
    codec: str
    orders: list[Order]

    def __len__(self) -> int:
        return len(self.orders)

    @property
    def digest(self) -> str:
        text = " ".join([self.target.name, str(self.size), self.codec, *(order.tag for order in self.orders)])
        return hashlib.sha256(text.encode()).hexdigest()[:32]


def order_for(entry: Entry) -> Order:
    facts = entry.facts
    tag = f"{entry.key}:{entry.split}:{entry.mask_digest}:{facts.fps}"
    return Order(entry.key, tag, entry.path, entry.header.format, facts.mask, facts.fps, facts.cropped)


def cut(entries: list[Entry], size: int, revision: int, saved: SavedPlan) -> dict[str, list[Entry]]:
    """Shard name -> its clips. An interrupted job's shards stand, so long as their files are unchanged."""
    # Keys are keyed hashes, so their order mixes patients and classes.
    waiting = {order_for(entry).tag: entry for entry in sorted(entries, key=lambda entry: entry.key)}
    target = min(
        LARGEST_SHARD * 256**2 // max(size, 256) ** 2,
        max(SMALLEST_SHARD, sum(map(_weight, entries)) // WANTED_SHARDS),
    )
    shards = {
        name: [waiting.pop(tag) for tag in tags]
        for name, tags in saved.items()
        if _revision(name) == revision and all(tag in waiting for tag in tags)
    }
    for split in SPLITS:
        names = (f"{split}-{revision:03d}-{number:06d}.tar" for number in range(len(entries) + len(shards)))
        free = (name for name in names if name not in shards)
        for group in _groups([entry for entry in waiting.values() if entry.split == split], target):
            shards[next(free)] = group
    return dict(sorted(shards.items()))


def _groups(entries: list[Entry], target: int) -> Iterator[list[Entry]]:
    """Runs of nearly equal weight, so that no shard is a stub."""
    total = sum(map(_weight, entries))
    count, filled, made = -(-total // target), 0, 0
    group: list[Entry] = []
    for entry in entries:
        group.append(entry)
        filled += _weight(entry)
        if filled * count >= (made + 1) * total:
            yield group
            group, made = [], filled * count // total


def _weight(entry: Entry) -> int:
    return min(entry.header.frames, SMALLEST_SHARD) + CLIP_OVERHEAD


def _revision(name: str) -> int:
    return int(name.split("-")[1])
