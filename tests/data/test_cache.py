"""The cache, in front of a remote store that counts what is asked of it."""

import errno
import os
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from tiny_data import noise_clips, write_dataset

from echo_pretrain.data.config import DataConfig
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.loader import Loader, Share
from shards import Dataset
from shards.cache import ShardCache


@pytest.fixture
def remote(tmp_path):
    local = write_dataset(tmp_path / "data", noise_clips(160, frames=2, size=16), clips_per_shard=4)
    url = f"memory://{os.urandom(4).hex()}"
    fsspec.filesystem("memory").put(f"{local.folder}/", url, recursive=True)
    yield Dataset(url)
    fsspec.filesystem("memory").rm(url, recursive=True)


@pytest.fixture
def fetched(monkeypatch):
    sizes, cat_file = [], MemoryFileSystem.cat_file

    def counted(self, path, **options):
        data = cat_file(self, path, **options)
        sizes.append(len(data) * path.endswith(".tar"))
        return data

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counted)
    return sizes


def cached(cache):
    return {path.name for path in cache.folder.glob("*.tar")}


def fill(cache, dataset, *numbers):
    for shard in (dataset.manifest.shards[number] for number in numbers):
        cache.hold(dataset.folder, shard, wait=True)
        cache.await_arrival(shard)


def pixels(url, **settings):
    corpus = Corpus(DataConfig(path=str(url), size=16, frames=2, **settings), "clips")
    batches = Loader(corpus, torch.device("cpu")).batches(corpus.order("train", 2, 0), range(80), Share(2))
    return torch.cat([batch.pixels for batch in batches])


def test_a_shard_in_use_by_any_process_stays_and_the_bound_holds(remote, tmp_path, fetched):
    shards = remote.manifest.shards
    first, second = (ShardCache(str(tmp_path), 2 * shards[0].bytes) for _ in range(2))
    fill(first, remote, 0, 1)
    fill(second, remote, 1, 2)
    assert cached(first) == {first.path(shards[number]).name for number in (0, 1)}
    assert sum(fetched) == 2 * shards[0].bytes
    first.close()
    fill(second, remote, 3)
    assert cached(first) == {first.path(shards[number]).name for number in (1, 3)}
    assert first.folder.stat().st_mode & 0o777 == 0o700
    second.close()


def test_what_a_killed_download_left_is_fetched_again(remote, tmp_path):
    cache, shard = ShardCache(str(tmp_path), 10**9), remote.manifest.shards[0]
    cache.path(shard).with_suffix(".part").write_bytes(b"cut short")
    fill(cache, remote, 0)
    assert cache.path(shard).read_bytes() == (remote.folder / shard.name).read()
    cache.close()


def test_a_shard_that_fails_its_checksum_is_not_kept(remote, tmp_path, caplog):
    cache, file = ShardCache(str(tmp_path), 10**9), remote.folder / remote.manifest.shards[0].name
    file.write(file.read()[:-1] + b"!")
    fill(cache, remote, 0)
    assert [path.name for path in cache.folder.iterdir()] == ["lock"]
    assert f"{file} does not match its checksum" in caplog.text
    cache.close()


@pytest.mark.parametrize("cache_gb", [0, 1e-4, 1])
def test_no_cache_size_changes_a_batch(remote, tmp_path, cache_gb):
    assert torch.equal(
        pixels(remote.folder, cache_dir=str(tmp_path), cache_gb=cache_gb), pixels(tmp_path / "data")
    )
    assert sum(path.stat().st_size for path in tmp_path.glob("echo-pretrain-cache-*/*.tar")) <= cache_gb * 1e9


def test_a_warm_cache_needs_no_remote_bytes_and_a_spoilt_one_changes_nothing(remote, tmp_path, fetched):
    cache = ShardCache(str(tmp_path), 10**9)
    fill(cache, remote, *range(40))
    cache.close()
    fetched.clear()
    expected = pixels(remote.folder, cache_dir=str(tmp_path))
    assert sum(fetched) == 0
    for path in cache.folder.glob("*.tar"):
        path.write_bytes(bytes(path.stat().st_size))
    assert torch.equal(pixels(remote.folder, cache_dir=str(tmp_path)), expected)


def test_a_full_cache_disk_changes_nothing(remote, tmp_path, monkeypatch, caplog):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "rename", no_space)
    assert torch.equal(pixels(remote.folder, cache_dir=str(tmp_path)), pixels(tmp_path / "data"))
    assert "No space left" in caplog.text
