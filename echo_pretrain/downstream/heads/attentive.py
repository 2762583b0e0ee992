"""Learned queries each take a weighted mean of the tokens, and a linear layer reads those means."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.downstream.heads.linear import Arrays
from echo_pretrain.downstream.targets import Label

QUERIES = 8
BATCH = 64
RATES = (1e-3, 1e-2)
DECAYS = (0.01, 1.0)
FEWEST_STEPS, MOST_EPOCHS = 512, 20


def fits(features: np.ndarray, label: Label, values: np.ndarray) -> Iterator[tuple[dict, Arrays]]:
    """Each doubling of the steps is a candidate, which stops training where validation says."""
    scaling = {"centre": np.nanmean(features, (0, 1)), "scale": np.nanstd(features, (0, 1)) + 1e-6}
    tokens, present = _standardised(features, scaling)
    truth = torch.from_numpy(label.expected((values - label.mean) / label.spread)).float()
    loss = F.cross_entropy if label.classes else F.mse_loss
    steps = max(FEWEST_STEPS, MOST_EPOCHS * len(values) // BATCH)
    for rate, decay in product(RATES, DECAYS):
        random = torch.Generator().manual_seed(0)
        weights = _first_weights(tokens, bool(present.all()), label, random)
        optimiser = torch.optim.AdamW(weights.values(), rate, weight_decay=decay, fused=True)
        for step in range(1, steps + 1):
            batch = torch.randint(len(tokens), (BATCH,), generator=random)
            loss(_outputs(tokens[batch], present[batch], weights), truth[batch]).backward()
            optimiser.step()
            optimiser.zero_grad()
            if step == steps or (step >= 32 and step.bit_count() == 1):
                arrays = {name: value.detach().numpy().copy() for name, value in weights.items()}
                yield {"rate": rate, "decay": decay, "steps": step}, scaling | arrays


def apply(features: np.ndarray, label: Label, settings: dict, arrays: Arrays) -> np.ndarray:
    weights = {name: torch.tensor(array) for name, array in arrays.items()}
    outputs = _outputs(*_standardised(features, arrays), weights)
    return (outputs.softmax(1) if label.classes else outputs * label.spread + label.mean).numpy()


def _first_weights(tokens: Tensor, placed: bool, label: Label, random: torch.Generator) -> dict[str, Tensor]:
    _, count, width = tokens.shape
    weights = {
        "queries": torch.randn(width, QUERIES, generator=random),
        "weight": torch.zeros(label.outputs, QUERIES * width),
        "bias": torch.zeros(label.outputs),
    }
    if placed:  # a study's clips, which alone come padded, have no places
        weights["places"] = torch.randn(count, QUERIES, generator=random)
    return {name: value.requires_grad_() for name, value in weights.items()}


def _standardised(features: np.ndarray, arrays: Arrays) -> tuple[Tensor, Tensor]:
    tokens = torch.from_numpy((features - arrays["centre"]) / arrays["scale"])
    present = ~tokens[..., :1].isnan()
    return tokens.nan_to_num_(), present


def _outputs(tokens: Tensor, present: Tensor, weights: dict[str, Tensor]) -> Tensor:
    scores = tokens @ weights["queries"] / tokens.shape[2] ** 0.5 + weights.get("places", 0)
    means = scores.masked_fill(~present, -torch.inf).softmax(1).mT @ tokens  # [B, queries, D]
    return F.linear(means.flatten(1) / means[0].numel() ** 0.25, weights["weight"], weights["bias"])
