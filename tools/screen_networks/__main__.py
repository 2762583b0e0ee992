"""`python -m tools.screen_networks layout|overlays OUTPUT.onnx`: train one network, on one core."""

from pathlib import Path
from typing import Literal

import cv2
import cyclopts
import numpy as np
import torch
from safetensors.torch import load_file

from tools.screen_networks import networks, patches, screens
from tools.screen_networks.training import train_network

# The network, its batches, its loss and its batch size.
RECIPES = {
    "layout": (networks.build_layout_network, screens.generate_batches, networks.compute_layout_loss, 12),
    "overlays": (networks.build_overlay_network, patches.generate_batches, networks.compute_overlay_loss, 24),
}


def train_and_export(
    name: Literal["layout", "overlays"],
    output: Path,
    *,
    steps: int = 20_000,
    learning_rate: float = 0.01,
    seed: int = 0,
    initial_weights: Path | None = None,
) -> None:
    """Train on synthetic pictures, and write OUTPUT with a `.safetensors` checkpoint beside it.

    Args:
        initial_weights: A checkpoint to continue from. Give another `seed` to get new pictures.
    """
    build_network, generate_batches, compute_loss, batch_size = RECIPES[name]
    torch.manual_seed(seed)
    network = build_network()
    if initial_weights:
        network.load_state_dict(load_file(initial_weights))
    batches = generate_batches(np.random.default_rng(seed), batch_size)
    example = torch.from_numpy(next(batches)[0][:1])
    checkpoint = output.with_suffix(".safetensors")
    train_network(network, batches, compute_loss, steps, learning_rate, checkpoint)  # type: ignore[arg-type]
    networks.export_onnx(network, example, output)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    cv2.setNumThreads(1)
    cyclopts.run(train_and_export)
