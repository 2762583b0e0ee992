"""Pretrain echocardiography models at cluster scale."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from echo_pretrain.engine.encoder_file import Encoder


def load_encoder(run: str | os.PathLike[str]) -> Encoder:
    """The trained encoder of a run folder or an `encoder.safetensors` file, in evaluation mode.

    It maps pixels in 0..1, [B, C, H, W] or [B, C, T, H, W], to a feature map with the same axes.
    """
    # Imported here so that commands that need no torch start without it.
    from echo_pretrain.engine.encoder_file import load

    return load(os.fspath(run))
