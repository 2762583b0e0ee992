"""MIMIC-IV-ECHO: the path names the patient and the study, as `echo-record-list.csv` does."""

from __future__ import annotations

from collections.abc import Iterator

from shards.archive import Archive, Entry, Facts
from shards.layouts.search import find


def describe(archive: Archive) -> Iterator[tuple[Entry, Facts]]:
    for entry, match in find(archive, r"p(\d\d)/p(\1\d+)/s(\d+)/\3_\d+\.dcm"):
        yield entry, Facts(patient=match[2], study=match[3])
