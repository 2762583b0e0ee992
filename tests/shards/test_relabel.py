"""`label`, and what `shard` does when a stored file or its mask changes."""

import shutil

import numpy as np
import pytest
from echo_files import save
from stored_data import assert_whole, read_files, read_rows, save_clip, save_table, use_fixed_key

import shards
from echo_pretrain.cli import main
from shards import UserError

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def src(tmp_path):
    for n in range(4):
        save_clip(tmp_path / f"src/IM{n}", n, f"P{n + 1}")
    return tmp_path / "src"


@pytest.fixture
def out(src, tmp_path):
    out = use_fixed_key(tmp_path / "data")
    rows = [(f"IM{n}", split, 50 + n) for n, split in enumerate(["test", "test", "train", "val"])]
    shards.shard(src, out, save_table(tmp_path / "t.csv", "file,split,ef", rows), "ef", size=16)
    return out


@pytest.fixture
def keys(out):
    return [row["key"] for _, row in sorted(read_rows(out).items())]


def read_column(out, name):
    return [row[name] for _, row in sorted(read_rows(out).items())]


def test_label_needs_no_archive_or_private_directory(src, out, keys, tmp_path, capsys):
    for directory in (src, out.with_suffix(".private")):
        directory.rename(f"{directory}.away")
    tars = {name: content for name, content in read_files(out).items() if name.endswith(".tar")}
    rows = [(keys[0].upper(), "35,5", "A4C"), (keys[1], "", "a4c"), ("0" * 24, 1, "A2C")]
    table = save_table(tmp_path / "t.csv", "Key,EF,view", rows)
    for _ in range(2):
        main(["label", str(out), "--labels", str(table), "--columns", "EF,view"])
    assert "2 of 3 rows match, and label 2 clips; 2 clips changed" in capsys.readouterr().out
    for directory in (src, out.with_suffix(".private")):
        shutil.move(f"{directory}.away", directory)
    assert read_column(out, "ef") == [35.5, None, 52, 53]
    assert read_column(out, "view") == ["A4C", "A4C", None, None]
    assert sorted(shards.Dataset(out, 1).table["ef"].to_pylist()) == [50, 51, 52, 53]
    assert tars.items() <= read_files(out).items()
    (src / "IM0").rename(src / "moved")
    summary = shards.shard(src, out)
    assert (summary.revision, summary.already_stored, summary.rejected) == (2, 4, {})


def test_label_pools_frames_and_skips_failed_predictions(out, keys, tmp_path):
    rows = [
        (keys[0], 0, "a", 0.6, 0.4, 30, ""),
        (keys[0], 1, "a", 0.6, 0.4, 40, ""),
        (keys[0], 2, "'=b", 1e-120, 1.0, 50, ""),
        (keys[1], 0, "'=b", 0.1, 0.9, 20, ""),
        (keys[2], "", "", "", "", "", "a still"),
    ]
    header = "key,frame,prediction_view,p_view_a,p_view_=b,prediction_ef,error"
    shards.label(out, save_table(tmp_path / "t.csv", header, rows), "view=prediction_view,ef=prediction_ef")
    assert read_column(out, "view") == ["=b", "=b", None, None]
    assert read_column(out, "ef") == [40, 20, 52, 53]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,x\nIM0,1\n", "no `key` column"),
        ("key,x\nabc,1\n", "0 of 1 rows match"),
        ("key,y\n{0},1\n", "no column 'x'"),
        ("key,x\n{0},1\n{0},2\n", "Lines 2 and 3 .* disagree"),
        ("key,x,split\n{0},1,train\n", "stored in test"),
        ("key,x,patient\n{0},1,{1}\n", "another patient"),
        ("key,x,mask\n{0},1,a.png\n", "Masks need the source files"),
        ("key,x\n{0},2021-03-01\n", "holds dates"),
        ("key,x,mrn\n{0},AB12345,AB12345\n", "holds identifiers"),
        ("key,x\n{0},1\n{1},2\n{2},>3\n", "mostly numbers"),
    ],
)
def test_label_error_changes_nothing(out, keys, tmp_path, content, message):
    files = read_files(out)
    with pytest.raises(UserError, match=message):
        shards.label(out, save(tmp_path / "t.csv", content.format(*keys)), "x")
    assert read_files(out) == files


@pytest.mark.parametrize("has_moved", [False, True])
@pytest.mark.parametrize("patient_id", ["P1", None])
def test_overwritten_file_replaces_its_clip_and_label(src, out, keys, tmp_path, has_moved, patient_id):
    src = src.rename(tmp_path / "moved") if has_moved else src
    old_video = shards.Dataset(out).video(shards.Dataset(out).table["key"].to_pylist().index(keys[0]))
    save_clip(src / "IM0", 9, patient_id)
    assert shards.shard(src, out).replaced == 1
    assert keys[0] not in read_column(out, "key")
    assert read_column(out, "ef") == [None, 51, 52, 53]
    assert read_column(out, "split") == ["test", "test", "train", "val"]
    assert_whole(out)
    old = shards.Dataset(out, 1)
    assert old.video(old.table["key"].to_pylist().index(keys[0])) == old_video
    assert shards.shard(src, out).revision == 2


def test_replaced_patient_keeps_their_split(src, out):
    save_clip(src / "IM0", 9, "P9")
    shards.shard(src, out, splits="1,0,0")
    save_clip(src / "IM4", 10, "P1")
    shards.shard(src, out, splits="1,0,0")
    assert read_column(out, "split") == ["train", "test", "train", "val", "test"]


def test_file_with_only_new_tags_keeps_its_labels_unless_relabeled(src, out, tmp_path):
    for n in range(2):
        save_clip(src / f"IM{n}", n, f"P{n + 1}", ImageComments="exported again")
    shards.shard(src, out, save(tmp_path / "t.csv", "file,ef\nIM1,20\n"), "ef")
    assert read_column(out, "ef") == [50, 20, 52, 53]
    assert_whole(out)


def test_unreadable_replacement_loses_nothing(src, out):
    save(src / "IM0", (src / "IM0").read_bytes()[:-99])
    assert shards.shard(src, out).rejected == {"truncated": 1}
    assert read_column(out, "ef") == [50, 51, 52, 53]


def test_reused_staging_directory_is_an_error_until_renamed(src, out, tmp_path):
    for n in range(4):
        save_clip(src / f"IM{n}", 10 + n, f"Q{n}")
    with pytest.raises(UserError, match=r"4 of the 4 files .* rename the directory"):
        shards.shard(src, out)
    assert shards.shard(src.rename(tmp_path / "second batch"), out).clips == 8


def test_tars_drop_duplicates_and_samples_with_old_masks(src, out, tmp_path):
    save_clip(src / "new", 9, "P1")
    save_clip(src / "new copy", 9, "P1")
    save(tmp_path / "mask.png", np.ones((1, 96, 128), np.uint8))
    shards.shard(src, out, save(tmp_path / "t.csv", "file,mask\nIM0,mask.png\n"))
    assert_whole(out)
    old = shards.Dataset(out, 1)
    assert [old.masks(row) for row in range(4)] == [{}] * 4
    assert sum(read_column(out, "mask_frames")) == 1
