"""The first batch of a resumed run, with an index of 20 million clips and of a thousand."""

import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.harness import Row, resident_megabytes
from benchmarks.synthetic import phantom_shards, scratch
from echo_pretrain.data.config import DataConfig
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.loader import Loader, Share
from shards.index import ROW_GROUP
from shards.manifest import manifest_name

CLIPS_PER_SHARD = 280
STEP = 1_000_000


def rows() -> Iterator[Row]:
    small, large = (_in_a_new_process(write_repeated_index(clips)) for clips in (1_000, 20_000_000))
    work = "First batch at step 1,000,000: {} with 20 million clips, beyond that with 1,000"
    yield Row(work.format("time"), "s", large[0] - small[0], goal="under 10 s")
    yield Row(work.format("peak memory"), "GB", large[1] - small[1], goal="under 1 GB")


def write_repeated_index(clips: int) -> Path:
    """A real index of that many rows, whose shards are all one real tar."""
    source, folder = phantom_shards(), scratch(f"index-{clips}")
    folder.mkdir()
    shard = source.manifest.shards[0]
    shutil.copy((source.folder / shard.name).path, folder)
    own = np.flatnonzero(source.column("shard").to_numpy() == 0)
    group = source.table.take(np.random.default_rng(0).choice(own, ROW_GROUP))
    place = group.schema.get_field_index("shard")
    with pq.ParquetWriter(folder / source.manifest.index.name, group.schema, compression="zstd") as writer:
        for start in range(0, clips, ROW_GROUP):
            numbers = np.arange(start, min(start + ROW_GROUP, clips), dtype=np.int32) // CLIPS_PER_SHARD
            writer.write_table(group.slice(0, len(numbers)).set_column(place, "shard", pa.array(numbers)))
    shards = [replace(shard, split="train", samples=CLIPS_PER_SHARD)] * (clips // CLIPS_PER_SHARD + 1)
    (folder / manifest_name(1)).write_bytes(replace(source.manifest, clips=clips, shards=shards).to_bytes())
    return folder


def _in_a_new_process(folder: Path) -> tuple[float, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_first_batch, str(folder)).result()


def _first_batch(path: str) -> tuple[float, float]:
    start = time.perf_counter()
    corpus = Corpus(DataConfig(path=path, draws=8), "frames")
    order = corpus.order("train", 64, seed=0)
    next(Loader(corpus, torch.device("cpu")).batches(order, range(STEP, 2 * STEP), Share(16)))
    seconds = time.perf_counter() - start
    # In time a rank touches every part of the index, so count all that it would keep.
    for row in range(0, len(corpus.datasets[0]), ROW_GROUP):
        corpus.datasets[0].index.address(row)
    return seconds, resident_megabytes() / 1000
