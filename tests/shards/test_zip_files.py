import zipfile

import numpy as np
import pytest
from echo_files import dicom, fan, save

from shards import Dataset, prepare, shard

pytestmark = pytest.mark.usefixtures("inline")


@pytest.mark.parametrize("source", ["archive", "archive/site [1]/Study.ZIP"])
def test_the_members_of_a_zip_are_stored_and_labeled_like_other_files(tmp_path, source):
    files = [save(tmp_path / "a", dicom(fan(seed=1))), save(tmp_path / "b.mhd", fan(seed=2))]
    path = save(tmp_path / "archive" / "site [1]" / "Study.ZIP", b"")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(files[0], "STUDY1/IM0001")
        for name in ("b.mhd", "b.raw"):
            archive.write(tmp_path / name, f"STUDY1/{name}")
        archive.writestr("notes.txt", "nothing")
    save(tmp_path / "archive" / "cut.zip", path.read_bytes()[:500])
    labels = save(tmp_path / "labels.csv", "file,grade\nSTUDY1/IM0001,0\nb.mhd,1\n")
    summary = shard(tmp_path / source, tmp_path / "data", labels, "grade", workers=1)
    assert summary.rejected == ({"unreadable": 1} if source == "archive" else {})
    dataset = Dataset(tmp_path / "data")
    for grade, file in enumerate(files):
        (row,) = dataset.select(f"grade == {grade}")
        assert np.abs(dataset.frames(row).astype(int) - prepare(file).frames).mean() < 1
    assert shard(tmp_path / source, tmp_path / "data", workers=1).already_stored == 2
