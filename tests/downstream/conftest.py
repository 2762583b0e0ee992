import tempfile

import numpy as np
import pytest
from jobs import job, train
from tiny_data import noise_clips, write_dataset

SPLITS = ["train"] * 60 + ["val"] * 15 + ["test"] * 15


@pytest.fixture(autouse=True)
def _own_feature_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.getbasetemp()))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Synthetic clips of three frames, three to a patient, and an encoder pretrained on them.

    `side` says which half is dark, and `level` how bright the other is. Only frame 1 has a square, masked.
    """
    folder, random = tmp_path_factory.mktemp("downstream"), np.random.default_rng(0)
    levels, clips, masks = random.uniform(20, 150, 90), [], []
    for number, noise in enumerate(noise_clips(90, frames=3)):
        clip, mask = (noise // 8 + levels[number]).astype(np.uint8), np.zeros((32, 32), np.uint8)
        clip[:, :, 16 * (number // 3 % 2) :][:, :, :16] = 0
        top, left = random.integers(2, 18, 2)
        mask[top : top + 12, left : left + 12] = 7
        clip[1][mask > 0] = 255
        clips.append(clip)
        masks.append({1: mask})
    sides = np.array(["left", "right"] * 15).repeat(3)
    labels = {
        "side": sides,
        "level": levels,
        "bright": [None if n % 7 == 0 else int(level > 85) for n, level in enumerate(levels)],
        "hostile": np.where(sides == "left", "=1+1<script>", "_$\\frac$ 心"),
        "same": [1] * 90,
        "few": ["a", "b"] + [None] * 88,
    }
    options = {"patients": np.arange(90) // 3, "masks": masks, "spacing": 0.5, "clips_per_shard": 30}
    write_dataset(folder / "data", clips, splits=SPLITS, labels=labels, **options)
    train(job(folder / "run", folder / "data"))
    return folder
