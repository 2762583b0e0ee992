"""The reader, on fresh data and on a committed data set of each format."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
from tiny_data import noise_clips, write_dataset

import shards
from shards import DamagedClip, UserError
from shards.manifest import FORMAT
from shards.verification import find_damage

FORMAT_1 = Path(__file__).parent / "format-1"


@pytest.mark.parametrize("codec", ["jpeg", "h264"])
def test_format_1_opens_whole(codec):
    """Three synthetic patients from the phantom. Never make these again: later versions must read them."""
    data = shards.Dataset(FORMAT_1 / codec)
    expected = np.load(FORMAT_1 / "expected.npz")
    assert find_damage(data) == []
    assert data.table["split"].to_pylist() == ["test", "train", "val"]
    assert data.table["ef"].to_pylist() == expected["ef"].tolist()
    for row in range(3):
        assert np.abs(data.frames(row).astype(int) - expected["frames"][row]).mean() < 6
        assert np.array_equal(data.masks(row)[1], expected["masks"][row])
        assert data.times(row) == pytest.approx([0, 0.025, 0.05])


def test_format_2_opens_whole():
    """Synthetic: shard, replace a mask, label, remove a patient. Never make it again."""
    directory = FORMAT_1.with_name("format-2")
    expected = np.load(directory / "expected.npz")
    assert find_damage(shards.Dataset(directory / "data")) == []
    for revision, mask_count in [(1, 0), (4, 1)]:
        data = shards.Dataset(directory / "data", revision)
        rows = np.argsort(data.table["ef"])
        assert data.table["ef"].take(rows).to_pylist() == [51, 52, 53]
        assert sum(len(data.masks(row)) for row in rows) == mask_count
        assert (
            np.abs(np.stack([data.frames(row) for row in rows]) - expected["frames"].astype(int)).mean() < 6
        )
    assert len(shards.Dataset(directory / "data", 1).manifest.previous_fingerprints) == 1


def test_a_later_format_is_refused(tmp_path):
    manifest = shutil.copytree(FORMAT_1 / "jpeg", tmp_path / "data") / "manifest-00001.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": FORMAT + 1}))
    with pytest.raises(UserError, match="Upgrade"):
        shards.Dataset(tmp_path / "data")


def test_each_frame_is_a_whole_jpeg_and_damage_stays_with_its_frame(tmp_path):
    data = write_dataset(tmp_path, noise_clips(2))
    (packet,) = data.packets(1, [5])
    assert np.array_equal(simplejpeg.decode_jpeg(packet, "GRAY"), data.frames(1)[5])
    tar = tmp_path / data.manifest.shards[0].name
    tar.write_bytes(tar.read_bytes().replace(packet, packet[:-3] + b"bad"))
    assert len(data.frames(1, [4, 6])) == 2
    with pytest.raises(DamagedClip, match=r"clip000001 .* frame 5"):
        data.frames(1)


@pytest.mark.parametrize(
    ("where", "rows"),
    [
        ("view == a4c and ef >= 55", [1]),
        ("view in A2C,A4C", [0, 1, 2]),
        ("ef < 50 or view is missing", [0, 3]),
        ("view != A4C", [2]),
    ],
)
def test_filters(tmp_path, where, rows):
    labels = {"view": ["A4C", "A4C", "A2C", None], "ef": [40, 55, None, 70]}
    assert write_dataset(tmp_path, noise_clips(4, 1), labels=labels).select(where).tolist() == rows
