import subprocess
import sys

import numpy as np
import pandas as pd
import pydicom
import pytest
import SimpleITK as sitk

from echo_pretrain.cli import main
from shards.errors import UserError
from shards.phantom import VIEWS, write_archive


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("phantom"), patients=4, seed=5, workers=1).parent


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_table_lists_every_view_of_every_patient(archive):
    table = pd.read_csv(archive / "labels.csv")
    assert list(table) == ["file", "patient", "mask", "view", "ef", "asd", "dyssynchrony"]
    assert table.groupby("patient").view.agg(sorted).tolist() == [sorted(VIEWS)] * 4
    assert len(table.groupby(["asd", "dyssynchrony"])) == 4
    assert {archive / file for file in table.file} == set(archive.rglob("*.dcm"))


def test_stock_pydicom_reads_a_calibrated_cine_with_text_around_it(archive):
    row = pd.read_csv(archive / "labels.csv").iloc[0]
    dicom = pydicom.dcmread(archive / row.file)
    pixels, region = dicom.pixel_array, dicom.SequenceOfUltrasoundRegions[0]
    assert (dicom.Modality, dicom.PatientID) == ("US", row.patient)
    assert pixels.shape == (dicom.NumberOfFrames, dicom.Rows, dicom.Columns, 3)
    assert dicom.NumberOfFrames * dicom.FrameTime / 1000 > 60 / dicom.HeartRate
    assert 12 < region.PhysicalDeltaY * (region.RegionLocationMaxY1 - region.RegionLocationMinY0) < 28
    motion = pixels.std(axis=0)
    assert pixels[0, :16].max() > 180 and motion[:16].max() < 1
    assert motion[120:220, 150:250].mean() > 10


def test_ejection_fraction_agrees_with_the_masks(archive):
    for row in pd.read_csv(archive / "labels.csv").itertuples():
        masks = sitk.GetArrayFromImage(sitk.ReadImage(archive / row.mask))
        dicom = pydicom.dcmread(archive / row.file, stop_before_pixels=True)
        assert masks.shape == (dicom.NumberOfFrames, dicom.Rows, dicom.Columns)
        labelled = [mask for mask in masks if (mask != 255).any()]
        assert [set(np.unique(mask)) for mask in labelled] == [{0, 1, 2, 3}] * 2
        systole, diastole = sorted(method_of_discs(mask == 1) for mask in labelled)
        assert 100 * (1 - systole / diastole) == pytest.approx(row.ef, abs=4)


def method_of_discs(cavity):
    points = np.argwhere(cavity).astype(float)
    points -= points.mean(axis=0)
    along = points @ np.linalg.svd(points, full_matrices=False).Vh[0]
    areas, edges = np.histogram(along, bins=20)
    return (areas**2).sum() / (edges[1] - edges[0])


def test_bytes_depend_on_the_seed_and_not_on_the_workers(archive, tmp_path):
    write_archive(tmp_path, patients=4, seed=5, workers=2)
    assert contents(tmp_path) == contents(archive)


def test_an_earlier_phantom_is_replaced_and_other_files_stay(tmp_path):
    main(["phantom", str(tmp_path), "--patients", "1", "--seed", "1"])
    first = set(tmp_path.rglob("*.dcm"))
    (tmp_path / "notes.txt").write_text("mine")
    main(["phantom", str(tmp_path), "--patients", "1", "--seed", "2"])
    second = set(tmp_path.rglob("*.dcm"))
    assert len(second) == len(VIEWS) and not first & second
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_folder_of_other_files_is_refused_untouched(tmp_path):
    (tmp_path / "labels.csv").write_text("mine")
    for out in (tmp_path, tmp_path / "labels.csv"):
        with pytest.raises(UserError, match="new or empty folder"):
            write_archive(out, patients=1)
    assert list(contents(tmp_path).values()) == [b"mine"]


@pytest.mark.parametrize("bad", [{"patients": 0}, {"patients": 10**9}, {"seed": -1}, {"workers": 0}])
def test_bad_numbers_are_refused_before_writing(tmp_path, bad):
    with pytest.raises(UserError):
        write_archive(tmp_path / "out", **bad)
    assert not (tmp_path / "out").exists()


def test_imports_neither_torch_nor_the_trainer():
    code = "import sys, shards.phantom; sys.exit(bool({'torch', 'echo_pretrain'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
