"""Cells as people type them -> typed columns and split names."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa

from shards.errors import UserError

# `None` is absent on purpose: it is a grade of stenosis and regurgitation.
MISSING = {"", "n/a", "na", "n.a.", "nan", "null", "<na>", "-", "--", "\u2013", "\u2014", "?", "."}
MISSING |= {"#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#null!"}
DASHES = ("-", "\u2013", "\u2014", "\u2212")
PLUSES = re.compile(r"\d?\++")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e\+?\d{1,2}|e-\d{1,3})?", re.I | re.A)
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# Thousands marks that cannot be decimal marks: `1 204`, `1.204,5` and `1,204,000`.
UNAMBIGUOUS_GROUPS = re.compile(
    r"[+-]?[1-9]\d{0,2}(?=[ '\u2019]|[.,]\d{3}[.,])([ '\u2019.,])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?"
)
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def present(cell: str) -> str | None:
    return None if cell.casefold() in MISSING else cell


def label_cells(cells: Sequence[str]) -> list[str | None]:
    """Beside grades such as `+` and `2+`, a dash means negative, not missing."""
    graded = any(map(PLUSES.fullmatch, set(cells)))
    return ["-" if graded and cell in DASHES else present(cell) for cell in cells]


def number(text: str) -> float | None:
    bare = _bare(text)
    if match := UNAMBIGUOUS_GROUPS.fullmatch(bare):
        bare = bare.replace(match[1], "")
    return float(bare.replace(",", ".")) if NUMBER.fullmatch(bare) else None


def same(one: str | None, other: str | None) -> bool:
    if one is None or other is None:
        return one is other
    return _folded(one) == _folded(other) or (number(one) is not None and number(one) == number(other))


def typed(name: str, cells: Sequence[str | None]) -> pa.Array:
    """Whole numbers, decimals, or classes. Classes that differ in letter case alone are one class."""
    counts = Counter(cell for cell in cells if cell is not None)
    numbers = {cell: value for cell in counts if (value := number(cell)) is not None}
    if 2 * sum(counts[cell] for cell in numbers) < counts.total() or not counts:
        spellings: dict[str, str] = {"true": "true", "false": "false"}
        for cell in sorted(counts, key=lambda cell: (-counts[cell], cell)):
            spellings.setdefault(_folded(cell), " ".join(cell.split()))
        return pa.array([cell and spellings[_folded(cell)] for cell in cells], pa.string())
    if len(numbers) < len(counts):
        raise UserError(
            f"The column {name!r} is mostly numbers, but also holds "
            f"{listed(counts.keys() - numbers.keys())}. Make each a number, or leave its cell empty."
        )
    _check_notation(name, numbers)
    is_whole = all(value.is_integer() and abs(value) < 2**53 for value in numbers.values())
    column = pa.array([None if cell is None else numbers[cell] for cell in cells], pa.float64())
    return column.cast(pa.int64()) if is_whole else column


def split_name(cell: str, where: str) -> str:
    if not present(cell):
        return ""
    if _folded(cell) not in SPLIT_NAMES:
        raise UserError(f"{where} has the split {cell!r}. Write train, val or test, or leave the cell empty.")
    return SPLIT_NAMES[_folded(cell)]


def listed(values: Iterable[object], most: int = 10) -> str:
    texts = sorted(map(str, values))
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(repr(text[:60]) for text in texts[:most]) + more


def _check_notation(name: str, numbers: dict[str, float]) -> None:
    commas = [cell for cell in numbers if "," in cell]
    if commas and all(GROUPED.fullmatch(_bare(cell)) for cell in commas):
        raise UserError(
            f"In the column {name!r}, the comma in {listed(commas, 3)} could mark decimals or thousands. "
            "Write decimals with a point, and thousands without a mark."
        )
    fractions = [cell for cell, value in numbers.items() if "%" not in cell and 0 < value < 1]
    if fractions and any("%" in cell for cell in numbers):
        raise UserError(
            f"The column {name!r} mixes percentages with {listed(fractions, 3)}. Write them all one way."
        )


def _bare(text: str) -> str:
    return unicodedata.normalize("NFKC", text).removesuffix("%").strip().replace("\u2212", "-")


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
