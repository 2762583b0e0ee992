"""Random fields and sampling helpers that every generator uses."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Generic, TypeVar

import cv2
import numpy as np
from numpy.random import Generator

T = TypeVar("T")

SIDE = 256
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE].astype(np.float32)


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def choose_item(rng: Generator, items: Sequence[Any] | np.ndarray) -> Any:
    """Unlike `rng.choice`, this does not convert `items` to an array."""
    return items[int(rng.integers(len(items)))]


def clip_to_uint8(values: np.ndarray) -> np.ndarray:
    return values.clip(0, 255).astype(np.uint8)


@cache
def _get_noise_table() -> np.ndarray:
    return np.random.default_rng(0).standard_normal((2048, 2048), np.float32)


def sample_white_noise(rng: Generator, height: int = SIDE, width: int = SIDE) -> np.ndarray:
    """A read-only window of a fixed table, which is much faster than drawing new values."""
    table = _get_noise_table()
    top, left = rng.integers((len(table) - height, len(table) - width))
    return table[top : top + height, left : left + width]


def make_grain(rng: Generator, sigma_x: float, sigma_y: float) -> np.ndarray:
    """Blurred noise with unit standard deviation."""
    field = cv2.GaussianBlur(sample_white_noise(rng), (0, 0), sigma_x, sigmaY=sigma_y)
    return field / float(cv2.meanStdDev(field)[1][0, 0])


def make_smooth_field(rng: Generator, cells_x: float, cells_y: float) -> np.ndarray:
    coarse = rng.standard_normal((int(cells_y) + 2, int(cells_x) + 2), np.float32)
    return cv2.resize(coarse, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)


def make_speckle(rng: Generator, sigma_x: float, sigma_y: float) -> np.ndarray:
    """The log of a Rayleigh envelope."""
    power = make_grain(rng, sigma_x, sigma_y) ** 2 + make_grain(rng, sigma_x, sigma_y) ** 2
    return np.log(power + sample_log_uniform(rng, 0.01, 1)) / 2


def blend_color(rgb: np.ndarray, alpha: np.ndarray, color: Sequence[float], opacity: float = 1) -> None:
    """Paint `color` into `rgb` in place, weighted by the uint8 mask `alpha`."""
    left, top, width, height = cv2.boundingRect(alpha)
    if width:
        area = np.s_[top : top + height, left : left + width]
        weight = alpha[area] * np.float32(opacity / 255)
        paint = cv2.add(np.zeros_like(rgb[area]), np.array([*color, 0], float))
        rgb[area] = cv2.blendLinear(paint, rgb[area], weight, 1 - weight)


class Pool(Generic[T]):
    """Reuses items that cost more to generate than to train on. Each serves `uses` samples on average."""

    def __init__(self, generate: Callable[[Generator], T], uses: float, capacity: int = 1500) -> None:
        self._generate = generate
        self._uses = uses
        self._capacity = capacity
        self._items: list[T] = []

    def sample(self, rng: Generator) -> T:
        if rng.random() * self._uses < 1 or len(self._items) < 4 * (self._uses - 1):
            self._items = [*self._items[-self._capacity :], self._generate(rng)]
            return self._items[-1]
        return choose_item(rng, self._items)
