"""Bytes fetched in an epoch over all nodes, each with a cache a tenth of the data.

Simulated: the order, the look-ahead and the cache are the real ones, the nodes run one after another, and a
clip that misses the cache is charged in full. benchmarks/streaming.py counts real traffic.
"""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import closing
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.harness import Row
from benchmarks.synthetic import scratch
from echo_pretrain.data.config import DataConfig
from echo_pretrain.data.lookahead import Lookahead
from echo_pretrain.data.order import Order, Pool
from shards.location import Location
from shards.manifest import Shard

SHARDS, CLIPS, BATCH = 1000, 280, 256  # a clip is one byte


class _Remote(Location):
    fetched: list[int] = []  # noqa: RUF012

    def __truediv__(self, name: str) -> Location:
        return _Remote(f"memory://{name}")

    def read_range(self, offset: int, length: int) -> bytes:
        self.fetched.append(length)
        return self.name.encode().ljust(CLIPS)[offset : offset + length]


def rows() -> Iterator[Row]:
    logging.getLogger("shards.cache").setLevel(logging.ERROR)
    names = [str(number) for number in range(SHARDS)]
    shards = [
        Shard(name, "train", CLIPS, hashlib.sha256(name.encode().ljust(CLIPS)).hexdigest(), CLIPS)
        for name in names
    ]
    for nodes in (1, 2, 8, 64):
        _Remote.fetched.clear()
        for node in range(nodes):
            _read_an_epoch(shards, node, nodes)
        whole = _Remote.fetched.count(CLIPS) / SHARDS
        work = f"Bytes fetched in an epoch, nodes: {nodes}, simulated ({whole:.2f}x in whole shards)"
        yield Row(work, "x the data", sum(_Remote.fetched) / (SHARDS * CLIPS), goal="at most 1.25x")


def _read_an_epoch(shards: list[Shard], node: int, nodes: int) -> None:
    index = SimpleNamespace(get_addresses=lambda rows: [rows // CLIPS])
    dataset: Any = SimpleNamespace(
        folder=_Remote("memory://"), manifest=SimpleNamespace(shards=shards), index=index
    )
    config = DataConfig(
        path="-", cache_dir=str(scratch(f"{node}-of-{nodes}")), cache_gb=SHARDS * CLIPS / 1e10
    )
    order = Order([[Pool(0, np.arange(SHARDS * CLIPS), np.full(SHARDS, CLIPS))]], BATCH, 1, 0)
    slots = BATCH // nodes
    starts = range(node * slots, order.epoch_size, BATCH)
    steps = (([start], order.get_samples(np.arange(start, start + slots))) for start in starts)
    with closing(Lookahead([dataset], config, nodes)) as lookahead:
        for _, samples in lookahead.watch(steps):
            for row in samples.rows.tolist():
                dataset.store.read(*divmod(row, CLIPS), 1)
