"""Find a layout's files by their paths."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from shards.archive import Archive, Entry


def find(archive: Archive, pattern: str) -> Iterator[tuple[Entry, re.Match[str]]]:
    """The files whose paths end in `pattern`, in any letter case.

    The archive's own path counts too, since users point at any level of a download.
    """
    compiled = re.compile(f"/{pattern}$", re.I)
    root = posixpath.normpath(archive.root.path)
    for entry in archive.sound():
        if match := compiled.search(f"/{root}/{entry.path}"):
            yield entry, match


def folder_of(entry: Entry) -> str:
    """With its closing slash, or empty at the top."""
    return entry.path[: entry.path.rfind("/") + 1]
