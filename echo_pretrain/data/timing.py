"""Which frames of a clip make a sample."""

from typing import TYPE_CHECKING

import numpy as np

from echo_pretrain.data.config import MOVING, Inputs, Reads

if TYPE_CHECKING:  # decoding workers import this file, and have no use for pyarrow
    from shards.dataset import Dataset


class FramePicker:
    def __init__(self, dataset: "Dataset", inputs: Inputs, reads: Reads) -> None:
        self._inputs, self._video = inputs, reads in MOVING
        self._lengths = dataset.column("mask_frames" if reads == "masks" else "frames").to_numpy()
        timed = self._video and inputs.seconds
        self._fps = dataset.column("fps").to_numpy().astype(np.float32) if timed else None

    def pick_frames(self, rows: np.ndarray, fractions: np.ndarray, training: bool) -> np.ndarray:
        """[B, T] frame numbers. `fractions`, in 0..1, say how far into its clip each sample lies."""
        lengths = self._lengths[rows]
        if not self._video:
            return (fractions * lengths).astype(np.int64)[:, None]
        inputs = self._inputs
        window = inputs.window if training else inputs.eval_window or inputs.window
        rates = [None] * len(rows) if self._fps is None else np.nan_to_num(self._fps[rows]).tolist()
        clips = zip(lengths.tolist(), rates, fractions.tolist(), strict=True)
        return np.array(
            [clip_frames(inputs, length, fps, window, fraction) for length, fps, fraction in clips]
        )


def clip_frames(inputs: Inputs, length: int, fps: float | None, window: int, place: float) -> list[int]:
    """Evenly spaced frames over a window. A shorter clip is used whole, repeating frames if it must."""
    if inputs.seconds and fps:
        window = max(round(inputs.seconds * fps), 1)
    window = min(window, length)
    start = int(place * (length - window + 1))
    return [start + number * window // inputs.frames for number in range(inputs.frames)]
