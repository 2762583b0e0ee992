"""Read the order ahead of training, and tell the cache which remote shards are worth fetching whole."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

from echo_pretrain.data.config import DataConfig
from echo_pretrain.data.order import LANES, Samples
from echo_pretrain.data.pipeline import ahead
from shards.cache import ShardCache
from shards.dataset import Dataset
from shards.location import Location
from shards.manifest import Shard

HORIZON_STEPS = 32
# A shard comes whole only if this share of it will be used, which bounds the waste at a quarter.
WORTH_FETCHING = 0.8

Chunk = tuple[list[int], Samples]
"""Micro-batches that are loaded together: the position at which each starts, and all their samples."""


class Lookahead:
    def __init__(
        self, datasets: Sequence[Dataset], config: DataConfig, nodes: int, enabled: bool = True
    ) -> None:
        self._datasets, self._chunks_in_flight = datasets, 2 * config.prefetch + 1
        self._share_of_lane = min(1, LANES / nodes)
        self._uses: Counter[Shard] = Counter()
        remote = [dataset for dataset in datasets if not dataset.folder.is_local]
        capacity = int(config.cache_gb * 1e9)
        self._all_fits = sum(shard.bytes for data in remote for shard in data.manifest.shards) <= capacity
        self.cache = ShardCache(config.cache_dir, capacity) if enabled and remote and capacity else None
        if self.cache:
            for dataset in remote:
                self.cache.serve(dataset)

    def watch(self, chunks: Iterator[Chunk], chunks_per_step: int = 1) -> Iterator[Chunk]:
        """The same chunks. A shard is held from when it comes into view until its last use."""
        if (cache := self.cache) is None:
            yield from chunks
            return
        horizon = HORIZON_STEPS * chunks_per_step
        # The first steps cannot wait for whole shards.
        held = (
            (chunk, self._hold(cache, chunk[1], number >= horizon)) for number, chunk in enumerate(chunks)
        )
        in_flight: deque[list[Shard]] = deque()
        for chunk, shards in ahead(held, horizon):
            yield chunk
            in_flight.append(shards)
            if len(in_flight) > self._chunks_in_flight:
                self._release(cache, in_flight.popleft())

    def close(self) -> None:
        if self.cache:
            self.cache.close()

    def _hold(self, cache: ShardCache, samples: Samples, wait: bool) -> list[Shard]:
        origins_by_shard = dict(self._iterate_whole_shards(samples))
        for shard, origin in origins_by_shard.items():
            self._uses[shard] += 1
            if self._uses[shard] == 1:
                cache.hold(origin, shard, wait)
        return list(origins_by_shard)

    def _release(self, cache: ShardCache, shards: list[Shard]) -> None:
        for shard in shards:
            self._uses[shard] -= 1
            if not self._uses[shard]:
                cache.release(shard)

    def _iterate_whole_shards(self, samples: Samples) -> Iterator[tuple[Shard, Location]]:
        for source, dataset in enumerate(self._datasets):
            if dataset.folder.is_local:
                continue
            selected = samples.sources == source
            numbers = dataset.index.get_addresses(samples.rows[selected])[0].tolist()
            for number, visit in dict.fromkeys(zip(numbers, samples.visits[selected].tolist(), strict=True)):
                shard = dataset.manifest.shards[number]
                if self._all_fits or visit * self._share_of_lane / shard.samples >= WORTH_FETCHING:
                    yield shard, dataset.folder
