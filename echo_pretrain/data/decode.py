"""From compressed bytes to uint8 frames [B, T, H, W, C], and nothing else."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg

from echo_pretrain.data.config import DecoderName
from echo_pretrain.data.encoded import Encoded
from shards.dataset import decode_h264
from shards.errors import UserError

Decoder = Callable[[Encoded], Tensor]

# Mean difference, in grey levels, that rounding in another decoder can explain.
DECODER_TOLERANCE = 1.5

_default_decoder: ContextVar[DecoderName] = ContextVar("default_decoder", default="auto")


@contextmanager
def use_decoder(name: DecoderName) -> Iterator[None]:
    """Make `name` the meaning of `auto` on this thread, for evaluation code that has no `data` section."""
    choose_library(name)  # refuses a missing library before any work is done
    token = _default_decoder.set(name)
    try:
        yield
    finally:
        _default_decoder.reset(token)


def choose_library(name: DecoderName) -> str:
    if name == "auto":
        name = _default_decoder.get()
    installed = find_spec("nvidia") is not None and find_spec("nvidia.dali") is not None
    if name == "dali" and not installed:
        raise UserError(
            "DALI is not installed. Install nvidia-dali-cuda130, or set data.decoder (or --decoder) to auto."
        )
    return "dali" if installed and name != "torchvision" else "torchvision"


def make_decoder(name: DecoderName, codec: str, channels: int, device: torch.device) -> Decoder:
    on_gpu, with_dali = device.type == "cuda", choose_library(name) == "dali"
    decoder: Decoder
    if codec == "jpeg":
        plain: Decoder = TorchvisionJpeg(channels, torch.device("cpu"))
        decoder = DaliJpeg(channels, device) if with_dali else TorchvisionJpeg(channels, device)
    else:
        plain = DecordVideo(channels)
        decoder = DaliVideo(channels, device) if with_dali and on_gpu else plain
    return Checked(decoder, plain) if on_gpu and decoder is not plain else decoder


class TorchvisionJpeg:
    def __init__(self, channels: int, device: torch.device) -> None:
        self._mode, self._device = ImageReadMode.GRAY if channels == 1 else ImageReadMode.RGB, device

    def __call__(self, batch: Encoded) -> Tensor:
        jpegs = torch.from_numpy(batch.data).split_with_sizes(batch.lengths.ravel().tolist())
        frames = torch.stack(decode_jpeg(list(jpegs), self._mode, self._device))
        return frames.permute(0, 2, 3, 1).contiguous().view(*batch.frames.shape, *frames.shape[2:], -1)


class DecordVideo:
    def __init__(self, channels: int) -> None:
        self._channels = channels
        self._threads = ThreadPoolExecutor(torch.get_num_threads(), "decord")

    def __call__(self, batch: Encoded) -> Tensor:
        videos = (video.tobytes() for video in batch.split_files())
        clips = self._threads.map(partial(decode_h264, channels=3), videos, batch.frames.tolist())
        return with_channels(torch.from_numpy(np.stack(list(clips))), self._channels)


class _Dali:
    """One graph for both devices: `mixed` on a GPU, `cpu` without one."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self._channels, self._device = channels, device
        self._backend = "mixed" if device.type == "cuda" else "cpu"
        self._pipeline: Any = None
        self._capacity = 0

    def _graph(self) -> object:
        raise NotImplementedError

    def _run(self, **inputs: np.ndarray | list[np.ndarray]) -> Tensor:
        from nvidia.dali import pipeline_def

        count = len(inputs["encoded"])
        if count > self._capacity:
            # The loader's own thread does the prefetching.
            define = pipeline_def(
                batch_size=count,
                num_threads=torch.get_num_threads(),
                device_id=self._device.index,
                prefetch_queue_depth=1,
            )
            self._pipeline, self._capacity = define(self._graph)(), count
        (frames,) = self._pipeline.run(**inputs)
        return torch.from_dlpack(frames.as_tensor())


class DaliJpeg(_Dali):
    def _graph(self) -> object:
        from nvidia.dali import fn, types

        # `_run` holds the array until the graph has run, so it need not be copied under the GIL.
        windows = fn.external_source(name="encoded", dtype=types.UINT8, ndim=1, no_copy=True)
        start = fn.external_source(name="start", dtype=types.INT64, ndim=0)
        stop = fn.external_source(name="stop", dtype=types.INT64, ndim=0)
        return fn.decoders.image(
            windows[start:stop],
            device=self._backend,
            output_type=types.GRAY if self._channels == 1 else types.RGB,
            affine=False,  # or every rank of a node would pin its threads to the same cores
            hw_decoder_load=1.0,  # a shared batch would go to two decoders, which round differently
            jpeg_fancy_upsampling=self._channels == 3,  # as on a CPU
        )

    def __call__(self, batch: Encoded) -> Tensor:
        # DALI converts a list of arrays in Python, one at a time. So it gets one array of equally long
        # windows into the data, and the graph cuts each JPEG out of its window.
        windows, starts, stops = batch.gather_windows()
        return self._run(encoded=windows, start=starts, stop=stops).unflatten(0, batch.frames.shape)


class DaliVideo(_Dali):
    def _graph(self) -> object:
        from nvidia.dali import fn, types

        return fn.decoders.video(
            fn.external_source(name="encoded", dtype=types.UINT8, ndim=1),
            frames=fn.external_source(name="frames", dtype=types.INT32, ndim=1),
            device=self._backend,
            affine=False,
        )

    def __call__(self, batch: Encoded) -> Tensor:
        frames = list(batch.frames.astype(np.int32))
        return with_channels(self._run(encoded=batch.split_files(), frames=frames), self._channels)


class Checked:
    """Compares a GPU decoder's first batch with the CPU's, so that a wrong one trains nothing."""

    def __init__(self, decoder: Decoder, plain: Decoder) -> None:
        self._decoder = decoder
        self._plain: Decoder | None = plain

    def __call__(self, batch: Encoded) -> Tensor:
        frames = self._decoder(batch)
        if self._plain is not None:
            expected, self._plain = self._plain(batch), None
            if frames.shape != expected.shape or difference(frames, expected) > DECODER_TOLERANCE:
                raise UserError(
                    "The GPU decoder's frames differ from the CPU's. "
                    "Change data.decoder or --decoder (dali or torchvision), and check the driver."
                )
        return frames


def difference(frames: Tensor, expected: Tensor) -> float:
    """The mean absolute difference of the worst frame, in grey levels."""
    return (frames.cpu().float() - expected.cpu().float()).abs().mean((2, 3, 4)).max().item()


def with_channels(frames: Tensor, channels: int) -> Tensor:
    """Grey or RGB frames [..., C] as either. Grey is JPEG's luma."""
    if frames.shape[-1] <= channels:
        return frames.expand(*frames.shape[:-1], channels)
    red, green, blue = frames.split(1, dim=-1)
    return (red * 0.299).add_(green, alpha=0.587).add_(blue, alpha=0.114).round_().to(torch.uint8)
