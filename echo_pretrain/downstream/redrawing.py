"""Redraw every frame of a cine as normal, and map what changed."""

import time
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from torchvision.transforms.functional import gaussian_blur

from echo_pretrain.data.augment import centre_crop, resize
from echo_pretrain.data.decode import with_channels
from echo_pretrain.data.timing import clip_frames
from echo_pretrain.engine import hardware
from echo_pretrain.methods.cardiacnet import CardiacNet
from shards.preparation import Prepared

SMOOTHING = 0.015  # of the frame's side


class Redrawer:
    def __init__(self, method: CardiacNet, device: torch.device) -> None:
        self.method, self.device = method.to(device), device
        self.precision = hardware.choose_precision("auto", device)
        self._seconds: list[float] = []

    @torch.no_grad()
    def __call__(self, clip: Prepared) -> tuple[Tensor, Tensor]:
        """The frames as the network takes them, and as generator B draws them: each [T, C, H, W] in 0..1."""
        inputs, length = self.method.inputs, len(clip.frames)
        frames = with_channels(torch.from_numpy(clip.frames), inputs.channels)
        original = centre_crop(resize(frames[None], inputs), inputs.size)
        normal = torch.empty_like(original)
        offsets = clip_frames(inputs, length, clip.fps, inputs.eval_window or inputs.window, place=0)
        for numbers in covering_samples(np.array(offsets), length):
            start = time.perf_counter()
            with hardware.autocast(self.device, self.precision):
                drawn = self.method.as_normal(original[:, :, numbers].to(self.device)).cpu()
            self._seconds.append(time.perf_counter() - start)
            distinct, first = np.unique(numbers, return_index=True)  # a short clip repeats frames
            normal[:, :, distinct] = drawn[:, :, first]
        return original[0].transpose(0, 1), normal[0].transpose(0, 1)

    @torch.no_grad()
    def efficiency(self) -> dict[str, float | str]:
        """Of one generator on one sample, as in the paper's Table 2."""
        inputs, generator = self.method.inputs, self.method.generators.b
        sample = torch.zeros(1, inputs.channels, inputs.frames, inputs.size, inputs.size, device=self.device)
        with FlopCounterMode(display=False) as counter, hardware.autocast(self.device, self.precision):
            generator(sample)
        return {
            "parameters": sum(parameter.numel() for parameter in generator.parameters()),
            "operations": counter.get_total_flops(),
            "seconds": float(np.median(self._seconds)),
            "device": hardware.device_name(self.device),
            "precision": self.precision,
        }


def covering_samples(offsets: np.ndarray, length: int) -> Iterator[np.ndarray]:
    """Shifts of a sample's frame numbers that between them hold every frame of a cine."""
    waiting = np.ones(length, bool)
    while waiting.any():
        starts = waiting.argmax() - offsets
        numbers = starts[starts + offsets[-1] < length][0] + offsets
        waiting[numbers] = False
        yield numbers


def difference_map(original: Tensor, normal: Tensor) -> Tensor:
    """[T, H, W]. Smoothing before dropping the sign cancels speckle, which no generator redraws."""
    sigma = SMOOTHING * original.shape[-1]
    side = 2 * round(2.5 * sigma) + 1
    return gaussian_blur((normal - original).mean(1), [side, side], [sigma, sigma]).abs()
