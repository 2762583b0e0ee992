"""The page of `reconstruct`: for each file, a video of the input, its "normal" and their difference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from torch import Tensor
from torch.nn import functional as F

from echo_pretrain.report.page import render
from shards.codecs import encode

PANEL = 256
FULL_SCALE = 0.25  # of the grey range; fixed, so that files can be compared
HEAT = "inferno"


def side_by_side(
    original: Tensor, normal: Tensor, difference: Tensor, times: Sequence[float] | None
) -> bytes:
    """An MP4 of two clips [T, C, H, W], and of their difference [T, H, W] laid over the first."""
    palette = torch.from_numpy(colormaps[HEAT](np.arange(256))[:, :3]).float()
    level = (difference / FULL_SCALE).clamp(0, 1)
    heat = palette[(level * 255).long()].permute(0, 3, 1, 2)
    grey, drawn = (frames.expand(-1, 3, -1, -1) for frames in (original, normal))
    panels = (grey, drawn, (grey / 2).lerp(heat, level[:, None]))
    enlarged = [
        F.interpolate((panel * 255).round().byte(), (PANEL, PANEL), mode="bilinear") for panel in panels
    ]
    return encode(torch.cat(enlarged, 3).permute(0, 2, 3, 1).numpy(), times, "h264")[0]


def page(result: dict[str, Any], videos: Sequence[bytes]) -> str:
    """`result` is what metrics.json holds."""
    stops = np.linspace(0, 1, 9)
    colours = colormaps[HEAT](stops)[:, :3] * stops[:, None] * 255
    return render(
        "reconstructions.html",
        title="Reconstructions",
        result=result,
        clips=zip(result["clips"], videos, strict=True),
        gradient=", ".join("rgb({:.0f} {:.0f} {:.0f})".format(*colour) for colour in colours),
        full_scale=FULL_SCALE,
    )
