import csv
import datetime
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from echo_files import dicom, fan, save, write_archive
from openpyxl import Workbook

import shards
from shards import UserError
from shards.labels import table as tables
from shards.labels.values import typed

pytestmark = pytest.mark.usefixtures("inline")

HEADER = ["file", "view", "ef", "split"]
ROWS = [
    ["007/IM0.dcm", "A4C", 55.5, "train"],
    ["008/IM0.dcm", "A2C", 60, "val"],
    ["009/IM0.dcm", "sous-côtal", None, "test"],
]
EXPECTED = {file: (view, ef, split) for file, view, ef, split in ROWS}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("archive"), patients=3, clips=1)


@pytest.fixture
def label(archive, tmp_path):
    """Shard with a table, and give each file's values."""

    def run(content, columns, show=None, src=archive, watcher=None):
        table = save(tmp_path / "labels", content)
        summary = shards.shard(src, tmp_path / "data", table, columns, size=16, watcher=watcher)
        files = {row["key"]: row["file"] for row in csv.DictReader((summary.private / "sources.csv").open())}
        rows = shards.Dataset(tmp_path / "data").table.to_pylist()
        return {files[row["key"]]: tuple(row[name] for name in (show or columns).split(",")) for row in rows}

    return run


def text(rows, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **dialect).writerows(rows)
    return stream.getvalue()


def xlsx(*sheets):
    book, stream = Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def parquet():
    stream = io.BytesIO()
    table = pa.table(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True)))
    pq.write_table(table.set_column(2, "ef", table["ef"].cast(pa.float32())), stream)
    return stream.getvalue()


CLEAN = text([HEADER, *ROWS])
SPELLINGS = {
    "clean": CLEAN,
    "tabs": text([HEADER, *ROWS], delimiter="\t"),
    "semicolons and decimal commas": text([HEADER, *ROWS], delimiter=";").replace("55.5", "55,5"),
    "all quoted": text([HEADER, *ROWS], quoting=csv.QUOTE_ALL),
    "old mac": CLEAN.replace("\r\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows": CLEAN.encode("cp1252"),
    "letter case": text(
        [["File Name", "VIEW", "Ef", "Split"], *([f.upper(), v, e, s.title()] for f, v, e, s in ROWS)]
    ),
    "title": "sep=,\nEcho lab export, March,,\nPatient,all,,\n\n" + CLEAN,
    "empty rows and spaces": CLEAN.replace(",", " , ").replace("\r\n", "\n\n,,,\n"),
    "joined exports": CLEAN + CLEAN,
    "not available": CLEAN.replace(",,", ",N/A,"),
    "percent": CLEAN.replace("55.5", "55.5%").replace("60", "60 %"),
    "full-width and padded": CLEAN.replace("60", "\uff16\uff10").replace("A2C", "A2C\0"),
    "no extension": CLEAN.replace(".dcm", ""),
    "another machine": CLEAN.replace("/", "\\").replace("\n0", "\nD:\\export\\0"),
    "xlsx": xlsx([["Notes"]], [["Export"], [], HEADER, *ROWS]),
    "parquet": parquet(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_table_reads_the_same_however_it_was_saved(label, name):
    assert label(SPELLINGS[name], "view,ef", "view,ef,split") == EXPECTED


@pytest.mark.parametrize(
    "rows",
    [
        [["Accession Number"], ["ACC00000"], ["acc00001"]],
        [["StudyInstanceUID"], ["1.2.826.0.1.1"], ["1.2.826.0.1.2"]],
        [["patient"], ["007"], ["008"]],
        [["MRN"], [7], [8]],
        [["patient", "date"], [7, "2021-03-01"], [8, "2 Mar 2021"]],
        [["patient", "date"], [7, "01.03.2021"], [8, "02.03.2021"]],
        [["patient", "date"], [7, "3/1/21"], [8, "3/2/21"]],
        [["patient", "date"], [7, 44256], [8, 20210302]],
        [["patient", "Study Date"], [7, datetime.datetime(2021, 3, 1, 9)], [8, datetime.date(2021, 3, 2)]],
    ],
)
def test_a_row_may_name_a_study_or_a_patient(label, rows):
    table = xlsx([[*row, value] for row, value in zip(rows, ("ef", 30, 40), strict=True)])
    assert label(table, "ef") == {"007/IM0.dcm": (30,), "008/IM0.dcm": (40,), "009/IM0.dcm": (None,)}


def test_a_merged_cell_belongs_to_each_of_its_rows(label):
    book, stream = Workbook(), io.BytesIO()
    for row in (["file", "ef"], ["007/IM0", 30], ["008/IM0"], ["009/IM0", 40]):
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.save(stream)
    assert label(stream.getvalue(), "ef") == {
        "007/IM0.dcm": (30,),
        "008/IM0.dcm": (30,),
        "009/IM0.dcm": (40,),
    }


def test_files_without_tags_match_by_name_or_by_their_patients_folder(label, tmp_path):
    for seed, name in enumerate(("anna/001.png", "ben/002.png")):
        save(tmp_path / "src" / name, fan(seed=seed))
    expected = {"anna/001.png": (30,), "ben/002.png": (40,)}
    assert label("file,a\n1,30\n002.PNG,40\n", "a", src=tmp_path / "src") == expected
    assert label("patient,b\nAnna,30\nben,40\n", "b", src=tmp_path / "src") == expected


def test_stripped_zeros_and_dates_are_not_guessed_when_ambiguous(label, tmp_path):
    for seed, (patient, date) in enumerate((("07", "20210301"), ("007", "20210301"), ("007", "20210103"))):
        save(tmp_path / "src" / f"{seed}.dcm", dicom(fan(seed=seed), PatientID=patient, StudyDate=date))
    with pytest.raises(UserError, match="'7' could be any of '007', '07'"):
        label("patient,ef\n7,50\n", "ef", src=tmp_path / "src")
    with pytest.raises(UserError, match="day first or month first"):
        label("patient,date,ef\n007,01/03/2021,50\n", "ef", src=tmp_path / "src")


def test_the_match_is_reported_before_encoding_and_the_rest_is_listed(label, tmp_path):
    events = []

    class Recorder(shards.Watcher):
        note = staticmethod(events.append)
        stage = staticmethod(lambda name, total: events.append(name))

    label("file,ef\n007/IM0,50\n008/IM0,60\n=gone,1\n", "ef", watcher=Recorder())
    assert events[1].startswith("Labels: 2 of 3 rows match, and label 2 of 3 files.")
    assert events[2] == "Encoding"
    assert (tmp_path / "data.private" / "unmatched.csv").read_text().splitlines()[1:] == [
        "row without a file,line 4: =gone",
        "file without a row,009/IM0.dcm",
    ]


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("file,ef\nx,1\ny,2\n", "ef", "0 of 2 rows match"),
        ("file,ef\n007/IM0,50\n007/IM0.dcm,51\n", "ef", "Lines 2 and 3 .* disagree on 'ef'"),
        ("file,ef\nIM0.dcm,50\n", "ef", "could be any of"),
        ("file,ef\n007/IM0,50\n008/IM0,>70\n009/IM0,61\n", "ef", "mostly numbers, but also holds '>70'"),
        ("file,ef\n007/IM0,50,5\n", "ef", "Line 2 .* more cells than the header"),
        ('file,ef\n007/IM0,"50\n008/IM0,3\n009/IM0,4\n', "ef", "Line 2 .* never closes"),
        ("file,ef,EF\n007/IM0,50,5\n", "ef", "two columns"),
        ("name,ef\n007/IM0,50\n", "ef", "no column that names a file"),
        ("", "ef", "no column that names a file"),
        (b"PK\x03\x04 cut", "ef", "Cannot read"),
        ("file,view\n007/IM0,a\n", "veiw", "Did you mean 'view'"),
        ("file,a,b\n007/IM0,1,2\n", "a,A=b", "two columns the name 'A'"),
        ("file,dob\n007/IM0,21000\n", "age=dob", "'dob' holds dates"),
        ("file,split\n007/IM0,holdout\n", "", "Line 2 .* 'holdout'"),
        ("file,patient,split\n007/IM0,p,train\n008/IM0,p,test\n", "", "one split"),
        ("file,mask\n007/IM0,gone.png\n", "", "Line 2 .* 'gone.png'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(label, tmp_path, content, columns, message):
    with pytest.raises(UserError, match=message):
        label(content, columns)
    assert [path.name for path in tmp_path.iterdir()] == ["labels"]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("seen", ["2021-03-01", "", ""], "dates"),
        ("seen", ["a", "b", "3 March 1957"], "dates"),
        ("seen", ["20210301", "20210302", "20210303"], "dates"),
        ("BirthDate", ["21000", "22000", "23000"], "dates"),
        ("note", ["ok", "ok", "She came in with her son after a fall at home"], "free text"),
        ("code", ["a", "b", "ACC00001"], "identifiers"),
        ("code", ["7", "8", "9"], "identifiers"),
        ("who", ["a", "b", "seen by Given SurnameA"], "identifiers"),
        ("who", ["surnamea", "surnameb", "surnamec"], "identifiers"),
        ("Patient Name", ["Al", "Bo", "Cy"], "identifiers"),
        ("contact", ["a", "b", "jane@example.org"], "identifiers"),
    ],
)
def test_a_column_that_could_identify_is_refused(label, name, values, kind):
    table = text([["file", name], *([row[0], value] for row, value in zip(ROWS, values, strict=True))])
    with pytest.raises(UserError, match=f"holds {kind}"):
        label(table, name)


def test_only_the_named_columns_are_copied_and_none_hides_the_indexs_own(label, tmp_path):
    assert label("file,mode,age,name\n007/IM0,x,8,Jane\n", "mode,age", "mode,label_mode,age")[
        "007/IM0.dcm"
    ] == (
        "b-mode",
        "x",
        8,
    )
    assert shards.Dataset(tmp_path / "data").labels == ["label_mode", "age"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "0", None, "1.0"], [1, 0, None, 1]),
        (["1,234", "0,5", "\u22122e1"], [1.234, 0.5, -20.0]),
        (["A4C", "a4c", "A4C", "None"], ["A4C", "A4C", "A4C", "None"]),
        (["TRUE", "False"], ["true", "false"]),
        (["<40", "40-50", ">50"], ["<40", "40-50", ">50"]),
    ],
)
def test_cells_become_numbers_or_classes(cells, expected):
    assert typed("x", cells).equals(pa.array(expected))


@pytest.mark.parametrize("cells", [["1,234", "12"], ["55%", "0.6"], ["55", "60", "55-60%"]])
def test_ambiguous_numbers_are_refused(cells):
    with pytest.raises(UserError):
        typed("x", cells)


@pytest.mark.parametrize(("limit", "value"), [("MAX_ROWS", 2), ("MAX_BYTES", 20)])
def test_a_table_past_the_limits_is_refused(label, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    with pytest.raises(UserError, match=" over "):
        label(CLEAN, "ef")


def test_a_dash_is_missing_unless_it_stands_among_pluses(label):
    table = "file,asd,view\n007/IM0,+,a\n008/IM0,-,-\n009/IM0,\u2212,b\n"
    assert sorted(label(table, "asd,view").items()) == [
        ("007/IM0.dcm", ("+", "a")),
        ("008/IM0.dcm", ("-", None)),
        ("009/IM0.dcm", ("-", "b")),
    ]


def test_a_numbered_visit_is_not_taken_for_the_patient_of_that_number(label, tmp_path):
    expected = {"1/1/a.png": 30, "2/1/a.png": 40, "3/1/a.png": None, "5/2/a.png": 1, "old/4/a.png": 50}
    for seed, name in enumerate(expected):
        save(tmp_path / "src" / name, fan(seed=seed))
    found = label("patient,ef\n1,30\n2,40\n4,50\n5,1\n", "ef", src=tmp_path / "src")
    assert found == {name: (value,) for name, value in expected.items()}


def test_a_column_can_be_stored_under_another_name(label):
    table = "file,LVEF (%),a=b\n007/IM0,55,1\n"
    assert label(table, "ef = lvef (%),a=b", "ef,a=b")["007/IM0.dcm"] == (55, 1)


@pytest.fixture
def year(tmp_path):
    """The directory `a/2021` of a larger archive. Its files have no tags."""
    for seed in (1, 2):
        save(tmp_path / f"a/2021/0413/IM000{seed}", dicom(fan(1, seed=seed)))
    return tmp_path / "a/2021"


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ("2021/", "2022/"),
        ("a/2021/", "b/2021/"),
        ("", "archive/"),
        ("D:\\pacs\\2021\\", "D:\\pacs\\old\\"),
        ("D:/pacs/export/", "D:/pacs/2022/"),
    ],
)
def test_row_of_another_directory_labels_nothing(label, year, own, other):
    table = f"file,patient,ef\n{own}0413/IM0001,P1,50\n{other}0413/IM0002,P2,30\n"
    assert label(table, "ef", "ef,anonymous", src=year) == {
        "0413/IM0001": (50, False),
        "0413/IM0002": (None, True),
    }


@pytest.mark.parametrize(
    ("directories", "message"),
    [(["2022"] * 2, "0 of 2 rows"), (["sibling"] * 2, "0 of 2 rows"), (["east", "west"], "'east', 'west'")],
)
def test_table_of_other_directories_is_an_error(label, year, directories, message):
    (year.parent / "sibling").mkdir()
    with pytest.raises(UserError, match=message):
        label("file,ef\n{}/0413/IM0001,50\n{}/0413/IM0002,30\n".format(*directories), "ef", src=year)


def test_row_of_another_patient_labels_nothing(label, tmp_path):
    table = "accession,patient,ef\nACC00000,7,50\nACC00001,9,30\nACC00002,9,60\n"
    assert label(table, "ef") == {"007/IM0.dcm": (50,), "008/IM0.dcm": (None,), "009/IM0.dcm": (60,)}
    assert (
        "another patient than the file,line 3: 008/IM0.dcm"
        in (tmp_path / "data.private/unmatched.csv").read_text()
    )
    with pytest.raises(UserError, match=r"Line 3 .* the patient '555', but the file's patient ID is '008'"):
        label("file,patient,ef\n007/IM0,7,50\n008/IM0,555,30\n", "ef")


def test_patient_id_rounded_by_a_spreadsheet_is_an_error(label):
    with pytest.raises(UserError, match=r"Line 2 .* '1.23457E\+11'"):
        label("file,patient\n007/IM0,1.23457E+11\n", "")


def test_percent_cells_read_as_displayed(label):
    book = Workbook()
    book.active["B3"] = "file"
    book.active["C3"] = "ef"
    for row, (value, number_format) in zip(ROWS, [(0.55, "0%"), (0.405, "0.0%"), (60, '0"%"')], strict=True):
        book.active.append([None, row[0], value])
        book.active.cell(book.active.max_row, 3).number_format = number_format
    book.save(stream := io.BytesIO())
    assert label(stream.getvalue(), "ef") == {
        "007/IM0.dcm": (55,),
        "008/IM0.dcm": (40.5,),
        "009/IM0.dcm": (60,),
    }


@pytest.mark.parametrize(
    ("separator", "values", "other", "expected"),
    [
        (";", ["1.204", "98", "110"], "55,5", None),
        (";", ["1.204", "1.305", "1.110"], "55", None),
        (",", ["1.204", "98", "110"], "55", None),
        (";", ["1.204", "1.305", "2"], "55.5", [1.204, 1.305, 2]),
        (",", ["1.204", "1.875", "2"], "55", [1.204, 1.875, 2]),
        (";", ["1.204,5", "1 305", "1'110"], "55,5", [1204.5, 1305, 1110]),
    ],
)
def test_thousands_marks_are_read_or_named_as_ambiguous(label, separator, values, other, expected):
    rows = [[row[0], value, other] for row, value in zip(ROWS, values, strict=True)]
    table = text([["file", "edv", "ef"], *rows], delimiter=separator)
    if expected:
        assert label(table, "edv") == {row[0]: (value,) for row, value in zip(ROWS, expected, strict=True)}
    else:
        with pytest.raises(UserError, match=r"'edv' .* '1.204'.* decimals or thousands"):
            label(table, "edv")


def test_thousands_point_is_ambiguous_in_text_cells_only(label):
    others = [["008/IM0", 98], ["009/IM0", 110.0]]
    with pytest.raises(UserError, match="decimals or thousands"):
        label(xlsx([["file", "edv"], ["007/IM0", "1.204"], *others]), "edv")
    assert label(xlsx([["file", "edv"], ["007/IM0", 1.204], *others]), "edv")["007/IM0.dcm"] == (1.204,)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["123456789", "987654321", "555123456"], "identifiers"),
        (["9434765919", "", "0"], "identifiers"),
        (["012345678", "023456789", "034567891"], "identifiers"),
        (["1.23457E+9", "9.87654E+9", "5.55123E+9"], "identifiers"),
        (["a", "b", "ref 9434765919"], "identifiers"),
        (["25031957", "01122021", "13072003"], "dates"),
        (["5031957", "1122021", "3072003"], "dates"),
        (["03251957", "12312021", "07132003"], "dates"),
        (["250357", "011221", "130703"], "dates"),
        (["250357.0", "11221.0", "0"], "dates"),
        (["570325", "991231", "210413"], "dates"),
        (["44256", "44301.5", "45000"], "dates"),
        (["9800", "20904", "31000"], "dates"),
        (["250000", "183000", "412000"], None),
        (["35", "1204", "21000"], None),
        (["4500", "7200", "11000"], None),
        (["0.123456789012", "55.1234567891", "1e-120"], None),
    ],
)
def test_numbers_that_are_dates_or_identifiers_are_refused(label, values, kind):
    table = text([["file", "x"], *([row[0], value] for row, value in zip(ROWS, values, strict=True))])
    if kind:
        with pytest.raises(UserError, match=f"holds {kind}"):
            label(table, "x")
    else:
        assert sorted(label(table, "x").values()) == sorted((float(value),) for value in values)
