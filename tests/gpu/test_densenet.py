"""The DenseNet's compiled kernels at the shipped sizes, against the PyTorch path in float64."""

import os

import pytest
import torch
from densenet_cases import (
    build_densenet,
    compute_reference,
    compute_results,
    compute_with_kernels,
    draw_visible_patches,
)

from echo_pretrain.engine import hardware

pytestmark = pytest.mark.skipif(not os.environ.get("GPU_CHECK"), reason="run by `make gpu-check`")

DENSENET_121 = (32, (6, 12, 24, 16))
SMALL_DENSENET = (16, (4, 6, 8))


def compute_error(actual, expected):
    actual, expected = (
        torch.cat([t.detach().double().flatten() for t in side]) for side in (actual, expected)
    )
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("network", "channels", "size", "mode"),
    [
        (DENSENET_121, 1, 224, "patches"),
        (DENSENET_121, 1, 224, "stages"),
        (DENSENET_121, 1, 224, "evaluation"),
        (SMALL_DENSENET, 3, 112, "patches"),
        (SMALL_DENSENET, 3, 150, "stages"),
    ],
)
def test_kernels_match_float64_and_are_deterministic(network, channels, size, mode):
    device = hardware.default_device()
    hardware.tune(device)
    encoder = build_densenet(*network, channels).to(device).train(mode != "evaluation")
    pixels = torch.rand(9, channels, size, size, device=device)
    visible = draw_visible_patches(9, 49, 12).to(device)

    def encode(net, pixels):
        return [net.patches(pixels, visible, size // 7)] if mode == "patches" else net.stages(pixels)

    def encode_bf16(net, pixels):
        with hardware.autocast(device, "bf16"):
            return encode(net, pixels)

    with torch.set_grad_enabled(mode != "evaluation"):
        expected = compute_reference(encoder, pixels, encode)
        output_count = 1 if mode == "patches" else len(network[1]) + 1
        parts = [slice(output_count)] + [slice(output_count, None)] * (mode != "evaluation")
        # In fp32, flipped ReLUs dominate the gradient's error. bf16 is held to the PyTorch path's error.
        for function, tolerances in ((encode, (1e-4, 2e-2)), (encode_bf16, (0, 0))):
            actual = compute_with_kernels(encoder, pixels, function)
            assert all(map(torch.equal, actual, compute_with_kernels(encoder, pixels, function)))
            pytorch = compute_results(encoder, pixels, function)
            for part, tolerance in zip(parts, tolerances, strict=False):
                errors = [compute_error(results[part], expected[part]) for results in (actual, pytorch)]
                print(f"{function.__name__}, {part}: Triton {errors[0]:.1e}, PyTorch {errors[1]:.1e}")
                assert errors[0] < max(tolerance, 1.5 * errors[1])
