"""The training loop of both networks."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn

WARMUP_STEPS = 60
DECAY_FRACTION = 0.6  # of the steps
CHECKPOINT_EVERY = 250


def train_network(
    network: nn.Module,
    batches: Iterator[list[np.ndarray]],
    compute_loss: Callable[..., Tensor],
    step_count: int,
    learning_rate: float,
    checkpoint: Path,
) -> None:
    """Each batch is the input, then the labels that `compute_loss` takes after the logits."""
    network.to(memory_format=torch.channels_last).train()
    # Muon needs far fewer steps than Adam here, but takes only matrices. These share the filters' memory.
    filters = [weight for weight in network.parameters() if weight.ndim == 4 and weight.shape[3] > 1]
    matrices = [nn.Parameter(_view_as_matrix(weight.detach())) for weight in filters]
    others = [weight for weight in network.parameters() if all(weight is not other for other in filters)]
    optimizers = [
        _Float32Muon(matrices, learning_rate),
        torch.optim.AdamW(others, lr=0.4 * learning_rate, weight_decay=0, fused=True),
    ]

    def get_rate_factor(step: int) -> float:
        return min((step + 1) / WARMUP_STEPS, 1, (step_count - step) / (DECAY_FRACTION * step_count))

    schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, get_rate_factor) for optimizer in optimizers]
    losses = []
    for step, batch in enumerate(islice(batches, step_count), 1):
        planes, *labels = map(torch.from_numpy, batch)
        loss = compute_loss(network(planes.contiguous(memory_format=torch.channels_last)), *labels)
        network.zero_grad()
        loss.backward()
        for matrix, weight in zip(matrices, filters, strict=True):
            assert weight.grad is not None
            matrix.grad = _view_as_matrix(weight.grad)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        losses.append(loss.item())
        if step % CHECKPOINT_EVERY == 0 or step == step_count:
            print(f"step {step}: loss {np.mean(losses[-CHECKPOINT_EVERY:]):.4f}", flush=True)
            save_file({name: value.contiguous() for name, value in network.state_dict().items()}, checkpoint)


def _view_as_matrix(filters: Tensor) -> Tensor:
    return filters.permute(0, 2, 3, 1).view(len(filters), -1)


class _Float32Muon(torch.optim.Optimizer):
    """torch.optim.Muon always orthogonalizes in bfloat16, which most CPUs emulate slowly."""

    def __init__(self, matrices: list[nn.Parameter], learning_rate: float) -> None:
        super().__init__(matrices, {"lr": learning_rate})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        learning_rate = self.param_groups[0]["lr"]
        for matrix in self.param_groups[0]["params"]:
            momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
            update = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95)
            update /= update.norm() + 1e-12
            for _ in range(5):  # Newton-Schulz iteration
                gram = update @ update.T
                update = 3.4445 * update + (2.0315 * gram @ gram - 4.775 * gram) @ update
            matrix.mul_(1 - 0.02 * learning_rate).sub_(update, alpha=learning_rate)
