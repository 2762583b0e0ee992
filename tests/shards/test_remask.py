"""`remask`, on data sets whose first version was stored without text detection."""

import numpy as np
import pytest
from echo_files import burn, dicom, fan, rgb, save

import shards.preparation
from shards import Dataset, UserError, shard
from shards.ingest import remask as remask_module
from shards.ingest.remask import remask
from shards.sector import Sector
from shards.summary import Watcher
from shards.verification import find_damage

pytestmark = pytest.mark.usefixtures("inline")

SHAPE = (192, 256)
IDENTITY = ["key", "patient", "study", "split", "anonymous", "identity_hashes", "grade"]


def keep_whole_frame(clip, cropped):
    whole = np.full(clip.grey[0].shape, 255, np.uint8)
    return Sector(whole, whole, whole, "b-mode", False)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Four clips with a name on the tissue and a mask, and one page of text. All are stored whole."""
    archive = tmp_path / "archive"
    lines = ["file,grade,split,mask"]
    mask = np.zeros((1, *SHAPE), np.uint8)
    mask[0, 60:100, 110:150] = 1
    save(archive / "mask.png", mask)
    for index, split in enumerate(["train", "train", "val", "test"]):
        pixels = rgb(fan(1, *SHAPE, seed=index))
        burn(pixels, "DOE, JANE", (92, 115))
        save(archive / f"clip-{index}.dcm", dicom(pixels, PatientID=f"10{index}7"))
        lines.append(f"clip-{index}.dcm,{index},{split},mask.png")
    page = np.full((1, *SHAPE, 3), 235, np.uint8)
    burn(page, "Name: DOE, JANE   MRN 00482913\n" * 9, (5, 5), colour=(0, 0, 0))
    save(archive / "page.png", page)
    save(tmp_path / "labels.csv", "\n".join([*lines, "page.png,9,train,"]))
    with monkeypatch.context() as patch:
        patch.setattr(shards.preparation, "find_sector", keep_whole_frame)
        shard(archive, tmp_path / "data", tmp_path / "labels.csv", "grade", workers=1)
    return archive, Dataset(tmp_path / "data")


def list_identities(dataset):
    return sorted(dataset.table.select(IDENTITY).to_pylist(), key=lambda row: row["grade"])


def test_pixels_are_masked_again_and_everything_else_is_kept(stored, tmp_path):
    archive, old = stored
    old_frames = old.frames(0)
    summary = remask(archive, old.folder.path, workers=1)
    new = Dataset(old.folder.path)
    assert (summary.remasked_count, summary.dropped.total(), new.revision) == (4, 1, 2)
    assert list_identities(new) == list_identities(old)[:4]
    assert not find_damage(new, Watcher())
    assert np.array_equal(old.frames(0), old_frames)
    assert min(new.table["redacted_fraction"].to_pylist()) > 0.03
    assert len(list((tmp_path / "data").glob("*.tar"))) == len(new.manifest.shards)

    shard(archive, tmp_path / "fresh", tmp_path / "labels.csv", "grade", workers=1)
    fresh = Dataset(tmp_path / "fresh")
    for grade in range(4):
        (row,), (fresh_row,) = (dataset.select(f"grade == {grade}") for dataset in (new, fresh))
        assert np.array_equal(new.frames(row), fresh.frames(fresh_row))
        assert np.array_equal(new.masks(row)[0], fresh.masks(fresh_row)[0])

    assert remask(archive, old.folder.path, workers=1).revision == 2
    assert shard(archive, old.folder.path, workers=1).already_stored == 4


def test_a_clip_without_its_file_is_left_and_a_moved_file_is_found(stored):
    archive, old = stored
    (archive / "clip-0.dcm").unlink()
    (archive / "clip-1.dcm").rename(archive / "moved.dcm")
    summary = remask(archive, old.folder.path, workers=1)
    new = Dataset(old.folder.path)
    assert (summary.remasked_count, summary.unchanged) == (3, {"not in the archive": 1})
    assert not find_damage(new, Watcher())
    assert np.array_equal(*(dataset.frames(dataset.select("grade == 0")[0]) for dataset in (old, new)))


def test_another_archive_is_refused(stored, tmp_path):
    save(tmp_path / "other" / "a.dcm", dicom(fan()))
    with pytest.raises(UserError, match="holds none of the stored clips"):
        remask(tmp_path / "other", stored[1].folder.path, workers=1)


def test_an_interrupted_job_resumes_without_encoding_again(stored, monkeypatch):
    archive, old = stored

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(remask_module, "publish_table", interrupt)
        remask(archive, old.folder.path, workers=1)
    assert Dataset(old.folder.path).revision == 1
    monkeypatch.setattr(shards.preparation, "find_sector", interrupt)
    assert remask(archive, old.folder.path, workers=1).remasked_count == 4
    new = Dataset(old.folder.path)
    assert all(new.table["redaction_mask"].to_pylist())
    assert not find_damage(new, Watcher())
