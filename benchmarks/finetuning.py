"""The packed encoder on whole frames, with a loss and fused AdamW, against timm's DenseNet-121."""

from collections.abc import Callable, Iterator

import timm
import torch
from torch.nn import functional as F

from benchmarks.harness import Row, race, versus
from benchmarks.steps import activation_megabytes, any_kernels, matrix_seconds
from echo_pretrain.engine import hardware
from echo_pretrain.kernels.backend import enable_triton, is_triton_available
from echo_pretrain.nets.packed_densenet import PackedDenseNet

PEER = "timm's, channels-last"
# Batch, side, channels and rounds. Tuning was done on the first.
CASES = [(8, 224, 1, 5), (5, 160, 3, 3), (80, 224, 1, 1)]


def rows() -> Iterator[Row]:
    device = hardware.default_device()
    hardware.tune(device)
    precision = hardware.choose_precision("auto", device)
    for number, (size, side, channels, rounds) in enumerate(CASES):
        pixels = torch.rand(size, channels, side, side, device=device)
        step, stock = (build_step(pixels, precision, packed) for packed in (True, False))
        ours, theirs = (timing.of(size) for timing in race(step, stock, rounds=rounds, warm_up=2))
        work = f"Fine-tuning step, {side} px{', colour' * (channels == 3)}, batch {size}, {precision}"
        yield versus(work, "images/s", ours, PEER, theirs, "1.5x")
        if not number:
            yield Row("Its activations", "MB", activation_megabytes(step), PEER, activation_megabytes(stock))
        if not number and device.type == "cpu":
            yield Row("Its matrix products alone", "images/s", size / matrix_seconds(step), PEER, theirs.rate)


def build_step(pixels: torch.Tensor, precision: str, packed: bool) -> Callable[[], None]:
    encoder = PackedDenseNet(timm.create_model("densenet121", in_chans=pixels.shape[1], num_classes=0))
    encoder.to(pixels.device, memory_format=torch.contiguous_format if packed else torch.channels_last)  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(encoder.parameters(), fused=True, capturable=pixels.is_cuda)
    truth = torch.arange(len(pixels), device=pixels.device)

    def step() -> None:
        with (
            hardware.autocast(pixels.device, precision),
            enable_triton(packed and is_triton_available(pixels.device)),
        ):
            features = encoder.stages(pixels, all_stages=False)[-1] if packed else encoder(pixels)
            loss = F.cross_entropy(features.mean((2, 3)), truth)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return step if packed else any_kernels()(step)
