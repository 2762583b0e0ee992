import csv

import numpy as np
import pytest
from echo_files import dicom, fan, fan_mask, save, speckle

import shards

pytestmark = pytest.mark.usefixtures("inline")


def cropped(frames, seed, side=112):
    return speckle(frames, side, side, seed) * fan_mask(side, side, (0, 0.5), 1, 0.75)


def square(frames, labelled, blank=0):
    masks = np.full((frames, 112, 112), blank, np.uint8)
    masks[labelled] = 0
    masks[labelled, 40:60, 50:70] = 2
    return masks


@pytest.fixture
def store(tmp_path):
    """Shard `src` with no options, and give each file's row, with its masks."""

    def run(**options):
        summary = shards.shard(tmp_path / "src", tmp_path / "data", size=112, **options)
        assert not summary.anonymous
        data = shards.Dataset(tmp_path / "data")
        files = {row["key"]: row["file"] for row in csv.DictReader((summary.private / "sources.csv").open())}
        return {
            files[row["key"]]: row | {"masks": data.masks(n)} for n, row in enumerate(data.table.to_pylist())
        }

    return run


def pick(row, names):
    return tuple(row[name] for name in names.split())


def test_echonet_dynamic(tmp_path, store):
    src = tmp_path / "src" / "EchoNet-Dynamic"
    for seed, name in enumerate(("0XA", "0XB")):
        save(src / "Videos" / f"{name}.avi", cropped(5, seed))
    save(
        src / "FileList.csv",
        "FileName,EF,ESV,EDV,FrameHeight,FrameWidth,FPS,NumberOfFrames,Split\n"
        "0XA,55.5,40,90,112,112,25,5,VAL\n0XB.avi,30,70,100,112,112,50,5,TEST\n0XGONE,1,1,1,112,112,50,5,TRAIN\n",
    )
    lines = ["FileName,X1,Y1,X2,Y2,Frame"]
    for frame, half in ((1, 5), (3, 10)):
        lines += [f"0XA.avi,55,5,55,100,{frame}"]  # the long axis
        lines += [f"0XA.avi,{55 - half},{y},{55 + half},{y},{frame}" for y in (30, 50, 70)]
    save(src / "VolumeTracings.csv", "\n".join(lines))
    rows = store()
    first, second = (rows[f"EchoNet-Dynamic/Videos/{name}.avi"] for name in ("0XA", "0XB"))
    assert pick(first, "ef esv edv split fps spacing ed_frame es_frame") == (
        55.5,
        40,
        90,
        "val",
        25,
        None,
        3,
        1,
    )
    expected = np.zeros((112, 112), np.uint8)
    expected[30:71, 45:66] = 1
    assert list(first["masks"]) == [1, 3]
    assert np.array_equal(first["masks"][3], expected)
    assert pick(second, "split masks ed_frame") == ("test", {}, None)


def test_echonet_pediatric(tmp_path, store):
    names = {"A4C": ["CR1-CRa-01", "CR2-CRb-01"], "PSAX": ["CR1-CRa-02"]}
    for view, videos in names.items():
        listed = ["FileName,EF,Sex,Age,Weight,Height,Split"]
        for name in videos:
            save(tmp_path / "src" / view / "Videos" / f"{name}.avi", cropped(4, int(name[2] + name[-1])))
            listed.append(f"{name}.avi,61,F,7,22.5,120,{9 if name < 'CR2' else 0}")
        save(tmp_path / "src" / view / "FileList.csv", "\n".join(listed))
        outline = "".join(f"{videos[0]}.avi,{x},{y},2\n" for x, y in ((40, 30), (60, 30), (60, 70), (40, 70)))
        tracings = f"FileName,X,Y,Frame\n{outline}{videos[0]}.avi,,,No Systolic\n"
        save(tmp_path / "src" / view / "VolumeTracings.csv", tracings)
    rows = store()
    apical, short = rows["A4C/Videos/CR1-CRa-01.avi"], rows["PSAX/Videos/CR1-CRa-02.avi"]
    assert pick(apical, "patient study split") == (short["patient"], short["study"], "test")
    assert pick(short, "view ef sex age fold") == ("PSAX", 61, "F", 7, 9)
    assert {frame: mask.sum() for frame, mask in short["masks"].items()} == {2: 21 * 41}
    assert rows["A4C/Videos/CR2-CRb-01.avi"]["split"] == "train"


def test_camus_nifti(tmp_path, store):
    for number, group in enumerate(("training", "validation", "testing"), 1):
        patient = f"patient{number:04d}"
        folder = tmp_path / "src" / "database_nifti" / patient
        for phase, frames in (("ED", 1), ("half_sequence", 4)):
            save(folder / f"{patient}_2CH_{phase}.nii.gz", cropped(frames, 10 * number + frames), (0.3, 0.3))
            save(folder / f"{patient}_2CH_{phase}_gt.nii.gz", square(frames, np.s_[:]))
        info = "ED: 4\nES: 1\nNbFrame: 4\nSex: F\nAge: 56\nImageQuality: Good\nEF: 54\nFrameRate: 48.4\n"
        save(folder / "Info_2CH.cfg", info)
        save(tmp_path / "src" / "database_split" / f"subgroup_{group}.txt", patient + "\n")
    rows = store()
    assert sorted(row["split"] for row in rows.values()) == ["test", "test", "train", "train", "val", "val"]
    clip = rows["database_nifti/patient0002/patient0002_2CH_half_sequence.nii.gz"]
    assert pick(clip, "split view ef quality fps ed_frame es_frame") == ("val", "A2C", 54, "Good", 48.4, 3, 0)
    assert clip["spacing"] == pytest.approx(0.3)
    assert np.array_equal(list(clip["masks"].values()), square(4, np.s_[:]))


def test_camus_metaimage_whose_test_patients_reuse_numbers(tmp_path, store):
    for seed, group in enumerate(("training", "testing")):
        folder = tmp_path / "src" / group / "patient0001"
        save(folder / "patient0001_4CH_ES.mhd", cropped(1, seed).repeat(2, axis=1), (0.308, 0.154))
        save(folder / "patient0001_4CH_ES_gt.mhd", square(1, 0).repeat(2, axis=1))
        save(folder / "Info_4CH.cfg", "ED: 1\nES: 18\nLVef: 63.2\n")
    rows = store()
    train, test = (rows[f"{group}/patient0001/patient0001_4CH_ES.mhd"] for group in ("training", "testing"))
    assert pick(train, "split ef phase spacing") == ("train", 63.2, "ES", 0.308)
    assert test["split"] == "test"
    assert test["patient"] != train["patient"]
    assert np.array_equal(train["masks"][0], square(1, 0)[0])


def test_cardiacnet_with_folders_for_files_and_a_case_under_both_labels(tmp_path, store):
    src = tmp_path / "src" / "CardiacNet-ASD"
    save(src / "ASD" / "1_image.nii.gz", cropped(6, 1))
    save(src / "ASD" / "1_label.nii.gz", square(6, [1, 4]))
    save(src / "Non-ASD" / "1_image.nii" / "same.nii", cropped(6, 2))
    save(src / "Non-ASD" / "1_label.nii" / "same.nii", square(6, [0]))
    save(src / "Non-ASD" / "2_image.nii" / "same.nii", cropped(6, 1))
    rows = store()
    assert {name: (row["asd"], list(row["masks"])) for name, row in rows.items()} == {
        "CardiacNet-ASD/ASD/1_image.nii.gz": (1, [1, 4]),
        "CardiacNet-ASD/Non-ASD/1_image.nii/same.nii": (0, [0]),
    }
    assert "2_image.nii/same.nii,asd,0," in (tmp_path / "data.private" / "conflicts.csv").read_text()


def test_mimic_takes_identity_from_the_path_and_labels_by_subject(tmp_path, store):
    names = [f"files/p10/p1000{p}/s9{s}/9{s}_0001.dcm" for p, s in ((1, 1), (1, 2), (2, 3))]
    for seed, name in enumerate(names):
        save(tmp_path / "src" / name, dicom(fan(seed=seed)))
    rows = store(labels=save(tmp_path / "table.csv", "subject_id,study_id,ef\n10001,92,35\n"), columns="ef")
    first, second, third = (rows[name] for name in names)
    assert first["patient"] == second["patient"] != third["patient"]
    assert first["study"] != second["study"]
    assert (first["ef"], second["ef"], third["ef"]) == (None, 35, None)


def test_tmed(tmp_path, store):
    names = ["labeled/12s1_0.png", "unlabeled/12s1_1.png", "unlabeled/13s2_0.png"]
    for seed, name in enumerate(names):
        save(tmp_path / "src" / name, cropped(1, seed))
    for fold, split in enumerate(("test", "train")):
        table = "query_key,view_label,diagnosis_label,diagnosis_classifier_split\n"
        table += f"12s1_0.png,PLAX,no_AS,{split}\n"
        save(tmp_path / "src" / f"DEV479/TMED2_fold{fold}_labeledpart.csv", table)
    rows = store()
    assert [pick(rows[name], "view diagnosis split") for name in names] == [
        ("PLAX", "no_AS", "test"),
        (None, None, "test"),
        (None, None, "train"),
    ]
