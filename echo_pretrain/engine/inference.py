"""A forward pass for evaluation, on the Triton kernels once they have matched PyTorch for that network."""

import logging
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from echo_pretrain.engine import hardware
from echo_pretrain.kernels.backend import enable_triton, is_triton_available

log = logging.getLogger(__name__)

TOLERANCES = {"fp32": 1e-3, "bf16": 0.2}  # of the relative error
SAMPLE_COUNT = 2

_uses_kernels: WeakKeyDictionary[nn.Module, dict[str, bool]] = WeakKeyDictionary()


@torch.no_grad()
def run_inference(network: nn.Module, precision: str, pixels: Tensor, *arguments: Any) -> Tensor:
    """`network(pixels, *arguments)` under autocast."""
    decisions = _uses_kernels.setdefault(network, {})
    with hardware.autocast(pixels.device, precision):
        if precision not in decisions:
            decisions[precision] = is_triton_available(pixels.device) and _check_kernels(
                lambda: network(pixels[:SAMPLE_COUNT], *arguments).float(), TOLERANCES[precision]
            )
        with enable_triton(decisions[precision]):
            return network(pixels, *arguments)


def _check_kernels(forward: Callable[[], Tensor], tolerance: float) -> bool:
    expected = forward()
    try:
        with enable_triton():
            error = float((forward() - expected).norm() / expected.norm().clamp(min=1e-12))
        if error <= tolerance:
            return True
        cause = f"their relative error is {error:.3g} (tolerance {tolerance})"
    except Exception as failure:
        cause = f"{type(failure).__name__}: {failure}"
    log.warning("The slower PyTorch operators are used in place of the Triton kernels: %s", cause)
    return False
