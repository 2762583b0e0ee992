import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from echo_files import save
from s3_server import s3  # noqa: F401
from stored_data import (
    assert_tars_match_index,
    assert_whole,
    copy_leaky_format_1,
    read_files,
    read_rows,
    save_clip,
    use_fixed_key,
)

import shards
from echo_pretrain.cli import main
from shards import UserError
from shards.location import Location
from shards.manifest import revisions
from shards.verification import find_damage

pytestmark = pytest.mark.usefixtures("inline")

WITHDRAWN = {"withdrawn-a", "withdrawn-b", "withdrawn-alias"}

# Runs `remove` in forks, each of which is killed just before its Nth change to a file, for N = 0, 1, ...
KILL_SCRIPT = """
import itertools, os, shutil, signal, sys
import pyarrow, shards, shards.ingest.removal

pyarrow.array([0])
start, out = sys.argv[1:]
for change_count in itertools.count():
    directory = shutil.copytree(start, f"{out}/{change_count}")
    if pid := os.fork():
        status = os.waitpid(pid, 0)[1]
        assert status in (0, signal.SIGKILL)
        if status == 0:
            break
        continue
    remaining = itertools.count(change_count, -1)
    def kill_at_change(event, _):
        if event in ("os.rename", "os.remove") and next(remaining) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(kill_at_change)
    shards.remove(f"{directory}/data", "70041")
    os._exit(0)
"""


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def out(src, tmp_path):
    """Three revisions. The second supersedes a tar, and the third adds a clip under another ID."""
    out = use_fixed_key(tmp_path / "start/data")
    save_clip(src / "withdrawn-a", 0, "0070041", "1.2.826.0.1", PatientName="Zebulon^Quixote")
    save_clip(src / "withdrawn-b", 1, "0070041")
    save_clip(src / "withdrawn-copy", 1)
    for n in range(3):
        save_clip(src / f"other{n}", 2 + n, f"P{n + 1}")
    table = save(
        tmp_path / "t.csv", "patient,split,ef\n70041,train,31\nP1,train,50\nP2,train,55\nP3,test,60\n"
    )
    shards.shard(src, out, table, "ef", size=16)
    save(tmp_path / "mask.png", np.ones((1, 96, 128), np.uint8))
    shards.shard(src, out, save(tmp_path / "t.csv", "file,mask\nother0,mask.png\nwithdrawn-a,mask.png\n"))
    save_clip(src / "withdrawn-alias", 5, "TRAUMA9", "1.2.826.0.1")
    shards.shard(src, out)
    return out


def read_clips(url, revision):
    """Key -> everything stored about the clip, except where it lies."""
    data = shards.Dataset(url, revision)
    rows = data.table.drop_columns(["shard", "json_offset", "video_offset"]).to_pylist()
    return {row["key"]: (row, data.video(i), str(data.masks(i))) for i, row in enumerate(rows)}


def read_history(out):
    return [read_clips(out, revision) for revision in revisions(read_files(out))]


def without_keys(clips, keys):
    return {key: clip for key, clip in clips.items() if key not in keys}


def test_person_leaves_every_revision_tar_and_private_file(out, capsys):
    before = read_history(out)
    rows = [row for name, row in read_rows(out).items() if name in WITHDRAWN]
    keys = {row["key"] for row in rows}
    main(["remove", str(out), "--patient", "70041.0"])
    assert "Removed 1 patients and their 3 clips" in capsys.readouterr().out
    assert read_history(out) == [without_keys(clips, keys) for clips in [*before, before[-1]]]
    assert_whole(out)
    assert len(list(out.glob("index-*"))) == 4
    stored = b"".join([*read_files(out).values(), *read_files(out.with_suffix(".private")).values()])
    values = [row[name] for row in rows for name in ("key", "patient", "pixel_hash", "content_hash")]
    for value in [*values, "withdrawn", "Zebulon", "0070041", "TRAUMA9"]:
        assert value.encode() not in stored
    assert not any(before[-1][key][1] in stored for key in keys)


@pytest.mark.parametrize("scenario", ["same private directory", "key only", "new data set"])
def test_later_shard_does_not_bring_them_back(src, out, tmp_path, scenario):
    shards.remove(out, ["trauma-9"])
    save_clip(src / "new study", 6, "70041")
    save_clip(src / "anonymous copy", 0)
    save_clip(src / "same study", 7, "X5", "1.2.826.0.1")
    save_clip(src / "other3", 8, "P4")
    private = out.with_suffix(".private")
    if scenario == "key only":
        private = use_fixed_key(tmp_path / "copy").with_suffix(".private")
    elif scenario == "new data set":
        out = tmp_path / "new"
    summary = shards.shard(src, out, size=32 if scenario == "new data set" else None, private=private)
    assert summary.skipped == {"removed patient": 7}
    assert set(read_rows(out, private=private)) == {f"other{n}" for n in range(4)}
    assert_whole(out)
    save_clip(tmp_path / "later/linked through a skipped file", 9, "X5")
    assert shards.shard(tmp_path / "later", out, private=private).stored == 0


def test_unknown_id_dry_run_and_repeat_change_nothing(out, tmp_path):
    files = read_files(out)
    with pytest.raises(UserError, match="'70042', so nothing was removed"):
        shards.remove(out, ["70041", "70042"])
    with pytest.raises(UserError, match="this data set's key"):
        shards.remove(out, "70041", tmp_path / "elsewhere")
    assert "Would remove 2 patients and their 4 clips" in str(
        shards.remove(out, ["70041", "P3"], dry_run=True)
    )
    assert read_files(out) == files
    shards.remove(out, read_rows(out)["withdrawn-b"]["patient"])
    files = read_files(out)
    assert "already removed" in str(shards.remove(out, "70041"))
    assert read_files(out) == files


def test_removing_everyone_leaves_an_empty_data_set_that_can_grow(src, out):
    shards.remove(out, ["70041", "P1", "P2", "P3"])
    assert len(shards.Dataset(out).select(split="train")) == 0
    assert not list(out.glob("*.tar*"))
    assert_whole(out)
    save_clip(src / "new", 9, "P9")
    assert shards.shard(src, out).clips == 1


def test_kill_at_any_write_loses_nothing_else(src, out, tmp_path):
    keys = {row["key"] for name, row in read_rows(out).items() if name in WITHDRAWN}
    expected = [without_keys(clips, keys) for clips in read_history(out)]
    subprocess.run(
        [sys.executable, "-c", KILL_SCRIPT, out.parent, tmp_path / "killed"], check=True, timeout=300
    )
    shards.remove(out, "70041")
    killed = sorted((tmp_path / "killed").iterdir(), key=lambda path: int(path.name))
    assert len(killed) > 20
    with pytest.raises(UserError, match="same `remove` command"):
        shards.shard(src, shutil.copytree(killed[5], tmp_path / "interrupted") / "data")
    for directory in killed:
        data = directory / "data"
        assert [without_keys(clips, keys) for clips in read_history(data)][:3] == expected, directory
        shards.remove(data, "70041")
        assert read_history(data) == [*expected, expected[-1]], directory
        assert_whole(data)
        assert read_files(directory / "data.private") == read_files(out.with_suffix(".private")), directory
        assert not any(key.encode() in content for key in keys for content in read_files(data).values())


@pytest.mark.parametrize("has_catalogue", [True, False])
def test_format_1_loses_both_spellings_and_unlisted_copies(tmp_path, has_catalogue):
    out = copy_leaky_format_1(tmp_path)
    before = read_rows(out)
    data = shards.Dataset(out)
    videos = {name: data.video(row) for row, name in enumerate(before)}
    for catalogue in [] if has_catalogue else out.with_suffix(".private").glob("catalogue-*"):
        catalogue.unlink()
    shards.remove(out, ["1001", "1002"])
    removed = {"0.png", "copy.png", "1.png", "a.png"}
    assert set(read_rows(out)) == before.keys() - removed
    stored = b"".join(read_files(out).values())
    assert {name for name, video in videos.items() if video not in stored} == removed & before.keys()
    assert_tars_match_index(out)
    archive = tmp_path / "archive"
    assert shards.shard(archive / "first", out, archive / "first.csv").skipped == {"removed patient": 3}


# An overwritten manifest has been seen to revert on SeaweedFS after a successful read of its new content.
SOAK_ONLY = pytest.mark.skipif(not os.environ.get("SOAK"), reason="run by `make soak`")


@pytest.mark.parametrize("store", ["memory", pytest.param("s3", marks=SOAK_ONLY)])
def test_label_and_remove_on_an_object_store(out, tmp_path, store, request):
    url = request.getfixturevalue("s3").url() if store == "s3" else f"memory://{tmp_path.name}"
    for name, content in read_files(out).items():
        (Location(url) / name).write(content)
    rows = read_rows(out)
    shards.label(url, save(tmp_path / "t.csv", f"key,view\n{rows['other0']['key']},a4c\n"), "view")
    save_clip(tmp_path / "src/other1", 20, "P2")
    shards.shard(tmp_path / "src", url, private=out.with_suffix(".private"))
    shards.remove(url, "70041", out.with_suffix(".private"))
    assert find_damage(shards.Dataset(url)) == []
    assert set(read_clips(url, 1)) == {rows[f"other{n}"]["key"] for n in range(3)}
    assert shards.Dataset(url).table["view"].drop_null().to_pylist() == ["a4c"]
