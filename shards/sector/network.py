"""Run the ONNX networks of this package through OpenCV, which needs no torch."""

import threading
from functools import cache
from pathlib import Path

import cv2
import numpy as np

_lock = threading.Lock()  # a cv2.dnn.Net holds its input and output


@cache
def load_network(name: str) -> cv2.dnn.Net:
    return cv2.dnn.readNetFromONNX(np.fromfile(Path(__file__).with_name(f"{name}.onnx"), np.uint8))


def run_network(name: str, planes: np.ndarray) -> np.ndarray:
    """C x H x W in, and C' x H' x W' out."""
    with _lock:
        network = load_network(name)
        network.setInput(planes[None])
        return network.forward()[0].copy()


def shuffle_pixels(logits: np.ndarray) -> np.ndarray:
    """4C x H x W -> C x 2H x 2W, as torch's `pixel_shuffle`."""
    _, height, width = logits.shape
    return logits.reshape(-1, 2, 2, height, width).transpose(0, 3, 1, 4, 2).reshape(-1, 2 * height, 2 * width)
