"""The batches of one rank, from any step on; and the batches of an evaluation."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import MOVING, Inputs
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.fetch import Request, Requests
from echo_pretrain.data.lookahead import Lookahead
from echo_pretrain.data.order import Order, Samples
from echo_pretrain.data.pipeline import Pipeline, Plan
from echo_pretrain.data.timing import FramePicker
from shards.dataset import Dataset

T = TypeVar("T")

# Planning, a read and a decoder call each have a fixed cost, which small micro-batches share in a chunk.
CHUNK_FRAMES = 512
MAX_CHUNK_MICRO_BATCHES = 32


class Share(NamedTuple):
    """Which part of each global batch is this rank's: adjacent slots, cut into micro-batches."""

    micro_batch: int
    rank: int = 0
    ranks: int = 1
    nodes: int = 1


class Loader:
    def __init__(self, corpus: Corpus, device: torch.device) -> None:
        self._corpus, self._config, self._device = corpus, corpus.config, device
        self._video = corpus.reads in MOVING
        self._pickers = [FramePicker(dataset, corpus.config, corpus.reads) for dataset in corpus.datasets]

    def batches(
        self, order: Order, steps: range, share: Share, training: bool = True
    ) -> Generator[Batch, None, None]:
        """With `training` off: the same clips as evaluation sees them, and no whole shards are fetched."""
        config, datasets = self._config, self._corpus.datasets
        slots = order.batch // share.ranks
        offsets = range(share.rank * slots, (share.rank + 1) * slots, share.micro_batch)
        starts = (step * order.batch + offset for step in steps for offset in offsets)
        chunks = (
            (chunk, order.get_samples(np.add.outer(chunk, np.arange(share.micro_batch)).ravel()))
            for chunk in _iterate_chunks(starts, self._get_chunk_length(share.micro_batch))
        )
        pipeline = Pipeline(datasets, config, self._video, self._device, config.decoder)
        with closing(Lookahead(datasets, config, share.nodes, enabled=training)) as lookahead:
            plans = (self._plan(order, *chunk, training) for chunk in lookahead.watch(chunks, len(offsets)))
            yield from pipeline.batches(plans, config.prefetch, lookahead.cache)

    def _get_chunk_length(self, micro_batch: int) -> int:
        """In micro-batches. One, where reading or decoding is so slow that a chunk would stall training."""
        bulk = all(dataset.folder.is_local and dataset.codec == "jpeg" for dataset in self._corpus.datasets)
        if not bulk or self._corpus.reads == "masks":
            return 1
        frame_count = micro_batch * (self._config.frames if self._video else 1)
        return min(max(CHUNK_FRAMES // frame_count, 1), MAX_CHUNK_MICRO_BATCHES)

    def _plan(self, order: Order, starts: list[int], samples: Samples, training: bool) -> Plan:
        micro_batch = len(samples.rows) // len(starts)
        uniforms = order.get_uniforms(starts, micro_batch)

        def substitute(index: int, attempt: int) -> Request:
            sample = order.get_substitute(starts[index // micro_batch] + index % micro_batch, attempt)
            return self._make_requests(sample, uniforms[index, :1], training).get_request(0)

        return Plan(
            self._make_requests(samples, uniforms[:, 0], training),
            list(map(order.random, starts)),
            (self._config.augment, uniforms[:, 1:]) if training else None,
            substitute,
        )

    def _make_requests(self, samples: Samples, uniforms: np.ndarray, training: bool) -> Requests:
        # A clip's draws come from different parts of it.
        fractions = (samples.draws + uniforms) / self._config.draws
        frames = np.empty((len(fractions), self._config.frames if self._video else 1), np.int64)
        for source, picker in enumerate(self._pickers):
            if (selected := samples.sources == source).any():
                frames[selected] = picker.pick_frames(samples.rows[selected], fractions[selected], training)
        return Requests(samples.sources, samples.rows, frames, self._corpus.reads == "masks")


def evaluation_batches(
    dataset: Dataset, rows: np.ndarray, inputs: Inputs, video: bool, device: torch.device, batch_size: int
) -> Iterator[Batch]:
    """The middle of each row in turn."""
    picker = FramePicker(dataset, inputs, "clips" if video else "frames")
    frames = picker.pick_frames(rows, np.full(len(rows), 0.5), training=False)
    samples = zip(rows.tolist(), frames.tolist(), strict=True)
    return sample_batches(dataset, samples, inputs, video, device, batch_size)


def sample_batches(
    dataset: Dataset,
    samples: Iterable[tuple[int, list[int]]],
    inputs: Inputs,
    video: bool,
    device: torch.device,
    batch_size: int,
) -> Iterator[Batch]:
    """Each row with its numbered frames, in turn and without augmentation."""

    def plan(chunk: list[tuple[int, list[int]]]) -> Plan:
        rows, frames = map(np.array, zip(*chunk, strict=True))
        return Plan(Requests(np.zeros_like(rows), rows, frames), [np.random.default_rng(0)])

    return Pipeline([dataset], inputs, video, device).batches(map(plan, _iterate_chunks(samples, batch_size)))


def _iterate_chunks(items: Iterable[T], length: int) -> Iterator[list[T]]:
    iterator = iter(items)
    return iter(lambda: list(islice(iterator, length)), [])
