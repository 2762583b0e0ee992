"""Write synthetic source files, and read a data set back by source file, for identity tests."""

import csv
import shutil
import tarfile
from functools import cache
from pathlib import Path

from echo_files import dicom, fan, save

import shards
from shards.verification import find_damage

LEAKY_FORMAT_1 = Path(__file__).parent / "shards" / "format-1-leaks"
KEY = "a key for tests, and for nothing else"


@cache
def make_pixels(seed):
    return fan(1, seed=seed)


def save_clip(path, seed, patient_id=None, study_uid=None, **tags):
    """A one-frame DICOM file. Files with one `seed` have equal pixels."""
    tags |= {"PatientID": patient_id, "StudyInstanceUID": study_uid}
    return save(path, dicom(make_pixels(seed), **{name: value for name, value in tags.items() if value}))


def save_table(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def use_fixed_key(out):
    save(out.with_suffix(".private") / "key", KEY)
    return out


def copy_leaky_format_1(directory):
    """Copy a data set that version 0.3.0 wrote. Patients 1002 and A1/B2 are in both train and test."""
    shutil.copytree(LEAKY_FORMAT_1, directory, dirs_exist_ok=True)
    (directory / "private").rename(directory / "data.private")  # git ignores that name
    return directory / "data"


def read_rows(out, revision=None, private=None):
    """Source file -> its row of the index."""
    with ((private or out.with_suffix(".private")) / "sources.csv").open(encoding="utf-8") as file:
        files = {row["key"]: row["file"] for row in csv.DictReader(file)}
    return {files[row["key"]]: row for row in shards.Dataset(out, revision).table.to_pylist()}


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def assert_tars_match_index(out):
    """What a stock reader finds under `SPLIT-*.tar` is exactly what the index lists."""
    samples = []
    for path in out.glob("*.tar"):
        with tarfile.open(path) as tar:
            keys = [name.removesuffix(".mp4") for name in tar.getnames() if name.endswith(".mp4")]
        samples += [(key, path.name.partition("-")[0]) for key in keys]
    rows = shards.Dataset(out).table.to_pylist()
    assert sorted(samples) == sorted((row["key"], row["split"]) for row in rows)


def assert_whole(out):
    faults = find_damage(shards.Dataset(out))
    assert not faults, faults
    assert_tars_match_index(out)
