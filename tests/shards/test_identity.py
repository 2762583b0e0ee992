"""One person has one split, whatever links their clips."""

from collections import Counter

import networkx
import numpy as np
import pytest
from echo_files import burn, dicom, fan, rgb, save
from stored_data import (
    assert_tars_match_index,
    assert_whole,
    copy_leaky_format_1,
    make_pixels,
    read_files,
    read_rows,
    save_clip,
    save_table,
    use_fixed_key,
)

import shards
from echo_pretrain.cli import main
from shards import UserError
from shards.ingest.graph import group_nodes
from shards.labels.identifiers import normalize_id
from shards.verification import find_damage

pytestmark = pytest.mark.usefixtures("inline")

EVEN = "1,1,1"  # makes unlinked clips likely to land in different splits


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def out(tmp_path):
    return use_fixed_key(tmp_path / "data")


def assert_people(out, expected_count):
    """Files are named `PERSON-SUFFIX`. Each person has one patient hash and one split."""
    assert_whole(out)
    people = {(name.split("-")[0], row["patient"], row["split"]) for name, row in read_rows(out).items()}
    assert len(people) == len({patient for _, patient, _ in people}) == expected_count
    assert len({split for *_, split in people}) > 1


@pytest.mark.parametrize(
    "spellings",
    [
        [
            "1001",
            "001001",
            "1001.0",
            "1001,00",
            "1,001",
            "1.001",
            "1 001",
            "'001001",
            '="001001"',
            "1.001E+03",
        ],
        ["1001", " 1001 ", "\uff11\uff10\uff10\uff11", "001001.0", "1,001.00"],
        ["MRN-007", "mrn7", "Mrn 007", "MRN_0007"],
        ["123-45-678", "12345678", "0012345678"],
    ],
)
def test_spellings_of_one_id_are_equal(spellings):
    assert len(set(map(normalize_id, spellings))) == 1


def test_different_ids_stay_different():
    ids = [
        "1-11",
        "11-1",
        "111",
        "1110",
        "1.1",
        "1.10",
        "a01b2",
        "a1b02",
        "P111",
        "1.2.3.11.12",
        "1.2.3.111.2",
    ]
    assert len(set(map(normalize_id, ids))) == len(ids)


def test_components_match_networkx():
    rng = np.random.default_rng(0)
    for _ in range(50):
        nodes = [rng.integers(0, 60, rng.integers(0, 4)).tolist() for _ in range(40)]
        graph = networkx.empty_graph(len(nodes))
        graph.add_edges_from((index, f"link {link}") for index, links in enumerate(nodes) for link in links)
        components = [sorted(part & set(range(40))) for part in networkx.connected_components(graph)]
        assert group_nodes(nodes) == sorted(components)


@pytest.mark.parametrize("has_catalogue", [True, False])
def test_append_with_stripped_zeros_keeps_the_split(tmp_path, out, has_catalogue):
    for batch, spelling in enumerate(["00{}", "{}"]):
        rows = [(f"{n}-{batch}.png", spelling.format(1001 + n)) for n in range(8)]
        for n, (name, _) in enumerate(rows):
            save(tmp_path / f"src{batch}" / name, make_pixels(8 * batch + n))
        table = save_table(tmp_path / "t.csv", "file,patient", rows)
        shards.shard(tmp_path / f"src{batch}", out, table, size=16, splits=[EVEN, "0,0,1"][batch])
        for catalogue in [] if has_catalogue else out.with_suffix(".private").glob("catalogue-*"):
            catalogue.unlink()
    assert_people(out, 8)


def test_float_id_in_table_links_to_unlisted_tag(src, out):
    for n in range(8):
        save(src / f"{n}-listed.png", make_pixels(n))
        save_clip(src / f"{n}-unlisted", 8 + n, str(1001 + n))
    rows = [(f"{n}-listed.png", f"{1001 + n}.0") for n in range(8)]
    shards.shard(src, out, save_table(src / "t.csv", "file,patient", rows), size=16, splits=EVEN)
    assert_people(out, 8)


@pytest.mark.parametrize("link", ["study", "pixels", "both"])
@pytest.mark.parametrize("is_append", [False, True])
def test_study_exported_under_two_ids_is_one_person(src, out, link, is_append):
    for export in "ab":
        for n in range(6):
            uid = f"1.2.826.0.{n}" if link != "pixels" else None
            save_clip(src / f"{n}-{export}-own", n + 6 * (export == "b"), f"{export}{n}", uid)
            if link != "study":
                save_clip(src / f"{n}-{export}-shared", 12 + n, f"{export}{n}", uid)
        if is_append or export == "b":
            shards.shard(src, out, size=16, splits=EVEN)
    assert_people(out, 6)
    data = shards.Dataset(out)
    for row, name in enumerate(read_rows(out)):
        assert np.abs(data.frames(row).astype(int) - shards.prepare(src / name, 16).frames).mean() < 6
    files = read_files(out)
    shards.shard(src, out)
    assert read_files(out) == files


def test_link_through_a_dropped_duplicate_is_remembered(tmp_path, out):
    save_clip(tmp_path / "first/a", 0, "A1")
    save_clip(tmp_path / "first/b", 0, "B2")
    shards.shard(tmp_path / "first", out, size=16, splits="0,0,1")
    for seed, patient_id in enumerate(["A1", "B2"], 1):
        save_clip(tmp_path / "second" / patient_id, seed, patient_id)
    shards.shard(tmp_path / "second", out, splits="1,0,0")
    assert [row["split"] for row in read_rows(out).values()] == ["test"] * 3


def test_exam_codes_with_a_repeated_tag_are_one_person(src, out):
    for n in range(16):
        save_clip(src / f"{n // 2}-{n}", n, f"MRN{n // 2}", f"1.2.826.0.{n}")
    table = save_table(src / "t.csv", "file,subject", [(f"{n // 2}-{n}", f"E{n}") for n in range(16)])
    shards.shard(src, out, table, size=16, splits=EVEN)
    assert_people(out, 8)


def test_every_patient_column_links(src, out):
    for n in range(12):
        save(src / f"{n // 2}-{n}.png", make_pixels(n))
    rows = [(f"{n // 2}-{n}.png", f"E{n}", f"S{n // 2}") for n in range(12)]
    shards.shard(src, out, save_table(src / "t.csv", "file,patient_id,mrn", rows), size=16, splits=EVEN)
    assert_people(out, 6)


def test_layout_id_still_links_when_a_table_renames_the_patient(src, out):
    for seed, name in enumerate(["50_0001.dcm", "50_0002.dcm"]):
        save_clip(src / "p10/p1000/s50" / name, seed)
    shards.shard(src, out, save(src / "t.csv", "file,patient,split\n50_0001.dcm,S1,test\n"), size=16)
    assert [row["split"] for row in read_rows(out).values()] == ["test", "test"]


def test_dropping_a_patient_under_a_copied_key_moves_nobody(src, tmp_path):
    for n in range(32):
        save_clip(src / str(n), n, f"P{n + 1}")
    shards.shard(src, tmp_path / "all", size=16)
    expected = {name: (row["patient"], row["split"]) for name, row in read_rows(tmp_path / "all").items()}
    assert Counter(split for _, split in expected.values()) == {"train": 22, "val": 5, "test": 5}
    save(tmp_path / "fewer.private/key", (tmp_path / "all.private/key").read_bytes())
    dropped = min(expected, key=expected.get)
    (src / dropped).unlink()
    del expected[dropped]
    shards.shard(src, tmp_path / "fewer", size=16)
    actual = {name: (row["patient"], row["split"]) for name, row in read_rows(tmp_path / "fewer").items()}
    assert actual == expected


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"seed": 1, "patient_id": "0041"}, "the patient ID '0*41'"),
        ({"seed": 1, "patient_id": "B2", "study_uid": "1.2.826.0.1"}, "the study UID '1.2.826.0.1'"),
        ({"seed": 0, "patient_id": "B2"}, r"equal pixels \([\da-f]{32}\)"),
    ],
)
@pytest.mark.parametrize("is_append", [False, True])
def test_link_that_contradicts_a_given_split_is_an_error(src, out, second, cause, is_append):
    save_clip(src / "a", 0, "41", "1.2.826.0.1")
    table = save(src / "t.csv", "file,split\na,train\nb,test\n")
    if is_append:
        shards.shard(src, out, table, size=16)
    save_clip(src / "b", **second)
    with pytest.raises(UserError, match=f"puts b in test, but a .*train, .* linked by {cause}"):
        shards.shard(src, out, table, size=16)
    if is_append:
        assert_whole(out)
    assert len(list(out.glob("*.tar"))) == is_append


def test_bridge_between_stored_splits_is_an_error(src, out):
    save_clip(src / "a", 0, "A1", "1.2.826.0.1")
    save_clip(src / "b", 1, "B2")
    shards.shard(src, out, save(src / "t.csv", "file,split\na,train\nb,test\n"), size=16)
    files = read_files(out)
    save_clip(src / "bridge", 2, "B2", "1.2.826.0.1")
    with pytest.raises(UserError, match=r"b is stored in test and a is stored in train.*'B2' and the study"):
        shards.shard(src, out)
    assert read_files(out) == files


def test_shards_of_a_refused_job_do_not_overwrite_a_later_jobs(src, out):
    save_clip(src / "a", 0, "A1")
    save_clip(src / "b", 0, "B2")
    table = save(src / "t.csv", "file,split\na,train\nb,test\n")
    with pytest.raises(UserError, match="equal pixels"):
        shards.shard(src, out, table, size=16)
    save_clip(src / "b", 1, "B2")
    shards.shard(src, out, table, size=16)
    assert_whole(out)
    assert not list(out.glob("*.superseded"))


def test_false_pixel_link_can_be_declared_without_encoding_again(src, out, monkeypatch):
    for name, seed, patient_id in [("a", 0, "A1"), ("logo-a", 2, "A1"), ("b", 1, "B2"), ("logo-b", 2, "B2")]:
        save_clip(src / name, seed, patient_id)
    table = save(src / "t.csv", "patient,split\nA1,train\nB2,test\n")
    with pytest.raises(UserError, match="equal pixels") as error:
        shards.shard(src, out, table, size=16)
    monkeypatch.setattr("shards.writer.make_sample", None)
    pixel_hash = str(error.value).partition("(")[2][:32]
    assert shards.shard(src, out, table, size=16, placeholder_ids=pixel_hash).clips == 3
    assert_whole(out)
    assert shards.shard(src, out, table).revision == 1


@pytest.mark.parametrize("field", ["patient_id", "study_uid"])
def test_placeholder_that_joins_everyone_is_an_error_until_declared(src, out, field):
    value = {"patient_id": "12345", "study_uid": "1.2.3.4.5"}[field]
    for n in range(8):
        save_clip(src / f"{n}-clip", n, **{field: value})
    table = save_table(src / "t.csv", "file,patient", [(f"{n}-clip", f"S{n}") for n in range(8)])
    with pytest.raises(UserError, match=f"8 clips with [89] patient IDs .* '{value}' .* --placeholder-ids"):
        shards.shard(src, out, table, size=16)
    assert not out.exists()
    main(["shard", str(src), str(out), f"--labels={table}", "--size=16", f"--placeholder-ids={value}"])
    assert_people(out, 8)
    assert shards.shard(src, out, table).revision == 1


def test_id_with_many_patient_names_is_an_error_until_trusted(src, out):
    for n in range(6):
        save_clip(src / str(n), n, "ECHO1", PatientName=f"Name{n}^Given")
    with pytest.raises(UserError, match=r"6 patient names .* 'ECHO1'"):
        shards.shard(src, out, size=16)
    shards.shard(src, out, size=16, trusted_ids="echo1")
    assert len({row["patient"] for row in read_rows(out).values()}) == 1


def test_fingerprints_ignore_size_and_surrounding_text(tmp_path):
    screens = [rgb(fan(4, 240, 320)), rgb(fan(4, 240, 320)), rgb(fan(4, 240, 320, seed=1))]
    burn(screens[1], "Synthetic Name", (4, 4))
    rows = []
    for index, size in [(0, 16), (0, 32), (1, 16), (2, 16)]:
        file = save(tmp_path / f"src{index}/clip", dicom(screens[index]))
        shards.shard(file, tmp_path / f"data{len(rows)}", size=size)
        rows += shards.Dataset(tmp_path / f"data{len(rows)}").table.to_pylist()
    assert [row["content_hash"] == rows[0]["content_hash"] for row in rows] == [True, True, False, False]
    assert [row["region_hash"] == rows[0]["region_hash"] for row in rows] == [True, True, True, False]


def test_verify_names_the_leaks_of_format_1(tmp_path, capsys):
    out = copy_leaky_format_1(tmp_path)
    rows = read_rows(out)
    with pytest.raises(SystemExit, match="2"):
        main(["verify", str(out)])
    output = capsys.readouterr()
    assert "2 people in more than one split" in output.err
    for train_file, test_file in [("1.png", "a.png"), ("b.dcm", "c.dcm")]:
        (line,) = (line for line in output.out.splitlines() if rows[train_file]["patient"] in line)
        assert f"{rows[test_file]['patient']} in test" in line
    out.with_suffix(".private").rename(tmp_path / "elsewhere")
    main(["verify", str(out)])
    assert "upgrade DATA --private DIR" in capsys.readouterr().out
    main(["upgrade", str(out), "--private", str(tmp_path / "elsewhere")])
    assert len(find_damage(shards.Dataset(out))) == 2
    assert_tars_match_index(out)


def test_format_1_keeps_its_hashes_and_splits_when_appended_to(tmp_path):
    out = copy_leaky_format_1(tmp_path)
    archive = tmp_path / "archive"
    before = read_rows(out)
    pixels = shards.Dataset(out).frames(0)
    fingerprint = shards.Dataset(out).fingerprint
    for part in ("first", "second"):
        assert shards.shard(archive / part, out, archive / f"{part}.csv", "y").stored == 0
    save_clip(tmp_path / "third/leaked", 30, "1002")
    save_clip(tmp_path / "third/held-out", 31, "1008")
    shards.shard(tmp_path / "third", out)
    after = read_rows(out)
    for name in ("key", "patient", "study", "split", "pixel_hash", "y"):
        assert {file: after[file][name] for file in before} == {file: before[file][name] for file in before}
    assert (after["leaked"]["split"], after["held-out"]["split"]) == ("train", "test")
    assert after["held-out"]["patient"] == before["7.png"]["patient"]
    assert_tars_match_index(out)
    old = shards.Dataset(out, 2)
    assert old.fingerprint == fingerprint
    assert np.array_equal(old.frames(0), pixels)
    assert all(len(old.frames(row)) == 1 for row in range(len(old)))


def test_splits_from_repeats_another_data_sets_splits(tmp_path):
    old = copy_leaky_format_1(tmp_path)
    table = save_table(tmp_path / "t.csv", "file,patient", [(f"{n}.png", 1001 + n) for n in range(1, 8)])
    options = {"size": 16, "splits": "0,1,0", "splits_from": old}
    with pytest.raises(UserError, match="another key"):
        shards.shard(tmp_path / "archive/first", tmp_path / "new", table, **options)
    shards.shard(tmp_path / "archive/first", tmp_path / "new", table, private=f"{old}.private", **options)
    rows = read_rows(tmp_path / "new", private=old.with_suffix(".private"))
    assert [rows[f"{n}.png"]["split"] for n in range(1, 8)] == ["train"] * 3 + ["val"] * 2 + ["test"] * 2
