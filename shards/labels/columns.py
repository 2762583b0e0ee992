"""Select a table's label columns from the `--columns` option, and read their cells."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Sequence
from statistics import median

from shards.errors import UserError
from shards.index import SCHEMA
from shards.labels.table import POINT_GROUPED, Table, plain
from shards.labels.values import label_cells, listed, number

RESERVED_COLUMNS = ("file", "patient", "split", "mask")
OUTLIER_RATIO = 10


def get_requested_titles(requested: Sequence[str]) -> set[str]:
    """Return every normalized header that an item `title` or `name=title` could refer to."""
    return {plain(title) for text in requested for title in (text, text.partition("=")[2] or text)}


def select_columns(
    table: Table | None, requested: Sequence[str], notes: list[str], layout_labels: Collection[str] = ()
) -> dict[str, str]:
    """Map each label's name in the index to its normalized header in the table.

    Args:
        notes: Messages for the user are appended to this list.
        layout_labels: Labels that a public layout provides without a table.
    """
    header = table.header if table else []
    columns: dict[str, str] = {}
    for text in requested:
        name, _, title = map(str.strip, text.partition("="))
        if not (name and title) or plain(text) in map(plain, header):
            name = title = text
        key = plain(title)
        if table and key in table.columns:
            if key in RESERVED_COLUMNS:
                continue
            if name.casefold() in map(str.casefold, columns):
                raise UserError(f"--columns gives two columns the name {name!r}. Rename one: new=old.")
            is_taken = name.casefold() in (*SCHEMA.names, "mask")
            columns[f"label_{name}" if is_taken else name] = key
            if is_taken:
                notes.append(f"The index has its own {name!r}, so yours is stored as 'label_{name}'.")
        elif name != title or key not in map(plain, layout_labels):
            if not table and not layout_labels:
                raise UserError("--columns needs a table to take them from. Add --labels FILE.")
            known = [*header, *layout_labels]
            near = difflib.get_close_matches(title, known, n=1)
            hint = f" Did you mean {near[0]!r}?" if near else ""
            raise UserError(f"There is no column {title!r}.{hint} There are {listed(known, 30)}.")
    return columns


def read_label_cells(table: Table, key: str) -> list[str | None]:
    """Return a column's values, or raise `UserError` if its numbers have two readings."""
    cells = label_cells(table.columns[key])
    numbers = {cell: value for cell in set(cells) if cell and (value := number(cell)) is not None}
    pointed = [cell for cell in numbers if "." in cell and "," not in cell]
    if table.decimal_mark != "." and pointed and all(map(POINT_GROUPED.fullmatch, pointed)):
        others = [abs(value) for cell, value in numbers.items() if "." not in cell]
        is_outlier = others and median(others) > OUTLIER_RATIO * min(abs(numbers[cell]) for cell in pointed)
        if table.decimal_mark == "," or is_outlier:
            raise UserError(
                f"In the column {table.get_title(key)!r} of {table.file}, the point in {listed(pointed, 3)} "
                f"(line {table.lines[cells.index(min(pointed))]}) could mark decimals or thousands. "
                "Write thousands without a mark, or give decimals a fourth digit, as in 1.2040."
            )
    fractions = [cell for cell, value in numbers.items() if 0 < value < 1]
    if table.has_unread_formats and fractions and max(numbers.values()) > 1:
        raise UserError(
            f"In the column {table.get_title(key)!r} of {table.file}, {listed(fractions, 3)} could be "
            "formatted as percentages, and cell formats are read from xlsx only. Save it as xlsx or CSV."
        )
    return cells
