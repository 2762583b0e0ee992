"""Which sample stands at each position of a run: a pure function of the data, the seed and the position.

A stream is one data set, or one class of it, and counts its own epochs. An epoch lays the stream's shards
end to end in shuffled order and cuts that line into lanes. Each slot of the global batch reads from one lane,
so a node, whose slots are adjacent, needs only its own lanes' shards, each for one stretch of time. Inside a
lane, samples are shuffled over a window of shards.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np

LANES = 64
SHARDS_IN_PLAY = 16  # few lanes get wide windows, so that at least this many shards are being mixed
WEIGHT_RESOLUTION = 1000
UNIFORMS = 16

# What a random sequence is for. These numbers are part of every run's order.
_SHARDS, _CLIPS, _WINDOW, _UNIFORMS, _SUBSTITUTE, _METHOD = range(6)


class Pool(NamedTuple):
    """The clips of one stream."""

    source: int
    rows: np.ndarray  # shard by shard
    sizes: np.ndarray  # how many of the rows each of those shards holds
    weight: float = 1.0


class Samples(NamedTuple):
    """One element of each array for each sample."""

    sources: np.ndarray
    rows: np.ndarray
    draws: np.ndarray
    visits: np.ndarray  # how many clips' worth its lane takes from its shard in this epoch


class Order:
    def __init__(self, classes: Sequence[Sequence[Pool]], batch: int, draws: int, seed: int) -> None:
        """The classes take turns. Within a class, pools are mixed by weight."""
        self.batch, self._seed = batch, seed
        pools = [pool for members in classes for pool in members]
        self.epoch_size = draws * sum(len(pool.rows) for pool in pools)
        self._stream_of = _interleave(classes, batch)
        self._place = _running_count(self._stream_of)
        lane_of = np.arange(len(self._stream_of)) % batch * min(batch, LANES) // batch
        self._periods = np.bincount(self._stream_of)
        self._streams = [
            _Stream(pool, lane_of[self._stream_of == number], draws, (seed, number))
            for number, pool in enumerate(pools)
        ]

    def get_samples(self, positions: np.ndarray) -> Samples:
        """The samples at these positions of the run, which need not be adjacent."""
        periods, slots = np.divmod(positions, len(self._stream_of))
        numbers = self._stream_of[slots]
        stream_positions = periods * self._periods[numbers] + self._place[slots]
        sources, rows, draws = np.empty((3, len(positions)), np.int64)
        visits = np.empty(len(positions))
        for number, selected in _iterate_groups(numbers):
            stream = self._streams[number]
            sources[selected] = stream.pool.source
            rows[selected], draws[selected], visits[selected] = stream.get_samples(stream_positions[selected])
        return Samples(sources, rows, draws, visits)

    def get_substitute(self, position: int, attempt: int) -> Samples:
        """The one sample that replaces a damaged one: a random clip of the same stream."""
        pool = self._streams[self._stream_of[position % len(self._stream_of)]].pool
        bits = np.random.PCG64(_pack_seed(self._seed, _SUBSTITUTE, position, attempt))
        row = pool.rows[bits.random_raw() % len(pool.rows)]
        return Samples(np.array([pool.source]), np.array([row]), np.zeros(1, np.int64), np.zeros(1))

    def get_uniforms(self, starts: Sequence[int], count: int) -> np.ndarray:
        """[len(starts) * count, UNIFORMS] in 0..1, for `count` positions from each start.

        A position gets the same row however the run is cut into batches.
        """
        bits = np.random.Philox(_pack_seed(self._seed, _UNIFORMS))
        position = 0
        parts = []
        for start in starts:
            if start != position:
                bits.advance((start - position) * UNIFORMS // 4)  # one counter value gives four numbers
            parts.append(bits.random_raw((count, UNIFORMS)))
            position = start + count
        return (np.concatenate(parts) >> 11) * 2.0**-53

    def random(self, start: int) -> np.random.Generator:
        """For a method's own draws on the micro-batch that starts here."""
        return np.random.Generator(np.random.PCG64(_pack_seed(self._seed, _METHOD, start)))


class _Layout(NamedTuple):
    """The lines of one or more epochs end to end, so that a batch that spans many needs one pass."""

    numbers: tuple[int, ...]  # of the epochs
    shards: np.ndarray  # in each epoch's order
    shard_bounds: np.ndarray
    lane_bounds: np.ndarray  # LANES lanes for each epoch
    taken_before: np.ndarray  # from each of those lanes, in earlier epochs


class _Stream:
    def __init__(self, pool: Pool, lane_of: np.ndarray, draws: int, seed: tuple[int, int]) -> None:
        """`lane_of` is the lane of each of the stream's positions, over one period."""
        self.pool, self.period = pool, len(lane_of)
        self._draws, self._seed, self._lane_of = draws, seed, lane_of
        self._size = len(pool.rows) * draws
        self._first_rows = _bounds(pool.sizes)
        self._place = _running_count(lane_of)
        self._per_period = np.bincount(lane_of, minlength=LANES)
        self._window_shards = ceil(SHARDS_IN_PLAY / np.count_nonzero(self._per_period))
        self._slots_by_lane = np.sort(lane_of * self.period + np.arange(self.period))
        self._layout = lru_cache(4)(self._lay_out)
        self._shard = lru_cache(2 * LANES)(self._shuffle_shard)
        self._window = lru_cache(2 * LANES)(_shuffle)

    def get_samples(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows, draws and visits at these positions of the stream."""
        numbers, epochs = np.unique(positions // self._size, return_inverse=True)
        layout = self._layout(tuple(numbers.tolist()))
        periods, slots = np.divmod(positions, self.period)
        lanes = self._lane_of[slots]
        taken = periods * self._per_period[lanes] + self._place[slots]
        lanes += epochs * LANES
        lane_starts = layout.lane_bounds[lanes]
        offsets = lane_starts + taken - layout.taken_before[lanes]  # along the line of shards
        if self._window_shards > 1:
            self._shuffle_offsets(layout, lanes, offsets)
        indices = layout.shard_bounds.searchsorted(offsets, "right") - 1
        shard_starts = layout.shard_bounds[indices]
        items = offsets - shard_starts
        for index, selected in _iterate_groups(indices):
            number = layout.numbers[index // len(self.pool.sizes)]
            items[selected] = self._shard(number, layout.shards.item(index))[items[selected]]
        clips, draws = np.divmod(items, self._draws)
        visit_ends = np.minimum(layout.lane_bounds[lanes + 1], layout.shard_bounds[indices + 1])
        visits = (visit_ends - np.maximum(lane_starts, shard_starts)) / self._draws
        return self.pool.rows[self._first_rows[layout.shards[indices]] + clips], draws, visits

    def _shuffle_offsets(self, layout: _Layout, lanes: np.ndarray, offsets: np.ndarray) -> None:
        """Move each offset, in place, to its shuffled position in its lane's window of shards."""
        lane_firsts, indices = (
            layout.shard_bounds.searchsorted([layout.lane_bounds[lanes], offsets], "right") - 1
        )
        firsts = indices - (indices - lane_firsts) % self._window_shards
        for key, selected in _iterate_groups(firsts * LANES + lanes % LANES):
            first, lane = divmod(key, LANES)
            epoch, first_in_epoch = divmod(first, len(self.pool.sizes))
            bounds = layout.shard_bounds[first : first + self._window_shards + 1]
            start = max(layout.lane_bounds[epoch * LANES + lane], bounds[0])
            end = min(layout.lane_bounds[epoch * LANES + lane + 1], bounds[-1])
            if end > bounds[1]:  # one shard alone is shuffled already
                seed = (*self._seed, _WINDOW, layout.numbers[epoch], lane, first_in_epoch)
                offsets[selected] = start + self._window(end - start, *seed)[offsets[selected] - start]

    def _count_taken(self, positions: np.ndarray) -> np.ndarray:
        """How many samples each lane has given before each position: LANES counts for each."""
        periods, slots = np.divmod(positions[:, None], self.period)
        lane_keys = np.arange(LANES) * self.period
        in_period = self._slots_by_lane.searchsorted(lane_keys + slots) - _bounds(self._per_period)[:-1]
        return (periods * self._per_period + in_period).ravel()

    def _lay_out(self, numbers: tuple[int, ...]) -> _Layout:
        # A lane is exactly as long as its epoch's positions need, so none is dropped or padded.
        starts = np.array(numbers) * self._size
        before = self._count_taken(starts)
        lane_bounds = _bounds(self._count_taken(starts + self._size) - before)
        shards = np.concatenate(
            [_shuffle(len(self.pool.sizes), *self._seed, _SHARDS, number) for number in numbers]
        )
        return _Layout(numbers, shards, _bounds(self.pool.sizes[shards] * self._draws), lane_bounds, before)

    def _shuffle_shard(self, number: int, shard: int) -> np.ndarray:
        """Its items, each numbered clip * draws + draw, with clips counted from the shard's first."""
        return _shuffle(self.pool.sizes.item(shard) * self._draws, *self._seed, _CLIPS, number, shard)


def _interleave(classes: Sequence[Sequence[Pool]], batch: int) -> np.ndarray:
    """The stream of each position, over a period of whole batches."""
    turns = batch // len(classes)
    if max(map(len, classes)) > 1:
        turns *= ceil(WEIGHT_RESOLUTION / turns)
    columns, first = [], 0
    for pools in classes:
        weights = np.cumsum([0, *(pool.weight for pool in pools)])
        shares = 1 + np.diff(np.round(weights / weights[-1] * (turns - len(pools)))).astype(int)
        due = np.concatenate([(np.arange(share) + 0.5) / share for share in shares])
        columns.append(first + np.repeat(np.arange(len(pools)), shares)[due.argsort(kind="stable")])
        first += len(pools)
    return np.stack(columns, axis=1).ravel()


def _shuffle(count: int, *seed: int) -> np.ndarray:
    # NumPy keeps raw bits the same between versions, which it does not promise for `permutation`.
    return np.random.PCG64(_pack_seed(*seed)).random_raw(count).argsort(kind="stable")


def _pack_seed(*values: int) -> np.ndarray:
    """The 32-bit words that NumPy would make of these integers, at a fraction of its cost."""
    words = [value.to_bytes(4 * ((value.bit_length() + 31) // 32 or 1), "little") for value in values]
    return np.frombuffer(b"".join(words), "<u4")


def _iterate_groups(keys: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each distinct key with the indices at which it occurs."""
    indices = keys.argsort(kind="stable")
    ordered = keys[indices]
    start = 0
    for last in [*(ordered[1:] != ordered[:-1]).nonzero()[0].tolist(), len(keys) - 1]:
        yield ordered.item(start), indices[start : last + 1]
        start = last + 1


def _bounds(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lengths.cumsum()])


def _running_count(values: np.ndarray) -> np.ndarray:
    """For each value, how often it has come up before."""
    return values.argsort(kind="stable").argsort() - _bounds(np.bincount(values))[values]
