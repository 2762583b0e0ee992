"""Fetch, decode and augment planned batches in the background."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from echo_pretrain.data.augment import augment, blank_cells, centre_crop, move_masks, resize
from echo_pretrain.data.batch import Batch
from echo_pretrain.data.config import AugmentConfig, DecoderName, Inputs
from echo_pretrain.data.decode import make_decoder
from echo_pretrain.data.fetch import Fetched, Fetcher, Requests, Substitute
from echo_pretrain.data.order import UNIFORMS
from echo_pretrain.upload import upload
from shards.cache import ShardCache
from shards.dataset import Dataset

T = TypeVar("T")

Augmentation = tuple[AugmentConfig, np.ndarray]
"""The config, and a row of uniforms for each sample."""


class Plan(NamedTuple):
    """A chunk before anything is read: micro-batches of one size, which are fetched and decoded together."""

    requests: Requests
    randoms: list[np.random.Generator]  # one for each micro-batch
    augment: Augmentation | None = None  # None: a centre crop
    substitute: Substitute | None = None


class _Decoded(NamedTuple):
    fetched: Fetched
    frames: dict[int, Tensor]  # by source: data sets may differ in codec and size


class Pipeline:
    def __init__(
        self,
        datasets: Sequence[Dataset],
        inputs: Inputs,
        video: bool,
        device: torch.device,
        decoder: DecoderName = "auto",
    ) -> None:
        self._datasets, self._inputs, self._video, self._device = datasets, inputs, video, device
        self._decoders = [make_decoder(decoder, data.codec, inputs.channels, device) for data in datasets]
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def batches(
        self, plans: Iterable[Plan], prefetch: int = 4, cache: ShardCache | None = None
    ) -> Generator[Batch, None, None]:
        """An error surfaces at the batch that it belongs to."""
        fetcher = Fetcher(self._datasets, cache)
        worker = ThreadPoolExecutor(1, "decode", initializer=_select_stream, initargs=(self._stream,))
        try:
            fetching = ((plan, fetcher.start(plan.requests, plan.substitute)) for plan in plans)
            decoding = (
                (plan, worker.submit(self._decode, future)) for plan, future in ahead(fetching, prefetch)
            )
            augmenting = (
                worker.submit(self._make, plan, future, index)
                for plan, future in decoding
                for index in range(len(plan.randoms))
            )
            for future in ahead(augmenting, prefetch):
                batch = future.result()
                for tensor in (batch.pixels, batch.masks):
                    if self._stream and tensor is not None:
                        tensor.record_stream(torch.cuda.current_stream())
                yield batch
        finally:
            fetcher.close()
            worker.shutdown(wait=False, cancel_futures=True)

    def _decode(self, future: Future[Fetched]) -> _Decoded:
        fetched = future.result()
        parts = fetched.encoded.items()
        frames = {source: upload(self._decoders[source](part), self._device) for source, part in parts}
        for source, clips in frames.items():
            if borrowed_masks := self._datasets[source].borrowed_masks:
                rows = fetched.rows[fetched.sources == source]
                frames[source] = blank_cells(clips, borrowed_masks.unpack_masks(rows))
        return _Decoded(fetched._replace(encoded={}), frames)

    def _make(self, plan: Plan, future: Future[_Decoded], index: int) -> Batch:
        """Micro-batch `index` of a chunk. Augmented alone, so its rounding is the same in any chunk."""
        # Held until the stream is done: DALI reuses the memory of frames that are let go.
        decoded = future.result()
        fetched = decoded.fetched
        size = len(plan.requests.rows) // len(plan.randoms)
        samples = slice(index * size, (index + 1) * size)
        if fetched.error and samples.stop > len(fetched.rows):
            raise fetched.error
        augmentation = plan.augment and (plan.augment[0], plan.augment[1][samples])
        clips = self._resize(decoded, samples)
        side = self._inputs.size
        clips = augment(clips, side, *augmentation) if augmentation else centre_crop(clips, side)
        masks = self._move_masks(fetched.masks[samples], augmentation) if fetched.masks else None
        if self._stream:
            self._stream.synchronize()
        damaged = int(np.count_nonzero(fetched.substituted[samples]))
        pixels = clips if self._video else clips.select(2, 0)
        return Batch(pixels, fetched.rows[samples], plan.randoms[index], damaged, masks)

    def _move_masks(self, masks: Sequence[np.ndarray], augmentation: Augmentation | None) -> Tensor:
        stored = upload(np.stack(masks), self._device)
        unchanged = AugmentConfig(), np.full((len(stored), UNIFORMS), 0.5)
        return move_masks(stored, self._inputs, *(augmentation or unchanged))

    def _resize(self, decoded: _Decoded, samples: slice) -> Tensor:
        if len(decoded.frames) == 1:
            (frames,) = decoded.frames.values()
            return resize(frames[samples], self._inputs)
        sources = decoded.fetched.sources
        parts = []
        for source, frames in decoded.frames.items():
            start, stop = np.flatnonzero(sources == source).searchsorted([samples.start, samples.stop])
            if start < stop:
                parts.append(resize(frames[start:stop], self._inputs))
        return torch.cat(parts)[upload(sources[samples].argsort(kind="stable").argsort(), self._device)]


def _select_stream(stream: torch.cuda.Stream | None) -> None:
    """Both settings are per thread. A new thread is on GPU 0, where it would create a CUDA context."""
    if stream is not None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)


def ahead(items: Iterator[T], count: int) -> Iterator[T]:
    """The same items, each taken from its source `count` items before it is needed."""
    waiting = deque(islice(items, count))
    for item in items:
        waiting.append(item)
        yield waiting.popleft()
    yield from waiting
