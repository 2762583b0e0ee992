"""The start-up check of a fast path against its reference, on one batch."""

from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from echo_pretrain.data.batch import Batch
from echo_pretrain.engine import hardware
from echo_pretrain.kernels.backend import enable_triton
from echo_pretrain.methods.base import Method, backpropagate, prepare_batch
from shards.errors import UserError

# A faulty kernel gives relative errors near 1. Rounding can flip a ReLU or a nearest code, which moves
# gradients by a few percent, and must never stop a job.
TOLERANCE = 0.2
GRADIENT_QUANTILE = 0.9  # over the parameters: a bias before a norm has only rounding noise as its gradient
SAMPLE_COUNT = 4  # the fp32 reference needs many times the kernels' memory


class PathMismatchError(UserError):
    """A fast path ran, and gave a wrong result."""


class StepOutputs(NamedTuple):
    loss: Tensor
    features: Tensor
    gradients: dict[str, list[Tensor]]
    """Of each parameter, by group."""


def check_kernels(method: Method, precision: str, example: Batch) -> None:
    """Compile the Triton kernels that `method` uses, and compare them with PyTorch's operators in fp32."""
    method = deepcopy(method)
    with enable_triton() as operators:
        _compute_outputs(method, example, precision)
    if not operators:
        return
    for parameter in method.parameters():
        if parameter.ndim > 1 and not parameter.any():  # a zero head would leave the encoder no gradient
            torch.nn.init.normal_(parameter, std=0.02)
    masks = None if example.masks is None else example.masks[:SAMPLE_COUNT]
    batch = replace(
        example, pixels=example.pixels[:SAMPLE_COUNT], rows=example.rows[:SAMPLE_COUNT], masks=masks
    )
    expected = _compute_outputs(method, batch, "fp32")
    with enable_triton():
        check_outputs("the Triton kernels in fp32", _compute_outputs(method, batch, "fp32"), expected)
    if precision != "fp32":
        # In bf16, rounding alone changes most of a deep network's gradient, so only the outputs are compared.
        expected = expected._replace(gradients={})
        rounding = compute_errors(_compute_outputs(method, batch, precision), expected)
        with enable_triton():
            actual = _compute_outputs(method, batch, precision)
        check_outputs(f"the Triton kernels in {precision}", actual, expected, 3 * max(rounding.values()))


def check_outputs(path: str, actual: StepOutputs, expected: StepOutputs, allowance: float = 0) -> None:
    """Raise `PathMismatchError` for a relative error above `TOLERANCE + allowance`."""
    for name, error in compute_errors(actual, expected).items():
        if not error <= TOLERANCE + allowance:
            raise PathMismatchError(
                f"Start-up check failed for {path}: the relative error of the {name} is {error:.3g} "
                f"(tolerance {TOLERANCE + allowance:.3g}). Nothing was trained. Set train.compile=eager, "
                "and run `make gpu-check` on this machine."
            )


def compute_errors(actual: StepOutputs, expected: StepOutputs) -> dict[str, float]:
    """Relative errors, or 0 where the reference is not finite: the training loop reports that itself."""
    errors = {
        "loss": _compute_error([actual.loss], [expected.loss], min_norm=1),  # its terms may cancel
        "features": _compute_error([actual.features], [expected.features]),
    }
    for group, gradients in expected.gradients.items():
        errors[f"gradients of {group}"] = _compute_error(actual.gradients[group], gradients)
    return errors


def _compute_error(actual: list[Tensor], expected: list[Tensor], min_norm: float = 1e-12) -> float:
    norms = torch.stack([tensor.float().norm() for tensor in expected])
    if not norms.isfinite().all():
        return 0.0
    pairs = zip(actual, expected, strict=True)
    differences = torch.stack([(first.float() - second.float()).norm() for first, second in pairs])
    # Every large tensor must agree, and most of the small ones.
    large, small = (
        differences / (norms + floor * norms.norm()).clamp(min=min_norm) for floor in (0.05, 1e-4)
    )
    return float(large.max().maximum(small.quantile(GRADIENT_QUANTILE)))


def _compute_outputs(method: Method, batch: Batch, precision: str) -> StepOutputs:
    """One micro-batch without DeepSpeed, always with the same random numbers."""
    groups = method.groups()

    def optimize(group: str, *inputs: Any) -> dict[str, Tensor]:
        return backpropagate(groups[group], inputs)

    torch.manual_seed(0)
    method.zero_grad()
    batch = prepare_batch(method, replace(batch, random=deepcopy(batch.random)))
    with hardware.autocast(batch.pixels.device, precision):
        result = method.step(batch, optimize)
    gradients = {
        name: [parameter.grad for parameter in group.parameters() if parameter.grad is not None]
        for name, group in groups.items()
    }
    return StepOutputs(result.metrics["loss"].detach(), result.features.detach(), gradients)
