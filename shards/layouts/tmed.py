"""TMED-2: stills named `PATIENTsSTUDY_N.png`, and one table for each of its folds."""

from __future__ import annotations

from collections.abc import Iterator

from shards.archive import Archive, Entry, Facts
from shards.labels.table import read_table
from shards.labels.values import SPLIT_NAMES, present
from shards.layouts.search import find

LABELS = {"viewlabel": "view", "diagnosislabel": "diagnosis"}
SPLITS = ("diagnosisclassifiersplit", "viewclassifiersplit")


def describe(archive: Archive) -> Iterator[tuple[Entry, Facts]]:
    tables = sorted(
        (int(match[1]), e.path) for e, match in find(archive, r"TMED2_fold(\d+)_labeledpart\.csv")
    )
    if not tables:
        return
    table = read_table(archive.root / tables[0][1], {"querykey", *LABELS, *SPLITS})
    rows = {row.get("querykey", "").casefold(): row for row in table.rows()}
    # A patient's unlabelled images follow the labelled ones, and the diagnosis split has the last word.
    splits = {
        name.partition("s")[0]: SPLIT_NAMES[row[column].casefold()]
        for column in reversed(SPLITS)
        for name, row in rows.items()
        if row.get(column, "").casefold() in SPLIT_NAMES
    }
    for entry, match in find(archive, r"((\d+)s(\d+)_\d+\.png)"):
        row = rows.get(match[1].casefold(), {})
        labels = {label: present(row.get(column, "")) for column, label in LABELS.items()}
        if (labels["diagnosis"] or "").casefold() == "not_provided":
            labels["diagnosis"] = None
        yield entry, Facts(f"tmed {match[2]}", match[3], splits.get(match[2], "train"), labels, cropped=True)
