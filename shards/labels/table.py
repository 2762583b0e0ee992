"""Read a table as spreadsheets save it: CSV, TSV, Excel or Parquet. Every cell comes out as text."""

from __future__ import annotations

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice

from shards.errors import UserError
from shards.location import Location

MAX_BYTES = 512 << 20
MAX_ROWS = 2_000_000
HEADER_WITHIN = 50  # rows
POINT_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
DECIMAL_SAMPLE_ROWS = 2000
UNAMBIGUOUS_DECIMAL = re.compile(r"-?(?:\d+([.,])(?:\d\d?|\d{4,})|0([.,])\d+) ?%?")
SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
XLSX_WORKBOOK = "xl/workbook.xml"
XLSX_STYLES = "xl/styles.xml"
PERCENT_STYLE = re.compile(rb"""numFmtId=["'](9|10)["']|%""")
FORMAT_LITERAL = re.compile(r'"[^"]*"|[\\_*].')  # a percent sign in one of these does not scale the value


@dataclass
class Table:
    file: Location
    header: list[str]
    lines: list[int]  # each row's number, as a spreadsheet shows it
    columns: dict[str, list[str]]  # the wanted ones, by plain name
    decimal_mark: str = "."  # "" if the file gives no evidence
    has_unread_formats: bool = False  # a workbook in which a percentage looks like a fraction

    def get_title(self, name: str) -> str:
        """Return the header cell whose plain name is `name`."""
        return next(title for title in self.header if plain(title) == name)

    def rows(self) -> Iterator[dict[str, str]]:
        return (
            dict(zip(self.columns, cells, strict=True)) for cells in zip(*self.columns.values(), strict=True)
        )


def plain(name: str) -> str:
    """`Patient ID`, `patient_id` and `PatientID` are one name."""
    return re.sub(r"[\s_.\-]+", "", name.casefold())


def read_table(file: Location, wanted: Collection[str]) -> Table:
    """The header is the early row, of any sheet and under any separator, with most `wanted` plain names."""
    with file.explained("read"):
        if file.fs.size(file.path) > MAX_BYTES:
            raise UserError(f"{file} is over {MAX_BYTES >> 20} MB. Save only the columns that you need.")
        content = file.read()
    try:
        readings = _readings(content, file)
        headers = [_best_header(rows(), wanted) for rows in readings]
        best = max(range(len(readings)), key=lambda number: headers[number][0])
        table = _collect(file, readings[best](), headers[best][1], wanted)
        is_workbook = content.startswith(WORKBOOKS)
        table.has_unread_formats = is_workbook and XLSX_WORKBOOK.encode() not in content
        is_text = not (is_workbook or content.startswith(b"PAR1"))
        table.decimal_mark = _infer_decimal_mark(readings[best](), SEPARATORS[best] if is_text else None)
        return table
    except UserError:
        raise
    except Exception as error:  # each parser has errors of its own
        raise UserError(f"Cannot read {file}: {error}. Save it again as CSV or xlsx.") from error


def _readings(content: bytes, file: Location) -> list[Callable[[], Iterator[list[str]]]]:
    """Functions that each give the rows in one of the ways that the file might be meant."""
    if content.startswith(b"PAR1"):
        return [partial(_parquet_rows, content)]
    if content.startswith(WORKBOOKS):
        return [partial(iter, sheet) for sheet in _sheets(content)]
    from charset_normalizer import from_bytes

    text = str(
        from_bytes(content, cp_isolation=ENCODINGS, threshold=1, preemptive_behaviour=False).best() or ""
    )
    return [partial(_csv_rows, text, separator, file) for separator in SEPARATORS]


def _sheets(content: bytes) -> Iterator[list[list[str]]]:
    from python_calamine import CalamineWorkbook

    book = CalamineWorkbook.from_filelike(io.BytesIO(content))
    is_excel = b"opendocument" not in content[:100]
    percentages = _read_percentages(content)
    for name in book.sheet_names:
        sheet = book.get_sheet_by_name(name, load_merged_cells=is_excel)
        rows = [list(map(_text, row)) for row in sheet.to_python(skip_empty_area=False)]
        for (row_index, column), text in percentages.get(name, {}).items():
            rows[row_index][column] = text
        # A patient's cell merged down over several files belongs to each of them.
        for (top, column), (bottom, _) in sheet.merged_cell_ranges if is_excel else ():
            for row in rows[top + 1 : bottom + 1]:
                row[column : column + 1] = rows[top][column : column + 1]
        yield rows


def _read_percentages(content: bytes) -> dict[str, dict[tuple[int, int], str]]:
    """Map sheet name and (row, column) to the text of each xlsx cell that is displayed as a percentage."""
    if XLSX_WORKBOOK.encode() not in content:
        return {}
    with zipfile.ZipFile(io.BytesIO(content)) as package:
        if XLSX_STYLES not in package.namelist() or not PERCENT_STYLE.search(package.read(XLSX_STYLES)):
            return {}
    # Calamine does not expose number formats. openpyxl does, but is too slow to use for every workbook.
    from openpyxl import load_workbook

    percentages = {}
    with warnings.catch_warnings(action="ignore"):
        for sheet in load_workbook(io.BytesIO(content), read_only=True, data_only=True).worksheets:
            sheet.reset_dimensions()  # some writers store a wrong range
            percentages[sheet.title] = {
                (cell.row - 1, cell.column - 1): f"{cell.value * 100:.15g}%"
                for row in sheet.iter_rows()
                for cell in row
                if type(cell.value) in (int, float) and "%" in FORMAT_LITERAL.sub("", cell.number_format)
            }
    return percentages


def _infer_decimal_mark(rows: Iterable[list[str]], separator: str | None) -> str:
    """Use numbers that have one reading only, in any column. Semicolons imply a decimal-comma locale.

    `separator` is None for a typed format, whose numeric cells are no evidence about its text cells.
    """
    cells = (cell for row in islice(rows, DECIMAL_SAMPLE_ROWS) for cell in row)
    marks = {match[1] or match[2] for cell in cells if (match := UNAMBIGUOUS_DECIMAL.fullmatch(cell.strip()))}
    if "," in marks:
        return ","
    if marks and separator:
        return "."
    return "," if separator == ";" else ""


def _csv_rows(text: str, separator: str, file: Location) -> Iterator[list[str]]:
    lines = (match[0] for match in re.finditer(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        # An unclosed quote swallows the rows after it without an error.
        if row and row[-1].endswith("\n") and row[-1].count("\n") > 1 and text.count('"') % 2:
            line = reader.line_num - row[-1].count("\n") + 1
            raise UserError(f"Line {line} of {file} opens a quotation that never closes. Close it.")
        yield row


def _parquet_rows(content: bytes) -> Iterator[list[str]]:
    import pyarrow.parquet as pq

    table = pq.ParquetFile(io.BytesIO(content))
    yield table.schema_arrow.names
    for batch in table.iter_batches(4096):
        # Through Arrow's own text, a float32 of 55.1 stays 55.1.
        columns = (
            column.cast("string").cast("double") if column.type == "float" else column for column in batch
        )
        yield from (list(map(_text, row)) for row in zip(*(c.to_pylist() for c in columns), strict=True))


def _text(cell: object) -> str:
    if isinstance(cell, float):
        text = "" if cell != cell else str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
        # A fourth decimal tells a numeric cell from text in which the point may mark thousands.
        return f"{text}0" if POINT_GROUPED.fullmatch(text) else text
    if isinstance(cell, datetime.date):
        return cell.isoformat()
    return "" if cell is None else str(cell)


def _best_header(rows: Iterable[list[str]], wanted: Collection[str]) -> tuple[tuple[int, int], int]:
    best, position = (0, 0), 0
    with suppress(csv.Error, UserError):  # under the wrong separator, quotes make no sense
        for number, row in enumerate(islice(rows, HEADER_WITHIN)):
            names = {plain(cell) for cell in row} - {""}
            score = len(names.intersection(wanted)), len(names)
            if score[0] > best[0] or (not best[0] and score > best):
                best, position = score, number
    return best, position


def _collect(file: Location, rows: Iterator[list[str]], start: int, wanted: Collection[str]) -> Table:
    header = [cell.strip() for cell in next(islice(rows, start, None), [])]
    names = list(map(plain, header))
    for name in set(names).intersection(wanted):
        if names.count(name) > 1:
            raise UserError(f"{file} has two columns called {header[names.index(name)]!r}. Rename one.")
    places = {name: number for number, name in enumerate(names) if name in wanted}
    table = Table(file, [name for name in header if name], [], {name: [] for name in places})
    for line, row in enumerate(rows, start + 2):
        if any(cell.strip() for cell in row[len(header) :]):
            raise UserError(
                f"Line {line} of {file} has more cells than the header. Put quotes around values that "
                "hold the separator, such as decimal commas."
            )
        cells = [
            row[place].replace("\0", "").strip() if place < len(row) else "" for place in places.values()
        ]
        if not any(cells) or (plain(cells[0]) in places and list(map(plain, cells)) == list(places)):
            continue  # an empty row, or the header again where two exports were joined
        if len(table.lines) == MAX_ROWS:
            raise UserError(f"{file} has over {MAX_ROWS:,} rows. Shard the archive in parts, one table each.")
        table.lines.append(line)
        for column, cell in zip(table.columns.values(), cells, strict=True):
            column.append(cell)
    return table
