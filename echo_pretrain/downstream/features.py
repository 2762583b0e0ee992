"""A frozen encoder's features for each frame, clip or study, pooled in several ways from one pass."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.data.augment import centre_crop, resize
from echo_pretrain.data.decode import with_channels
from echo_pretrain.data.loader import sample_batches
from echo_pretrain.downstream.sampling import frames_read
from echo_pretrain.downstream.targets import Level
from echo_pretrain.engine import hardware
from echo_pretrain.engine.encoder_file import Encoder
from echo_pretrain.engine.inference import run_inference
from echo_pretrain.upload import upload
from shards.dataset import Dataset
from shards.errors import UserError

if TYPE_CHECKING:
    from shards.glance import Glance

T = TypeVar("T")
Pooling = Literal["mean", "max", "grid", "motion", "flat"]
Sample = tuple[int, list[int]]  # a clip's row, and the numbers of some of its frames

GRID = 3
MOTION_GAIN = 8  # brings a feature's change to about its size, so that a head learns both alike
MOST_CLIPS = 64  # of a study, for a head that attends to each
# Larger batches leave a processor's cache, and a GPU needs them.
PIXELS_PER_BATCH = {"cpu": 16 * 112**2, "cuda": 256 * 224**2}
# With fewer, one thread's 1 x 1 convolutions go to MKL, which on AMD slows a DenseNet by a third.
LEAST_FRAMES_PER_BATCH = 16


def _motion(maps: Tensor) -> Tensor:
    """Each feature's mean, how much that changes over time, and how much the feature does at each place."""

    def change(values: Tensor) -> Tensor:
        # `var` is ten times slower along a short axis.
        return MOTION_GAIN * ((values - values.mean(2, keepdim=True)).square().mean(2) + 1e-6).sqrt()

    means = maps.mean((3, 4))
    return torch.stack([means.mean(2), change(means), change(maps).mean((2, 3)) / 4], 1)


# Each takes feature maps [B, D, T, h, w], and gives [B, tokens, D].
POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda maps: maps.mean((2, 3, 4))[:, None],
    "max": lambda maps: maps.mean(2).amax((2, 3))[:, None],
    "grid": lambda maps: F.adaptive_avg_pool2d(maps.mean(2), GRID).flatten(2).mT,
    "motion": _motion,
    "flat": lambda maps: maps.flatten(2).mT,
}
CLIPS = "clips"  # a study's pooling alone: each of its clips' means, then at least one of NaN


class Features(NamedTuple):
    """One case, be it a frame, a clip or a study, to each position."""

    rows: np.ndarray  # of a study, its first clip's
    frames: np.ndarray  # the number of a case's first frame
    pooled: dict[str, np.ndarray]  # [cases, tokens, D]

    def take(self, chosen: np.ndarray) -> "Features":
        pooled = {name: values[chosen] for name, values in self.pooled.items()}
        return Features(self.rows[chosen], self.frames[chosen], pooled)


def joined(parts: Sequence[Features]) -> Features:
    """In the order of their rows and frames."""
    rows, frames = (np.concatenate([part[field] for part in parts]) for field in (0, 1))
    pooled = {name: np.concatenate([part.pooled[name] for part in parts]) for name in parts[0].pooled}
    features, order = Features(rows, frames, pooled), np.lexsort((frames, rows))
    return features if (order[1:] > order[:-1]).all() else features.take(order)


class Extractor:
    def __init__(
        self, encoder: Encoder, level: Level, windowed: bool = False, precision: str = "fp32"
    ) -> None:
        """A video encoder sees the middle window of a clip, and so does any other if `windowed`."""
        if level == "frame" and (encoder.video or windowed):
            raise UserError(
                "This encoder reads clips, so it has nothing for --level frame. Use clip or study."
            )
        self.encoder, self.level, self.windowed = encoder, level, windowed or encoder.video
        self.device = next(encoder.parameters()).device
        self.precision = hardware.choose_precision(precision, self.device)

    def __call__(self, dataset: Dataset, rows: np.ndarray, poolings: Sequence[str]) -> Features:
        return self.by_case(dataset, self.by_clip(dataset, rows, clip_poolings(poolings)), poolings)

    def by_clip(self, dataset: Dataset, rows: np.ndarray, poolings: Sequence[str]) -> Features:
        """Or by frame, at that level."""
        inputs, timing = self.encoder.inputs, _timing(dataset).take(rows).to_pydict().values()
        read = map(partial(frames_read, inputs, self.windowed), *timing)

        def batches(samples: list[Sample], size: int) -> Iterable[Tensor]:
            loaded = sample_batches(dataset, samples, inputs, True, self.device, size)
            return (batch.pixels for batch in shown(loaded, -(-len(samples) // size)))

        return self._encode(zip(rows.tolist(), read, strict=True), batches, poolings)

    def by_decoded_clip(self, clips: Mapping[int, "Glance"], poolings: Sequence[str]) -> Features:
        """The same, for clips that come with the frames that `frames_read` names."""

        def batches(samples: list[Sample], size: int) -> Iterator[Tensor]:
            for start in range(0, len(samples), size):
                yield torch.cat([pixels(clips[row], frames) for row, frames in samples[start : start + size]])

        def pixels(glance: "Glance", numbers: list[int]) -> Tensor:
            frames = glance.clip.frames[list(map(glance.numbers.index, numbers))]
            return as_input(frames, self.encoder)[None]

        return self._encode(((row, glance.numbers) for row, glance in clips.items()), batches, poolings)

    def by_case(self, dataset: Dataset, clips: Features, poolings: Sequence[str]) -> Features:
        if self.level != "study":
            return clips
        return by_study(clips, dataset.column("study").take(clips.rows).to_numpy(), poolings)

    @torch.no_grad()
    def pool(self, clips: Tensor, poolings: Sequence[str]) -> dict[str, Tensor]:
        maps = run_inference(self.encoder, self.precision, clips).float()
        # The frames that a frame encoder sees of a cine are in no phase that another clip shares.
        flat = maps if self.windowed else maps.mean(2, keepdim=True)
        return {name: POOLINGS[name](flat if name == "flat" else maps).cpu() for name in poolings}

    def _encode(
        self,
        clips: Iterable[Sample],
        batches: Callable[[list[Sample], int], Iterable[Tensor]],
        poolings: Sequence[str],
    ) -> Features:
        by_frame, parts = self.level == "frame", []
        samples = [(row, [frame]) for row, frames in clips for frame in frames] if by_frame else list(clips)
        # Stills and cines cannot share a batch.
        for length in sorted({len(frames) for _, frames in samples}):
            alike = [sample for sample in samples if len(sample[1]) == length]
            size = max(frames_per_batch(self.encoder) // length, 1)
            pooled = [self.pool(pixels, poolings) for pixels in batches(alike, size)]
            values = {name: torch.cat([part[name] for part in pooled]).numpy() for name in poolings}
            if not all(np.isfinite(array).all() for array in values.values()):
                raise UserError("The encoder's features are not finite: its training has diverged.")
            firsts = np.array([(row, frames[0]) for row, frames in alike])
            parts.append(Features(firsts[:, 0], firsts[:, 1], values))
        return joined(parts)


@lru_cache(1)
def _timing(dataset: Dataset) -> pa.Table:
    """Kept, since a large data set is encoded in many parts."""
    return dataset.index.read(["frames", "fps"]).combine_chunks()


def as_input(frames: np.ndarray | Tensor, encoder: Encoder) -> Tensor:
    """Stored frames [T, H, W, C] to [C, T, size, size], as the loader prepares them for an evaluation."""
    inputs, uploaded = encoder.inputs, upload(frames, next(encoder.parameters()).device)
    return centre_crop(resize(with_channels(uploaded, inputs.channels)[None], inputs), inputs.size)[0]


def by_study(clips: Features, studies: np.ndarray, poolings: Sequence[str]) -> Features:
    """`studies` has each clip's."""
    order = studies.argsort(kind="stable")
    groups = np.split(order, np.unique(studies[order], return_index=True)[1][1:])
    groups.sort(key=lambda group: group[0])
    firsts = [group[0] for group in groups]
    pooled = {name: _pool_studies(clips.pooled, name, groups) for name in poolings}
    return Features(clips.rows[firsts], clips.frames[firsts], pooled)


def clip_poolings(poolings: Sequence[str]) -> list[str]:
    return sorted({"mean" if name == CLIPS else name for name in poolings})


def frames_per_batch(encoder: Encoder) -> int:
    pixels = PIXELS_PER_BATCH[next(encoder.parameters()).device.type]
    return max(pixels // encoder.inputs.size**2, LEAST_FRAMES_PER_BATCH)


def shown(items: Iterable[T], total: int) -> Iterable[T]:
    console = Console(stderr=True)
    return track(items, "Encoding", total, console=console, transient=True, disable=not console.is_terminal)


def _pool_studies(pooled: dict[str, np.ndarray], name: str, groups: list[np.ndarray]) -> np.ndarray:
    if name != CLIPS:
        return np.stack([pooled[name][group].mean(0) for group in groups])
    means = pooled["mean"][:, 0]
    tokens = np.full(
        (len(groups), min(max(map(len, groups)), MOST_CLIPS) + 1, means.shape[1]), np.nan, np.float32
    )
    for study, group in zip(tokens, groups, strict=True):
        # Chosen by content, so that the order of the files does not matter.
        kept = group[means[group].sum(1).argsort()][:: -(-len(group) // MOST_CLIPS)]
        study[: len(kept)] = means[kept]
    return tokens
