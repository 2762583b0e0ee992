"""The `label` job: add or correct labels by clip key, without the archive or the private directory."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import pyarrow as pa

from shards.archive import Entry, Facts
from shards.errors import UserError
from shards.format.removal_log import check_removals_complete
from shards.indexing import Earlier, gather_labels
from shards.ingest.revision import clean_directory, publish_table
from shards.labels.columns import get_requested_titles, read_label_cells, select_columns
from shards.labels.labelling import ALMOST_NONE, ROLES
from shards.labels.screening import archive_identifiers, screen
from shards.labels.table import Table, plain, read_table
from shards.labels.values import listed, number, present, same, split_name, typed
from shards.lease import Lease
from shards.location import Location
from shards.manifest import read_manifest
from shards.options import Place, parse_list
from shards.spreadsheet import unescape_cell

PATIENT_HASH = re.compile(r"[\da-f]{24}")
PREDICTION = "prediction"


@dataclass
class LabelSummary:
    data: str
    revision: int
    row_count: int
    matched_rows: int
    labeled_clips: int
    changed_clips: int
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        matches = f"{self.matched_rows:,} of {self.row_count:,} rows match"
        counts = f"{matches}, and label {self.labeled_clips:,} clips; {self.changed_clips:,} clips changed."
        return "\n".join([*self.notes, counts, f"{self.data} is at revision {self.revision}."])


def label(data: Place, labels: Place, columns: Sequence[str] | str) -> LabelSummary:
    """Write a new revision of `data` with the `columns` of the table `labels`, whose rows have a `key`."""
    directory = Location(data)
    read_manifest(directory)  # before the lease, which would create the directory
    requested = parse_list(columns)
    table = _read_table(Location(labels), requested)
    notes: list[str] = []
    selected = select_columns(table, requested, notes)
    if not selected:
        raise UserError(
            f"--columns names no label column. {table.file} has {listed(table.header, 30)}; "
            "`file`, `patient`, `split` and `mask` can be set only by `shard`."
        )
    with Lease(directory) as lease:
        check_removals_complete(directory)
        earlier = Earlier.read(directory)
        rows_by_key = _match_rows(table, earlier, notes)
        entries = _build_entries(table, selected, rows_by_key)
        identifiers = archive_identifiers(entries)
        for name, key in selected.items():
            screen(name, table.get_title(key), entries, identifiers)
        index, changed_count = _apply_labels(entries, selected, earlier)
        revision = earlier.revision
        if not index.equals(earlier.table):
            revision = publish_table(directory, earlier, index, lease).revision
        clean_directory(directory, lease)
    matched_rows = sum(map(len, rows_by_key.values()))
    return LabelSummary(
        str(directory), revision, len(table.lines), matched_rows, len(entries), changed_count, notes
    )


def _apply_labels(entries: list[Entry], names: Iterable[str], earlier: Earlier) -> tuple[pa.Table, int]:
    """Return the index with the entries' labels, and the number of rows that changed."""
    table = earlier.table
    keys = table["key"].to_pylist()
    requested = {name.casefold() for name in names}
    changed_rows: set[int] = set()
    for name, values in gather_labels(entries, earlier)[0].items():
        if name.casefold() in requested:
            column = typed(name, [values.get(key) for key in keys])
            if name not in table.column_names:
                table = table.append_column(name, pa.nulls(len(table)))
            pairs = zip(table[name].to_pylist(), column.to_pylist(), strict=True)
            changed_rows.update(row for row, (old, new) in enumerate(pairs) if old != new)
            table = table.set_column(table.column_names.index(name), name, column)
    return table, len(changed_rows)


def _read_table(file: Location, requested: Sequence[str]) -> Table:
    titles = {*get_requested_titles(requested), "key", "split", "mask", "frame", "error", *ROLES["patient"]}
    table = read_table(file, titles)
    if "key" not in table.columns:
        raise UserError(
            f"{file} has no `key` column; it has {listed(table.header) or 'none'}. To label by file, "
            "study or patient, use `echo-pretrain shard SRC OUT --labels FILE --columns a,b`."
        )
    if any(map(present, table.columns.get("mask", ()))):
        raise UserError(f"{file} has a `mask` column. Masks need the source files: add them with `shard`.")
    if _has_predictions(table) and "frame" in table.columns:
        table = read_table(file, titles | {plain(title) for title in table.header if title.startswith("p_")})
    return table


def _has_predictions(table: Table) -> bool:
    return any(title.startswith(PREDICTION) for title in table.header)


def _match_rows(table: Table, earlier: Earlier, notes: list[str]) -> dict[str, list[int]]:
    """Map each stored clip's key to its rows. A row that contradicts the index is an error."""
    rows_by_key: dict[str, list[int]] = {}
    unmatched_lines = []
    failed_count = 0
    has_predictions = _has_predictions(table)
    for row, (line, cells) in enumerate(zip(table.lines, table.rows(), strict=True)):
        key = cells["key"].casefold()
        clip = earlier.clips.get(key)
        where = f"Line {line} of {table.file}"
        if clip is None:
            unmatched_lines.append(line)
        elif has_predictions and cells.get("error"):
            failed_count += 1
        elif (
            PATIENT_HASH.fullmatch(cells.get("patient", "")) and cells["patient"] not in clip.list_id_links()
        ):
            raise UserError(f"{where} gives the clip {key} another patient than the index. Correct the row.")
        # In the predictions of a cross-validation, `split` is the fold's.
        elif not has_predictions and split_name(cells.get("split", ""), where) not in ("", clip.split):
            raise UserError(
                f"{where} has the split {cells['split']!r}, but the clip {key} is stored in {clip.split}. "
                "No clip changes split: correct or delete the column."
            )
        else:
            rows_by_key.setdefault(key, []).append(row)
    matched_count = len(table.lines) - len(unmatched_lines)
    if matched_count <= ALMOST_NONE * len(table.lines) and matched_count <= ALMOST_NONE * len(earlier.clips):
        raise UserError(
            f"{table.file} does not fit the data set: {matched_count:,} of {len(table.lines):,} rows match. "
            f"Its `key` column has {listed(table.columns['key'][:3]) or 'nothing'}, and the index has "
            f"{listed(earlier.table['key'][:3].to_pylist())}."
        )
    if unmatched_lines:
        lines = ", ".join(map(str, unmatched_lines[:10])) + ", ..." * (len(unmatched_lines) > 10)
        notes.append(f"{len(unmatched_lines):,} rows have a key that is not in the data set: lines {lines}.")
    if failed_count:
        notes.append(f"{failed_count:,} rows have an `error` instead of a prediction, and are not used.")
    return rows_by_key


def _build_entries(table: Table, selected: dict[str, str], rows_by_key: dict[str, list[int]]) -> list[Entry]:
    columns = {
        name: [cell and unescape_cell(cell) for cell in read_label_cells(table, key)]
        for name, key in selected.items()
    }
    patient_ids = next((table.columns[name] for name in ROLES["patient"] if name in table.columns), None)
    has_frames = _has_predictions(table) and "frame" in table.columns
    entries = []
    for key, rows in rows_by_key.items():
        labels: dict[str, str | None] = {}
        for name, cells in columns.items():
            title = table.get_title(selected[name])
            filled = {row: cell for row in rows if (cell := cells[row]) is not None}
            if has_frames and len(filled) > 1:
                labels[name] = _pool_frames(table, title, filled)
            else:
                labels[name] = _merge_rows(table, title, filled)
        facts = Facts(patient_ids[rows[0]] if patient_ids else "", labels=labels)
        entries.append(Entry(key, 0, "", facts, key=key))
    return entries


def _merge_rows(table: Table, title: str, cells: dict[int, str]) -> str | None:
    first_row, first = next(iter(cells.items()), (0, None))
    for row, cell in cells.items():
        if not same(cell, first):
            raise UserError(
                f"Lines {table.lines[first_row]} and {table.lines[row]} of {table.file} name the same clip, "
                f"but disagree on {title!r}: {first!r} and {cell!r}. Correct or remove one."
            )
    return first


def _pool_frames(table: Table, title: str, cells: dict[int, str]) -> str:
    """Reduce the rows of a frame-level model to the class of highest mean probability, or the mean value."""
    prefix = f"p{title.removeprefix(PREDICTION)}_"
    probabilities = {
        column.removeprefix(prefix): sum(number(table.columns[plain(column)][row]) or 0 for row in cells)
        for column in table.header
        if title.startswith(PREDICTION) and column.startswith(prefix)
    }
    if probabilities:
        return max(probabilities, key=probabilities.__getitem__)
    numbers = [value for cell in cells.values() if (value := number(cell)) is not None]
    return (
        repr(fmean(numbers)) if len(numbers) == len(cells) else Counter(cells.values()).most_common(1)[0][0]
    )
