"""The options of `shard`, checked once."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from shards.errors import UserError
from shards.location import Location
from shards.manifest import CODECS, SPLITS, Manifest
from shards.masks import BLANK_MEANINGS
from shards.summary import Watcher
from shards.workers import Pool, ProcessPool, usable_cores

Place = str | os.PathLike[str]

DEFAULT_SIZE, SMALLEST_SIZE, LARGEST_SIZE = 256, 16, 2048
MOST_WORKERS = 100_000


@dataclass(frozen=True)
class Options:
    labels: Location | None
    columns: tuple[str, ...]
    size: int | None
    codec: str | None
    workers: int | None
    ray: str | None
    shares: tuple[float, ...]
    timeout: float
    blank_masks: str | None
    placeholder_ids: tuple[str, ...] = ()
    trusted_ids: tuple[str, ...] = ()
    splits_from: Location | None = None

    @classmethod
    def checked(
        cls,
        labels: Place | None,
        columns: Sequence[str] | str,
        size: int | None,
        codec: str | None,
        workers: int | None,
        ray: str | None,
        splits: Sequence[float] | str,
        timeout: float,
        blank_masks: str | None = None,
        placeholder_ids: Sequence[str] | str = (),
        trusted_ids: Sequence[str] | str = (),
        splits_from: Place | None = None,
    ) -> Options:
        if size is not None and (size % 2 or not SMALLEST_SIZE <= size <= LARGEST_SIZE):
            raise UserError(f"--size is {size}. Give an even number from {SMALLEST_SIZE} to {LARGEST_SIZE}.")
        if codec is not None and codec.lower() not in CODECS:
            raise UserError(f"There is no codec {codec!r}. Choose {' or '.join(CODECS)}.")
        if workers is not None and not 1 <= workers <= MOST_WORKERS:
            raise UserError(f"Cannot work with {workers} workers. Ask for 1 to {MOST_WORKERS:,}.")
        if not 0 < timeout < 1e8:
            raise UserError(f"--timeout is {timeout}. Give the seconds that one file may take.")
        blank = None if blank_masks is None else blank_masks.lower().replace("unlabeled", "unlabelled")
        if blank not in (None, *BLANK_MEANINGS):
            raise UserError(f"--blank-masks is {blank_masks!r}. Choose {' or '.join(BLANK_MEANINGS)}.")
        return cls(
            None if labels is None else Location(labels),
            parse_list(columns),
            size,
            codec and codec.lower(),
            workers,
            ray,
            _shares(splits),
            timeout,
            blank,
            parse_list(placeholder_ids),
            parse_list(trusted_ids),
            None if splits_from is None else Location(splits_from),
        )

    def format(self, manifest: Manifest | None) -> tuple[int, str]:
        """The size and codec to store in. A data set has one of each."""
        if manifest is None:
            return self.size or DEFAULT_SIZE, self.codec or CODECS[0]
        for name in ("size", "codec"):
            stored, asked = getattr(manifest, name), getattr(self, name)
            if asked not in (None, stored):
                raise UserError(
                    f"The data set was made with --{name} {stored}, not {asked}. Leave the option out "
                    "to add to it, or name a new folder."
                )
        return manifest.size, manifest.codec

    def pool(self, watcher: Watcher) -> Pool:
        if self.ray:
            from shards.ray_pool import RayPool

            return RayPool(self.ray, self.workers, self.timeout, watcher.advance)
        return ProcessPool(self.workers or usable_cores(), self.timeout, watcher.advance)


def parse_list(option: Sequence[str] | str) -> tuple[str, ...]:
    """Split a comma-separated option, and drop empty and repeated items."""
    items = option.split(",") if isinstance(option, str) else option
    return tuple({item.strip().casefold(): item.strip() for item in items if item.strip()}.values())


def _shares(splits: Sequence[float] | str) -> tuple[float, ...]:
    try:
        shares = tuple(map(float, re.split(r"[,/:]", splits) if isinstance(splits, str) else splits))
    except ValueError:
        shares = ()
    if len(shares) != len(SPLITS) or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise UserError(f"Cannot read --splits {splits}. Give the shares of train, val and test: 70,15,15.")
    return shares
