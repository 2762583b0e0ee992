"""Compressed samples in one buffer, so that passing them on needs no Python object for each frame."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Encoded(NamedTuple):
    """Samples of one data set. A sample is one JPEG file for each frame, or one H.264 file."""

    data: np.ndarray  # uint8: the files end to end
    lengths: np.ndarray  # [B, files in a sample]
    frames: np.ndarray  # [B, T]: the frame numbers within each clip

    @classmethod
    def join(cls, samples: Sequence[Sequence[Any]], frames: Sequence[Sequence[int]]) -> "Encoded":
        """From each sample's files, as bytes or uint8 arrays, and its frame numbers."""
        data = bytearray().join(file for files in samples for file in files)
        lengths = np.array([list(map(len, files)) for files in samples])
        return cls(np.frombuffer(data, np.uint8), lengths, np.array(frames))

    def split_files(self) -> list[np.ndarray]:
        return np.split(self.data, self.lengths.cumsum()[:-1])

    def gather_windows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Equally long windows of `data`, one around each file, and each file's start and stop in its own."""
        lengths = self.lengths.ravel()
        offsets = lengths.cumsum() - lengths
        windows = sliding_window_view(self.data, lengths.max())
        indices = np.minimum(offsets, len(windows) - 1)
        starts = offsets - indices
        return windows[indices], starts, starts + lengths

    def split_complete_samples(self) -> dict[int, list[np.ndarray]]:
        """The files of each sample that has no empty one, by the sample's index."""
        indices = np.flatnonzero(self.lengths.all(1)).tolist()
        files = self.split_files() if indices else []
        count = self.lengths.shape[1]
        return {index: files[index * count : (index + 1) * count] for index in indices}
