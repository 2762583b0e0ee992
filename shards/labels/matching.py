"""Which files a table's cells name: by path, by study, or by patient."""

from __future__ import annotations

import datetime
import filecmp
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shards.archive import Entry
from shards.errors import UserError
from shards.labels.identifiers import normalize_id
from shards.labels.values import listed
from shards.location import Location
from shards.sources import without_extension

Matches = dict[str, list[Entry]]  # by cell
ABSOLUTE_PATH = re.compile(r"/|[a-zA-Z]:")
EXCEL_DAY_ZERO = datetime.date(1899, 12, 30)


class _Tier(NamedTuple):
    """One way to compare. Stricter ones go first, and a cell stops at the first that finds it a file."""

    of_cell: Callable[[str], list[str]]
    of_file: Callable[[Entry], Iterable[str]]
    is_guess: bool = False  # may not take a file that a stricter tier has given to another cell


def match_files(cells: Collection[str], entries: Sequence[Entry], root: Location, table: Location) -> Matches:
    """A path from the table or the archive, any tail of one, or a name; with or without the extension."""

    def spellings(entry: Entry) -> Iterator[str]:
        for tail in _tails(_folded(f"{root.path}/{entry.path}")):
            yield from {tail, without_extension(tail)}

    def beside_table(cell: str) -> list[str]:
        return [posixpath.normpath(posixpath.join(table.parent.path, _slashed(cell)))]

    tiers = [
        _Tier(lambda cell: [_slashed(cell)], lambda entry: [entry.path]),
        _Tier(beside_table, lambda entry: [posixpath.normpath(f"{root.path}/{entry.path}")]),
        _Tier(lambda cell: [_folded(_slashed(cell)).lstrip("/")], spellings),
        _Tier(
            lambda cell: [_unpadded(cell)],
            lambda entry: [_unpadded(without_extension(entry.path.rpartition("/")[2]))],
            is_guess=True,
        ),
    ]
    matches = _match(cells, entries, tiers)
    matches |= _match_relocated(cells, matches, entries, root, table)
    for cell, found in matches.items():
        if len(found) > 1:
            raise UserError(
                f"{cell!r} in {table} could be any of {listed((entry.path for entry in found), 3)}. "
                "Give its path from the archive's folder, with the extension."
            )
    return matches


def is_whole_path(cell: str, entry: Entry) -> bool:
    """Whether `cell` spells all of the file's path in the archive, and so cannot mean another file."""
    path = _folded(entry.path)
    return f"/{_folded(_slashed(cell))}".endswith((f"/{path}", f"/{without_extension(path)}"))


def _match_relocated(
    cells: Collection[str], matches: Matches, entries: Sequence[Entry], root: Location, table: Location
) -> Matches:
    """Match paths that were written while the archive was in another directory, such as `D:\\export`.

    That directory must be the same for all rows, and nothing may show it to differ from the archive:
    `2022/0413/IM2` does not name `0413/IM2` in the archive `2021`.
    """
    unmatched = [cell for cell in cells if cell not in matches and "/" in _slashed(cell)]
    if not unmatched:
        return {}
    by_path: dict[str, list[Entry]] = {}
    for entry in entries:
        for path in {_folded(entry.path), without_extension(_folded(entry.path))}:
            by_path.setdefault(path, []).append(entry)
    by_prefix: dict[str, Matches] = {}
    for cell in cells:
        parts = _slashed(cell).split("/")
        for start in range(1, len(parts)):
            if files := by_path.get(_folded("/".join(parts[start:]))):
                by_prefix.setdefault("/".join(parts[:start]), {})[cell] = files
                break
    overlaps = {prefix: _count_shared_directories(prefix, root.path) for prefix in by_prefix}
    max_overlap = max(overlaps.values(), default=0)
    matched_paths = {entry.path for files in matches.values() for entry in files}
    accepted: dict[str, Matches] = {}
    for prefix, candidates in by_prefix.items():
        is_absolute = not prefix or ABSOLUTE_PATH.match(prefix)
        if overlaps[prefix] < max_overlap or (matches and not is_absolute):
            continue
        free = {
            cell: files
            for cell, files in candidates.items()
            if cell not in matches and files[0].path not in matched_paths
        }
        if free and not _is_other_directory(prefix, next(iter(free.values()))[0], root, table):
            accepted.setdefault(_folded(prefix), {}).update(free)
    if len(accepted) > 1:
        raise UserError(
            f"{table} has paths under {listed(accepted, 3)}, and any of these directories could be {root}. "
            "Write paths relative to the archive, or shard the directory that holds them all."
        )
    return next(iter(accepted.values()), {})


def _count_shared_directories(prefix: str, root: str) -> int:
    """Count the trailing directory names that two paths have in common."""
    return len(set(_tails(_folded(prefix))) & set(_tails(_folded(root))))


def _is_other_directory(prefix: str, entry: Entry, root: Location, table: Location) -> bool:
    """Whether `prefix` is a numbered sibling of `root`, or exists and holds no copy of `entry`."""
    name = posixpath.basename(prefix)
    if name != root.name and re.sub(r"\d+", "0", name) == re.sub(r"\d+", "0", root.name):
        return True
    if not (root.is_local and table.is_local and name):
        return False
    for directory in (Path(table.parent.path, prefix), Path(root.parent.path, name)):
        if posixpath.isdir(directory):
            file = directory / entry.path
            return not (file.is_file() and filecmp.cmp(file, Path(root.path, entry.path), shallow=False))
    return False


def match_identifiers(
    cells: Collection[str], entries: Sequence[Entry], tags: Callable[[Entry], list[str]]
) -> Matches:
    """A file without `tags` goes by the name of one of its folders."""
    folders = _naming_folders(cells, [entry.path for entry in entries if not tags(entry)])

    def identifiers(entry: Entry) -> list[str]:
        return tags(entry) or folders.get(entry.path, [])

    tiers = [
        _Tier(lambda cell: [cell.casefold()], lambda entry: {text.casefold() for text in identifiers(entry)}),
        _Tier(lambda cell: [normalize_id(cell)], lambda e: set(map(normalize_id, identifiers(e))), True),
    ]
    matches = _match(cells, entries, tiers)
    for cell, found in matches.items():
        spellings = {
            text.casefold()
            for entry in found
            for text in identifiers(entry)
            if normalize_id(text) == normalize_id(cell)
        }
        if len(spellings) > 1:
            raise UserError(
                f"The identifier {cell!r} could be any of {listed(spellings, 3)}. A spreadsheet may have "
                "stripped its zeros: format the column as text and export it again."
            )
    return matches


def _naming_folders(cells: Collection[str], paths: list[str]) -> dict[str, list[str]]:
    """In `12/1/a.avi`, the 1 may be a visit and also a patient. The depth that fits most cells decides."""

    known = set(map(normalize_id, cells)) - {""}
    fitting = {
        path: [
            (depth, name) for depth, name in enumerate(path.split("/")[:-1]) if normalize_id(name) in known
        ]
        for path in paths
    }
    found = {(depth, normalize_id(name)) for folders in fitting.values() for depth, name in folders}
    counts = Counter(depth for depth, _ in found)
    rank = {depth: (count, -depth) for depth, count in counts.items()}
    depth_of = {name: depth for depth, name in sorted(found, key=lambda pair: rank[pair[0]])}
    ranked = {path: sorted(folders, key=lambda pair: rank[pair[0]]) for path, folders in fitting.items()}
    return {
        path: [name for depth, name in folders if depth == depth_of[normalize_id(name)]][-1:]
        for path, folders in ranked.items()
    }


def date_readings(cells: Collection[str]) -> list[dict[str, str]]:
    """Cell -> YYYYMMDD, month first and day first: each reading under which all cells are dates."""
    readings = [{cell: _date(cell, day_first) for cell in cells} for day_first in (False, True)]
    whole = [reading for reading in readings if all(reading.values())]
    if not whole:
        unread = min(([cell for cell, date in reading.items() if not date] for reading in readings), key=len)
        raise UserError(f"Cannot read the study dates {listed(unread, 3)}. Write all as 2024-01-31.")
    return whole


def _date(cell: str, day_first: bool) -> str:
    from dateutil import parser

    if re.fullmatch(r"\d{5}(\.\d+)?", cell):
        return f"{EXCEL_DAY_ZERO + datetime.timedelta(float(cell)):%Y%m%d}"
    year_first = re.match(r"\d{4}", cell) is not None
    try:
        date = parser.parse(cell, dayfirst=day_first and not year_first, ignoretz=True)
    except (ValueError, OverflowError):
        return ""
    # dateutil quietly swaps day and month where the order asked for is impossible.
    first = re.match(r"(\d{1,2})[-/. ]+\d{1,2}[-/. ]", cell)
    return "" if first and int(first[1]) != (date.day if day_first else date.month) else f"{date:%Y%m%d}"


def _match(cells: Collection[str], entries: Sequence[Entry], tiers: list[_Tier]) -> Matches:
    matches: Matches = {}
    for tier in tiers:
        waiting = [cell for cell in cells if cell and cell not in matches]
        if not waiting:
            break
        # Indexing the cells' spellings, not the files', keeps memory to the size of the table.
        forms = {cell: tier.of_cell(cell) for cell in waiting}
        found: Matches = {form: [] for cell in waiting for form in forms[cell] if form}
        taken = {entry.path for group in matches.values() for entry in group} if tier.is_guess else set()
        for entry in entries:
            for form in () if entry.path in taken else tier.of_file(entry):
                if form in found:
                    found[form].append(entry)
        for cell in waiting:
            if group := next(filter(None, map(found.get, forms[cell])), None):
                matches[cell] = group
    return matches


def _slashed(cell: str) -> str:
    return posixpath.normpath(cell.replace("\\", "/").rpartition("://")[2])


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


def _tails(path: str) -> list[str]:
    parts = path.strip("/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _unpadded(text: str) -> str:
    """As a spreadsheet leaves a number: `007` becomes `7`, and pandas makes that `7.0`."""
    match = re.fullmatch(r"0*(\d+)(\.0)?", text)
    return match[1] if match else ""
