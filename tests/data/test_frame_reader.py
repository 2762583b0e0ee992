import os
import shutil

import numpy as np
import psutil
import pytest
from tiny_data import noise_clips, write_dataset

from shards import Dataset
from shards.frame_reader import read_frames


def read_clips(dataset, rows, frames):
    """Each clip's JPEGs from the bulk reader, or None for a clip that it did not read."""
    data, lengths = read_frames(dataset, np.array(rows), np.array(frames))
    files = iter(np.split(data, lengths.cumsum()[:-1]))
    clips = [[next(files).tobytes() for _ in numbers] for numbers in frames]
    return [clip if any(clip) else None for clip in clips]


@pytest.mark.parametrize("seed", range(5))
def test_bulk_read_equals_single_clip_reads(small_data, seed):
    dataset = Dataset(small_data)
    random = np.random.default_rng(seed)
    rows = random.integers(len(dataset), size=random.choice([1, 7, 600]))
    frames = random.integers(8, size=(len(rows), random.integers(1, 5)))
    assert read_clips(dataset, rows, frames) == list(map(dataset.packets, rows, frames))


@pytest.mark.parametrize("damage", ["json", "frame", "truncated", "missing"])
def test_only_the_damaged_clip_is_left_unread(small_data, tmp_path, damage):
    dataset = Dataset(shutil.copytree(small_data, tmp_path / "data"))
    expected = [dataset.packets(0, [1, 2]), None, dataset.packets(8, [1, 2])]
    address = dataset.index.address(5)
    path = tmp_path / "data" / dataset.manifest.shards[address.shard].name
    content = bytearray(path.read_bytes())
    frame_offset = content.index(dataset.packets(5, [2])[0])
    if damage == "missing":
        path.unlink()
    elif damage == "truncated":
        os.truncate(path, frame_offset + 20)
    else:
        content[address.json_offset + 10 if damage == "json" else frame_offset + 20] ^= 1
        path.write_bytes(content)
    assert read_clips(dataset, [0, 5, 8], [[1, 2]] * 3) == expected


def test_addresses_across_row_groups_equal_the_index_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("shards.index.ROW_GROUP", 3)
    dataset = write_dataset(tmp_path, noise_clips(10))
    rows = np.random.default_rng(0).integers(10, size=30)
    expected = dataset.table.select(["shard", "json_offset", "json_bytes", "json_crc32"]).take(rows)
    assert dataset.index.get_addresses(rows).tolist() == list(expected.to_pydict().values())
    with pytest.raises(IndexError, match="row 10"):
        dataset.index.get_addresses(np.array([2, 10]))


def test_path_with_newline_and_non_ascii_characters(tmp_path):
    dataset = write_dataset(tmp_path / "心 é\n'", noise_clips(1))
    assert read_clips(dataset, [0], [[3]]) == [dataset.packets(0, [3])]


def test_killed_worker_leaves_one_request_unread_and_is_replaced(small_data, caplog):
    dataset = Dataset(small_data)
    expected = read_clips(dataset, [0], [[0]])
    for child in psutil.Process().children():
        if any(word.endswith("frame_worker.py") for word in child.cmdline()):
            child.kill()
    assert read_clips(dataset, [0], [[0]]) == [None]
    assert "reader process failed" in caplog.text
    assert read_clips(dataset, [0], [[0]]) == expected == [dataset.packets(0, [0])]
