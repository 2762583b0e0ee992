"""The Python that the loader runs in the training process for each frame.

The figure is the CPU time of all Python threads, less two bulk copies that release the GIL: receiving the
frames from a reader process, and gathering DALI's input. Each row also gives the figure with those copies.
Decoding is left out: DALI decodes on its own native threads, and torchvision's `decode_jpeg`, which would
decode on the calling thread here, is replaced. Resizing and augmenting are skipped, except in the rows that
name them, where they get 4 x 4 pixels and so cost only their calls.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import islice, product
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.big_index import write_repeated_index
from benchmarks.harness import Row
from benchmarks.synthetic import phantom_shards
from echo_pretrain.data import decode, pipeline
from echo_pretrain.data.config import AugmentConfig, DataConfig, DecoderName, Reads
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.encoded import Encoded
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.engine import hardware
from shards.frame_reader import _Worker

CPU = torch.device("cpu")
CASES: list[tuple[Reads, int, str]] = [
    ("frames", 256, "single frames, batch 256"),
    ("frames", 16, "single frames, batch 16"),
    ("clips", 16, "16-frame clips, batch 16"),
]
LARGE_INDEX_CLIPS = 2_000_000
ROUND_FRAMES = 4096
ROUND_COUNT = 5
AUGMENT = AugmentConfig(zoom=0.1, rotate=10, shift=0.05, gain=0.2, gamma=0.2)
PIXELS = torch.zeros(1, 4, 4, dtype=torch.uint8)


def rows() -> Iterator[Row]:
    hardware.tune(CPU)
    small = phantom_shards()
    paths = {len(small): str(small.folder), LARGE_INDEX_CLIPS: str(write_repeated_index(LARGE_INDEX_CLIPS))}
    decoders: list[DecoderName] = ["torchvision"]
    if decode.choose_library("auto") == "dali":
        decoders.insert(0, "dali")
    for (clip_count, path), decoder, (reads, batch, title) in product(paths.items(), decoders, CASES):
        corpus = Corpus(DataConfig(path=path, size=3, decoder=decoder, augment=AUGMENT), reads)
        work = f"Loader's Python: {title}, {decoder}, {clip_count:,} clips"
        yield _make_row(work, corpus, batch, augmented=False)
        if clip_count == LARGE_INDEX_CLIPS and decoder == decoders[0]:
            yield _make_row("The same with the calls that resize and augment", corpus, batch, augmented=True)


def _make_row(work: str, corpus: Corpus, batch: int, augmented: bool) -> Row:
    """The median of several rounds, after one that warms up."""
    batch_count = ROUND_FRAMES // (batch * (corpus.config.frames if corpus.reads == "clips" else 1))
    order = corpus.order("train", batch, seed=0)
    copy_seconds: list[float] = []
    totals = []
    without_copies = []
    other_threads = set(threading.enumerate()) - {threading.current_thread()}
    with ExitStack() as stack:
        _remove_pixel_work(stack, augmented)
        for owner, name in ((_Worker, "_receive"), (Encoded, "gather_windows")):
            stack.enter_context(patch.object(owner, name, _time_calls(getattr(owner, name), copy_seconds)))
        batches = stack.enter_context(closing(Loader(corpus, CPU).batches(order, range(10**9), Share(batch))))
        for _ in range(1 + ROUND_COUNT):
            before = _get_thread_times(other_threads)
            copy_seconds.clear()
            for _ in islice(batches, batch_count):
                pass
            after = _get_thread_times(other_threads)
            totals.append(sum(seconds - before.get(thread, 0) for thread, seconds in after.items()))
            without_copies.append(totals[-1] - sum(copy_seconds))
    python, total = (median(rounds[1:]) / ROUND_FRAMES * 1e6 for rounds in (without_copies, totals))
    return Row(
        f"{work} ({total:.1f} with the copies)", "us/frame", python, goal="" if augmented else "at most 15 us"
    )


def _remove_pixel_work(stack: ExitStack, augmented: bool) -> None:
    stack.enter_context(patch.object(decode, "decode_jpeg", lambda jpegs, *_: [PIXELS] * len(jpegs)))
    if not augmented:
        stack.enter_context(patch.multiple(pipeline, resize=_pass_through, augment=_pass_through))
        return
    resize = pipeline.resize
    stack.enter_context(
        patch.object(pipeline, "resize", lambda frames, inputs: resize(frames[:, :, :4, :4], inputs))
    )


def _time_calls(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    """Wrap `function` so that each call appends its thread's CPU time to `seconds`."""

    def timed(*arguments: Any) -> Any:
        start = time.thread_time()
        result = function(*arguments)
        seconds.append(time.thread_time() - start)
        return result

    return timed


def _pass_through(frames: torch.Tensor, *_: Any) -> torch.Tensor:
    return frames


def _get_thread_times(excluded: set[threading.Thread]) -> dict[threading.Thread, float]:
    """The CPU seconds of each Python thread that is not in `excluded`."""
    return {
        thread: time.clock_gettime(time.pthread_getcpuclockid(thread.ident))
        for thread in threading.enumerate()
        if thread.ident and thread not in excluded
    }
