import logging
import shutil

import numpy as np
import pytest
import torch
from tiny_data import noise_clips, write_dataset

from echo_pretrain.data.config import DataConfig
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.loader import Loader, Share, evaluation_batches
from shards import Dataset
from shards.errors import UserError

CPU = torch.device("cpu")
WARPS = {"zoom": 0.2, "rotate": 10, "gain": 0.2}


def batches(reads, steps, share, batch=8, **settings):
    corpus = Corpus(DataConfig(**{"size": 32, "frames": 4, "window": 4} | settings), reads)
    return list(Loader(corpus, CPU).batches(corpus.order("train", batch, 0, describe=True), steps, share))


def levels(tmp_path, name, start, size=32, **options):
    """Six flat clips. Frame f of clip c has the grey level start + 16c + 2f."""
    clips = [np.arange(8)[:, None, None] * 2 + np.full((size, size), start + 16 * n) for n in range(6)]
    return write_dataset(tmp_path / name, [clip.astype(np.uint8) for clip in clips], **options)


@pytest.mark.parametrize("reads", ["frames", "clips"])
def test_any_number_of_ranks_sees_the_same_pixels_even_with_one_shard(tmp_path, reads):
    write_dataset(tmp_path, noise_clips(10), clips_per_shard=10)
    settings = {"path": str(tmp_path), "augment": WARPS}
    alone = batches(reads, range(5), Share(2), **settings)
    assert sorted(np.concatenate([batch.rows for batch in alone])) == sorted([*range(10)] * 4)
    for rank in range(4):
        resumed = batches(reads, range(2, 5), Share(2, rank, 4), **settings)
        for batch, expected in zip(resumed, alone[8 + rank :: 4], strict=True):
            assert torch.equal(batch.pixels, expected.pixels)
            assert batch.random.random() == expected.random.random()


def test_draws_come_from_each_part_of_the_right_clip(tmp_path):
    path = str(levels(tmp_path, "a", 0).folder)
    found = batches("frames", range(6), Share(8), path=path, draws=8)
    greys = torch.cat([batch.pixels.mean((1, 2, 3)) for batch in found]).mul(255).round()
    assert sorted(greys.tolist()) == list(range(0, 96, 2))
    assert (greys // 16).tolist() == np.concatenate([batch.rows for batch in found]).tolist()


def test_data_sets_of_other_sizes_and_codecs_mix(tmp_path):
    dark, bright = levels(tmp_path, "a", 0), levels(tmp_path, "b", 128, size=48, codec="h264")
    mix = [{"path": str(dark.folder), "weight": 3}, {"path": str(bright.folder)}]
    for batch in batches("clips", range(3), Share(8), mix=mix):
        greys = batch.pixels.mean((1, 2, 3, 4)).mul(255).numpy()
        assert (greys // 16 % 8).tolist() == batch.rows.tolist()
        assert (greys > 128).sum() == 2


def test_pairs_follow_rules_and_leave_out_stills_and_other_splits(tmp_path, caplog):
    clips = [*noise_clips(6), *noise_clips(1, frames=1)]
    splits = ["train"] * 5 + ["test", "train"]
    ef = write_dataset(tmp_path, clips, splits=splits, labels={"ef": [60, 52, 30, None, 55, 61, 62]}).column(
        "ef"
    )
    with caplog.at_level(logging.INFO, "echo_pretrain"):
        found = batches(
            "pairs", range(2), Share(4), path=str(tmp_path), domain="ef", normal=">=55", abnormal="<=50"
        )
    values = ef.take(np.concatenate([batch.rows for batch in found])).to_pylist()
    assert (set(values[::2]), set(values[1::2])) == ({55, 60}, {30})
    assert "1 stills are left out" in caplog.text


@pytest.mark.parametrize(
    ("reads", "settings", "message"),
    [
        ("frames", {"where": "asd > 5"}, "passes `asd > 5`"),
        ("pairs", {}, "data.domain=asd"),
        ("pairs", {"domain": "asd", "abnormal": ">1"}, "no abnormal clips"),
        ("pairs", {"domain": "asd", "abnormal": ">=0"}, "fit both"),
        ("pairs", {"domain": "asdd"}, "Did you mean 'asd'"),
    ],
)
def test_an_empty_selection_is_explained(small_data, reads, settings, message):
    with pytest.raises(UserError, match=message):
        batches(reads, range(1), Share(2), path=str(small_data), **settings)


def test_a_video_method_refuses_stills(tmp_path):
    write_dataset(tmp_path, noise_clips(3, frames=1))
    with pytest.raises(UserError, match="only stills"):
        batches("clips", range(1), Share(2), path=str(tmp_path))


def test_a_damaged_clip_is_replaced_alike_on_any_ranks_and_named(small_data, tmp_path, caplog):
    dataset = Dataset(shutil.copytree(small_data, tmp_path / "data"))
    address = dataset.index.address(5)
    with (tmp_path / "data" / dataset.manifest.shards[address.shard].name).open("r+b") as tar:
        tar.seek(address.json_offset)
        tar.write(b"!")
    sound = np.concatenate(
        [batch.rows for batch in batches("frames", range(3), Share(4), path=str(small_data))]
    )
    alone = batches("frames", range(3), Share(4), path=str(dataset.folder))
    shared = [batches("frames", range(3), Share(4, rank, 2), path=str(dataset.folder)) for rank in range(2)]
    rows = np.concatenate([batch.rows for batch in alone])
    assert sound[rows != sound].tolist() == [5]
    assert sum(batch.damaged for batch in alone) == 1
    assert rows.tolist() == [
        row for step in zip(*shared, strict=True) for batch in step for row in batch.rows
    ]
    assert "clip000005" in caplog.text
    with pytest.raises(UserError, match="clip000005"):
        list(evaluation_batches(dataset, np.arange(8), DataConfig(path="-", size=32), False, CPU, 4))


def test_chunk_length_changes_no_batch(small_data, tmp_path, monkeypatch):
    damaged = shutil.copytree(small_data, tmp_path / "damaged")
    next(damaged.glob("train-*.tar")).unlink()
    mix = [{"path": str(damaged), "weight": 9}, {"path": str(levels(tmp_path, "other", 0, size=48).folder)}]
    settings = {"mix": mix, "augment": WARPS, "decoder": "torchvision"}
    chunked = batches("frames", range(3, 23), Share(2, 1, 2), **settings)
    monkeypatch.setattr("echo_pretrain.data.loader.CHUNK_FRAMES", 1)
    single = batches("frames", range(3, 23), Share(2, 1, 2), **settings)
    assert sum(batch.damaged for batch in single) > 0
    for batch, expected in zip(chunked, single, strict=True):
        assert torch.equal(batch.pixels, expected.pixels)
        assert (batch.rows.tolist(), batch.damaged) == (expected.rows.tolist(), expected.damaged)


def test_read_error_is_raised_at_its_own_micro_batch(tmp_path):
    dataset = write_dataset(tmp_path, noise_clips(12), clips_per_shard=1)
    intact = batches("frames", range(6), Share(2), batch=2, path=str(tmp_path))
    unreadable = tmp_path / dataset.manifest.shards[intact[3].rows[1]].name
    unreadable.unlink()
    unreadable.mkdir()
    corpus = Corpus(DataConfig(path=str(tmp_path), size=32), "frames")
    loaded = Loader(corpus, CPU).batches(corpus.order("train", 2, 0), range(6), Share(2))
    for expected in intact[:3]:
        assert torch.equal(next(loaded).pixels, expected.pixels)
    with pytest.raises(UserError, match="Cannot read"):
        next(loaded)
