import json
from pathlib import Path

import numpy as np
import pytest
from echo_files import save, write_archive
from PIL import Image
from tiny_data import noise_clips, write_dataset

import shards
from echo_pretrain.cli import main
from shards.verification import find_damage


@pytest.fixture
def data(tmp_path):
    return write_dataset(
        tmp_path / "data",
        noise_clips(20, frames=3),
        patients=[number // 2 for number in range(20)],
        splits=["train"] * 12 + ["val"] * 4 + ["test"] * 4,
        labels={"view": ["a", "b", "b", None] * 5, "ef": list(range(40, 60))},
        masks={1: np.eye(32, dtype=np.uint8)},
    )


def test_shard_prints_the_match_and_a_summary_that_names_no_file(tmp_path, capsys, inline):
    src = write_archive(tmp_path / "src", patients=3)
    save(src / "Jane Doe.dcm", b"")
    table = save(tmp_path / "t.csv", "patient,ef\n7,50\n")
    main(
        ["shard", str(src), str(tmp_path / "data"), "--labels", str(table), "--columns", "ef", "--size", "32"]
    )
    printed = capsys.readouterr()
    assert "1 of 1 rows match, and label 2 of 7 files" in printed.err
    assert "Stored 6 files" in printed.out
    assert "Rejected 1 (empty file: 1)" in printed.out
    assert "Jane" not in printed.out + printed.err


def test_a_sample_stores_nothing_and_projects_the_size(tmp_path, capsys, inline):
    from shards.trial import try_sample

    src = write_archive(tmp_path / "src", patients=10)
    main(["shard", str(src), str(tmp_path / "data"), "--sample", "9"])
    assert "Tried 9 files" in capsys.readouterr().out
    assert not (tmp_path / "data").exists()
    assert len(list((tmp_path / "data.private/sample").iterdir())) == 2
    trial, summary = try_sample(4, src, tmp_path / "data"), shards.shard(src, tmp_path / "data")
    assert trial.files == summary.clips
    assert trial.bytes == pytest.approx(summary.bytes, rel=0.15)


def test_inspect_counts_by_split_and_label(data, capsys, tmp_path):
    main(["inspect", data.folder.path, "--json"])
    counts = json.loads(capsys.readouterr().out)
    assert (counts["clips"], counts["frames"], counts["splits"]["val"]["patients"]) == (20, 60, 2)
    assert counts["labels"]["view"]["values"]["b"] == {"all": 10, "train": 6, "val": 2, "test": 2}
    assert counts["labels"]["ef"]["range"]["mean"]["test"] == 57.5
    main(["inspect", data.folder.path, "--where", "view == a", "--sheet", str(tmp_path / "a.png")])
    assert ["clips", "5", "3", "1", "1"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert Image.open(tmp_path / "a.png").width // 224 == 5


@pytest.mark.parametrize("member", ["json", "mp4", "png"])
def test_verify_names_the_shard_and_the_clip(data, capsys, member):
    main(["verify", data.folder.path])
    assert "is whole" in capsys.readouterr().out
    tar = Path(data.folder.path, "train-001-000001.tar")
    content = bytearray(tar.read_bytes())
    content[content.index(f"clip000005.{member}".encode()) + 530] ^= 1
    tar.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        main(["verify", data.folder.path])
    assert capsys.readouterr().out.splitlines() == [
        f"{tar.name}: clip clip000005 fails the checksum of its {member}",
        f"{tar.name}: fails its checksum",
    ]


def test_verify_finds_missing_and_cut_files(data):
    folder = Path(data.folder.path)
    (folder / "val-001-000000.tar").unlink()
    cut = folder / "test-001-000000.tar"
    cut.write_bytes(cut.read_bytes()[: data.table["json_offset"][-1].as_py() - 512])  # between members
    damage = find_damage(data)
    assert damage[0] == "val-001-000000.tar: missing"
    assert damage[1].startswith(f"{cut.name}: clip clip000019 has no json")
    with (folder / "index-00001.parquet").open("r+b") as index:
        index.write(b"PAR1 damage")
    assert find_damage(data) == ["index-00001.parquet: fails its checksum"]


def test_verify_finds_a_patient_or_a_clip_in_two_splits(tmp_path):
    data = write_dataset(tmp_path / "data", noise_clips(1) * 2, patients="p", splits=["train", "test"])
    patient, pixels = find_damage(data)
    assert patient == "index: patient p is in more than one split"
    assert pixels.endswith("are listed more than once")


def test_verify_passes_shards_whose_clips_have_all_been_stored_anew(tmp_path, capsys, inline):
    src = write_archive(tmp_path / "src", patients=1, clips=1)
    shards.shard(src, tmp_path / "data", size=16)
    save(tmp_path / "mask.nii", np.ones((4, 96, 128), np.uint8))
    shards.shard(src, tmp_path / "data", save(tmp_path / "t.csv", "file,mask\nIM0,mask.nii\n"))
    main(["verify", str(tmp_path / "data")])
    assert "is whole: 1 clips in 1 shards" in capsys.readouterr().out
