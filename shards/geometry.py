"""How source pixels map to stored ones, and back."""

from __future__ import annotations

from dataclasses import dataclass

import cv2
import numpy as np

# EXIF code -> (transpose, then flip top to bottom, then flip left to right)
TURNS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
INVERSES = {6: 8, 8: 6}


def turn(image: np.ndarray, orientation: int) -> np.ndarray:
    transpose, flip_rows, flip_columns = TURNS[orientation]
    image = image.swapaxes(0, 1) if transpose else image
    return np.ascontiguousarray(image[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1])


def turn_back(image: np.ndarray, orientation: int) -> np.ndarray:
    return turn(image, INVERSES.get(orientation, orientation))


@dataclass(frozen=True)
class Placement:
    """A source frame is turned upright, cropped, resized to the stored size and centred in a square.

    The fields are columns of the index. All but `orientation` describe the upright frame.
    """

    orientation: int
    source_width: int
    source_height: int
    crop_left: int
    crop_top: int
    crop_width: int
    crop_height: int
    stored_width: int
    stored_height: int

    @classmethod
    def around(cls, region: np.ndarray, aspect: float, orientation: int, size: int) -> Placement:
        """Fit an upright region into size x size square pixels."""
        left, top, width, height = cv2.boundingRect(region)
        scale = size / max(width, height * aspect)
        stored = max(1, round(width * scale)), max(1, round(height * aspect * scale))
        return cls(orientation, region.shape[1], region.shape[0], left, top, width, height, *stored)

    @property
    def size(self) -> int:
        return max(self.stored_width, self.stored_height)

    @property
    def crop(self) -> tuple[slice, slice]:
        return np.s_[
            self.crop_top : self.crop_top + self.crop_height,
            self.crop_left : self.crop_left + self.crop_width,
        ]

    @property
    def window(self) -> tuple[slice, slice]:
        """The part of the square that is not padding."""
        top, left = (self.size - self.stored_height) // 2, (self.size - self.stored_width) // 2
        return np.s_[top : top + self.stored_height, left : left + self.stored_width]

    def fit(self, cropped: np.ndarray, labels: bool = False) -> np.ndarray:
        """An upright, cropped frame as it is stored. Labels are never blended."""
        square = np.zeros((self.size, self.size, *cropped.shape[2:]), cropped.dtype)
        square[self.window] = _resize(cropped, self.stored_width, self.stored_height, labels)
        return square

    def restore(self, stored: np.ndarray, labels: bool = True) -> np.ndarray:
        """A stored mask or frame (H x W, or H x W x 3) in the pixels of the source file."""
        source = np.zeros((self.source_height, self.source_width, *stored.shape[2:]), stored.dtype)
        source[self.crop] = _resize(stored[self.window], self.crop_width, self.crop_height, labels)
        return turn_back(source, self.orientation)


def _resize(image: np.ndarray, width: int, height: int, labels: bool) -> np.ndarray:
    shape = height, width, *image.shape[2:]
    shrinkage = max(image.shape[1] / width, image.shape[0] / height)
    if labels or shrinkage <= 1:
        method = cv2.INTER_NEAREST_EXACT if labels else cv2.INTER_LINEAR_EXACT
        return cv2.resize(image, (width, height), interpolation=method).reshape(shape)
    # Averaging is three times faster by a factor of exactly two, so go through twice the size.
    if 1.5 < shrinkage <= 4:
        image = cv2.resize(image, (2 * width, 2 * height), interpolation=cv2.INTER_LINEAR_EXACT)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA).reshape(shape)
