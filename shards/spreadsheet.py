"""CSV files in which text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

HARMLESS = re.compile(r"-(0|[1-9]\d*)(\.\d+)?(e[+-]?\d+)?|[+-]+")  # a negative number, or a grade


def csv_bytes(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, header))
    writer.writerows(map(_as_text, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def unescape_cell(cell: str) -> str:
    """Remove the apostrophe that `csv_bytes` puts before text which looks like a formula."""
    return cell[1:] if cell.startswith("'") and _as_text(cell[1:]) == cell else cell


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name such as `=cmd|...` as a formula."""
    formula = isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if formula and not HARMLESS.fullmatch(str(cell)) else cell
