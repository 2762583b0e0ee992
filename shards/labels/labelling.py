"""Attach to each file what a public layout and the user's table say of it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from shards.archive import MASK, Archive, Entry, Facts
from shards.errors import UserError
from shards.labels.columns import get_requested_titles, read_label_cells, select_columns
from shards.labels.identifiers import is_rounded_id, is_usable_id, is_usable_table_id, normalize_id
from shards.labels.matching import date_readings, is_whole_path, match_files, match_identifiers
from shards.labels.screening import archive_identifiers, screen
from shards.labels.table import Table, plain, read_table
from shards.labels.values import listed, present, same, split_name
from shards.layouts import recognise
from shards.location import Location
from shards.masks import MaskSource
from shards.options import Options
from shards.sources.clip import Skipped

# The columns with a meaning, and the plain names under which each is found, best first.
ROLES = {
    "file": ("file", "filename", "filepath", "path", "dicomfilepath"),
    "study": (
        "studyuid",
        "studyinstanceuid",
        "accession",
        "accessionnumber",
        "accessionno",
        "studyid",
        "study",
    ),
    "patient": ("patient", "patientid", "mrn", "subjectid", "subject"),
    "date": ("studydate", "examdate", "echodate", "date"),
    "split": ("split",),
    "mask": ("mask",),
}
ALMOST_NONE = 0.05


class Labelling:
    """Making one reads the table and marks the masks. `attach` needs the headers."""

    def __init__(
        self,
        archive: Archive,
        options: Options,
        known_masks: Iterable[str] = (),
        placeholder_ids: Collection[str] = (),
    ) -> None:
        self.placeholder_ids = placeholder_ids
        self.archive, self.blank_masks = archive, options.blank_masks
        file, columns = options.labels, options.columns
        self.unmatched: list[tuple[str, str]] = []
        self.notes = recognise(archive)
        wanted = get_requested_titles(columns)
        self.table = read_table(file, {*wanted, *sum(ROLES.values(), ())}) if file else None
        names = self.table.columns if self.table else {}
        self.roles = {
            role: found for role, known in ROLES.items() if (found := [n for n in known if n in names])
        }
        if self.table and not {"file", "study", "patient"} & self.roles.keys():
            raise UserError(
                f"{file} has no column that names a file, study or patient; it has "
                f"{listed(self.table.header) or 'none'}. "
                "Call one `file`, `accession`, `study_uid` or `patient`."
            )
        self.columns = self._choose(columns)
        self.masks = self._find_masks(self.table) if self.table and "mask" in self.roles else {}
        for path in known_masks:
            if path in archive.entries:
                archive.entries[path].failure = MASK

    def attach(self) -> list[str]:
        """Returns what the user should hear before encoding starts."""
        if not self.table:
            return self.notes
        table = self.table
        entries = [entry for entry in self.archive if not isinstance(entry.failure, Skipped)]
        self._check_rounded_ids(table)
        found = self._match(table, entries)
        contradicted = self._drop_contradictions(table, found, entries)
        labels = {name: read_label_cells(table, key) for name, key in self.columns.items()}
        said: dict[str, tuple[int, Facts]] = {}
        for row, group in enumerate(found):
            facts = self._facts(table, row, labels) if group else Facts()
            for entry in group:
                first, before = said.get(entry.path, (row, facts))
                said[entry.path] = first, facts if first == row else _merged(table, first, before, row, facts)
        self._report(table, found, entries, said)
        if contradicted:
            self.unmatched += [("row names another patient than the file", text) for text in contradicted]
            self.notes.append(
                f"{len(contradicted):,} matches are not used, because the row's patient differs from the "
                "file's. They are listed in unmatched.csv."
            )
        for entry in entries:
            if entry.path in said:
                entry.facts = entry.facts.under(said[entry.path][1])
        identifiers = archive_identifiers(entries) if self.columns else set()
        for name, key in self.columns.items():
            screen(name, table.get_title(key), entries, identifiers)
        self.table = None  # a large one is worth freeing
        return self.notes

    def _choose(self, wanted: Sequence[str]) -> dict[str, str]:
        """Name in the index -> plain name in the table. A layout's labels come without being asked for."""
        header = self.table.header if self.table else []
        given = {name for entry in self.archive for name in entry.facts.labels}
        columns = select_columns(self.table, wanted, self.notes, given)
        spare = [name for name in header if plain(name) not in sum(ROLES.values(), ())]
        if spare and not wanted:
            self.notes.append(f"No label is copied. To copy some, name them in --columns: {listed(spare)}.")
        return columns

    def _cell(self, table: Table, role: str, row: int) -> str:
        return (present(table.columns[self.roles[role][0]][row]) or "") if role in self.roles else ""

    def _cells(self, table: Table, role: str) -> list[str]:
        return [self._cell(table, role, row) for row in range(len(table.lines))]

    def _find_masks(self, table: Table) -> dict[str, Location]:
        cells = set(self._cells(table, "mask")) - {""}
        root, masks = self.archive.root, {}
        # A path from the table comes first, lest a mask outside the archive lose to a namesake inside.
        for cell in cells if table.file.is_local else ():
            path = Path(table.file.path).parent / cell.replace("\\", "/")
            if os.path.isfile(path):  # noqa: PTH113 (pathlib raises on a name that is too long)
                masks[cell] = Location(path)
        for entry in self.archive.same_files(masks.values()):
            entry.failure = MASK
        entries = [entry for entry in self.archive if not entry.failure or entry.failure is MASK]
        for cell, (entry,) in match_files(cells - masks.keys(), entries, root, table.file).items():
            entry.failure, masks[cell] = MASK, root / entry.path
        return masks

    def _match(self, table: Table, entries: list[Entry]) -> list[list[Entry]]:
        """Each row's files, by the most specific thing that the table names."""
        if "file" in self.roles:
            cells = self._cells(table, "file")
            files = match_files(set(cells), entries, self.archive.root, table.file)
            return [files.get(cell, []) for cell in cells]
        ways = []
        for name in self.roles.get("study", ()):
            studies = match_identifiers(set(table.columns[name]), entries, _study_names)
            ways.append([studies.get(cell, []) for cell in table.columns[name]])
        if "patient" in self.roles and ("date" in self.roles or not ways):
            cells = self._cells(table, "patient")
            patients = match_identifiers(set(cells), entries, _patient_names)
            found = [patients.get(cell, []) for cell in cells]
            ways.append(self._on_dates(table, found) if "date" in self.roles else found)
        return max(ways, key=lambda found: sum(map(bool, found)))

    def _check_rounded_ids(self, table: Table) -> None:
        columns = (table.columns[name] for name in self.roles.get("patient", ()))
        for line, cell in (pair for column in columns for pair in zip(table.lines, column, strict=True)):
            if "+" in cell and is_rounded_id(cell):
                raise UserError(
                    f"Line {line} of {table.file} has the patient {cell!r}, which a spreadsheet has rounded. "
                    "Format the column as text and export it again."
                )

    def _drop_contradictions(self, table: Table, found: list[list[Entry]], entries: list[Entry]) -> list[str]:
        """Remove from `found` each file whose patient ID contradicts its row's, and describe those matches.

        A table may use its own codes instead of the files' IDs. A differing ID is a contradiction only if
        it belongs to other files, or if most rows do use the files' IDs.
        """
        if "patient" not in self.roles:
            return []
        file_ids = {
            entry.path: {
                normalize_id(name)
                for name in _patient_names(entry)
                if is_usable_id(name, self.placeholder_ids)
            }
            for entry in entries
        }
        # One study may have been exported under two IDs.
        study_ids: dict[str, set[str]] = {}
        for entry in entries:
            if is_usable_id(entry.header.study_uid, self.placeholder_ids):
                study_ids.setdefault(entry.header.study_uid, set()).update(file_ids[entry.path])
        cells = self._cells(table, "patient")
        comparable = [
            (row, entry, normalize_id(cell) in study_ids.get(entry.header.study_uid, file_ids[entry.path]))
            for row, cell in enumerate(cells)
            if is_usable_table_id(cell, self.placeholder_ids)
            for entry in found[row]
            if file_ids[entry.path]
        ]
        uses_file_ids = 2 * sum(is_equal for *_, is_equal in comparable) >= len(comparable)
        archive_ids = set().union(*file_ids.values())
        rejected: dict[int, set[str]] = {}
        for row, entry, is_equal in comparable:
            if is_equal or not (uses_file_ids or normalize_id(cells[row]) in archive_ids):
                continue
            if not is_whole_path(self._cell(table, "file", row), entry):
                rejected.setdefault(row, set()).add(entry.path)
            elif self.columns or self._cell(table, "mask", row):
                raise UserError(
                    f"Line {table.lines[row]} of {table.file} gives {entry.path} the patient {cells[row]!r}, "
                    f"but the file's patient ID is {_patient_names(entry)[0]!r}. Correct the row. If both "
                    "IDs are one person's, shard once with only the `file` and `patient` columns, then add "
                    "the labels from a table without `patient`. If the file's ID identifies nobody, list it "
                    "in --placeholder-ids."
                )
        for row, paths in rejected.items():
            found[row] = [entry for entry in found[row] if entry.path not in paths]
        return [f"line {table.lines[row]}: {path}" for row in rejected for path in sorted(rejected[row])]

    def _on_dates(self, table: Table, found: list[list[Entry]]) -> list[list[Entry]]:
        cells = self._cells(table, "date")
        readings = [
            [
                [e for e in group if e.header.date == dates.get(cell)]
                for cell, group in zip(cells, found, strict=True)
            ]
            for dates in date_readings(
                {cell for cell, group in zip(cells, found, strict=True) if cell and group}
            )
        ]
        best = max(readings, key=lambda reading: sum(map(bool, reading)))
        for reading in readings:
            for row, group in enumerate(reading):
                if group and group != best[row]:
                    raise UserError(
                        f"The date {cells[row]!r} on line {table.lines[row]} of {table.file} could be "
                        "day first or month first. Write dates as 2024-01-31."
                    )
        return best

    def _facts(self, table: Table, row: int, labels: dict[str, list[str | None]]) -> Facts:
        mask = self._cell(table, "mask", row)
        split = self._cell(table, "split", row)
        where = f"Line {table.lines[row]} of {table.file}" if mask or split else ""
        if mask and mask not in self.masks:
            raise UserError(
                f"{where} names the mask {mask!r}, which is not there. Correct or empty the cell."
            )
        other_ids = (table.columns[name][row] for name in self.roles.get("patient", ())[1:])
        return Facts(
            patient=self._cell(table, "patient", row),
            study=self._cell(table, "study", row),
            split=split_name(split, where),
            labels={name: cells[row] for name, cells in labels.items()},
            mask=MaskSource(self.masks[mask], blank=self.blank_masks) if mask else None,
            other_ids=tuple(filter(present, other_ids)),
        )

    def _report(self, table: Table, found: list[list[Entry]], entries: list[Entry], said: dict) -> None:
        role = next(role for role in ("file", "study", "patient") if role in self.roles)
        rows = sum(map(bool, found))
        counts = f"{rows:,} of {len(found):,} rows match, and label {len(said):,} of {len(entries):,} files"
        if rows <= ALMOST_NONE * len(found) and len(said) <= ALMOST_NONE * len(entries):
            tags = {"study": _study_names, "patient": _patient_names}.get(role)
            theirs = listed({name for e in entries[:3] for name in (tags and tags(e)) or [e.path]}, 3)
            mine = listed(set(self._cells(table, role)[:3])) or "nothing"
            dates = " Study dates must match too." if "date" in self.roles and role != "file" else ""
            raise UserError(
                f"{table.file} does not fit the archive: {counts}. Its {role} column has "
                f"{mine}, and the archive has {theirs}.{dates}"
            )
        self.unmatched = [
            ("row without a file", f"line {table.lines[row]}: {self._cell(table, role, row)}")
            for row, group in enumerate(found)
            if not group
        ] + [("file without a row", entry.path) for entry in entries if entry.path not in said]
        listing = " The rest are listed in unmatched.csv, in the private folder." if self.unmatched else ""
        self.notes.append(f"Labels: {counts}.{listing}")


def _merged(table: Table, first: int, one: Facts, row: int, other: Facts) -> Facts:
    def cells(facts: Facts) -> Iterator[tuple[str, str | None]]:
        yield from (("patient", normalize_id(facts.patient)), ("split", facts.split), *facts.labels.items())
        yield "mask", facts.mask.file.path if facts.mask and facts.mask.file else None

    for (name, mine), (_, theirs) in zip(cells(one), cells(other), strict=True):
        if mine and theirs and not same(mine, theirs):
            raise UserError(
                f"Lines {table.lines[first]} and {table.lines[row]} of {table.file} name the same file, but "
                f"disagree on {name!r}: {mine!r} and {theirs!r}. Correct or remove one."
            )
    return one.under(replace(other, labels={name: value for name, value in other.labels.items() if value}))


def _study_names(entry: Entry) -> list[str]:
    return [name for name in (entry.header.study_uid, entry.header.accession, entry.facts.study) if name]


def _patient_names(entry: Entry) -> list[str]:
    return [name for name in (entry.header.patient, entry.facts.patient) if name]
