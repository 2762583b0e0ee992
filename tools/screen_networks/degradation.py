"""What exporting does to a screen: blur, resampling, quantization and compression."""

import cv2
import numpy as np
import simplejpeg
from numpy.random import Generator

from tools.screen_networks.fields import choose_item, sample_log_uniform

MAX_SIGMA = 2.6


def sample_blur(rng: Generator) -> float:
    """A Gaussian sigma in pixels, or 0 for no blur."""
    return sample_log_uniform(rng, 0.5, MAX_SIGMA) if rng.random() < 0.4 else 0


def degrade_image(rng: Generator, rgb: np.ndarray, sigma: float) -> np.ndarray:
    """Lose about as much detail as a Gaussian blur of `sigma` does. The size is unchanged."""
    if sigma and rng.random() < 0.6:
        rgb = cv2.GaussianBlur(rgb, (0, 0), sigma)
    elif sigma:
        scale = 1 / (1 + sigma * 0.9)
        small = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        interpolation = choose_item(rng, [cv2.INTER_NEAREST_EXACT, cv2.INTER_LINEAR, cv2.INTER_CUBIC])
        rgb = cv2.resize(small, rgb.shape[1::-1], interpolation=interpolation)
    if rng.random() < 0.04:
        rgb = rgb & (256 - 2 ** int(rng.integers(2, 4)))
    return compress_jpeg(rng, rgb) if rng.random() < 0.6 else rgb


def compress_jpeg(rng: Generator, rgb: np.ndarray) -> np.ndarray:
    subsampling = choose_item(rng, ["444", "422", "420"])
    encoded = simplejpeg.encode_jpeg(rgb, int(rng.integers(45, 98)), colorsubsampling=subsampling)
    return simplejpeg.decode_jpeg(encoded)
