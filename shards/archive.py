"""The files of an archive, and what is known of each before any is decoded."""

from __future__ import annotations

import os
import posixpath
import stat
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from fsspec.utils import tokenize

from shards.errors import UserError
from shards.location import Location
from shards.masks import MaskSource
from shards.sources.clip import Header, Rejected, Skipped

# Folders that hold copies or leftovers, never originals.
LITTER = ("__MACOSX", "$RECYCLE.BIN", "@eaDir", ".git", ".Trashes", ".snapshot", ".ipynb_checkpoints")


@dataclass(frozen=True, slots=True)
class Facts:
    """What a label table or a public layout says of one file."""

    patient: str = ""
    study: str = ""
    split: str = ""
    labels: dict[str, str | None] = field(default_factory=dict)
    mask: MaskSource | None = None
    fps: float | None = None
    cropped: bool = False  # by the data set's publishers
    other_ids: tuple[str, ...] = ()  # of the same patient, from a layout or from further columns

    def under(self, other: Facts) -> Facts:
        """These facts, where `other` is silent."""
        overridden_ids = [self.patient] if other.patient and self.patient else []
        return Facts(
            other.patient or self.patient,
            other.study or self.study,
            other.split or self.split,
            self.labels | other.labels,
            other.mask or self.mask,
            self.fps,
            self.cropped,
            (*self.other_ids, *other.other_ids, *overridden_ids),
        )


NO_FACTS = Facts()
NO_HEADER = Header("")
MASK = Skipped("mask")


@dataclass(slots=True)
class Entry:
    """One file on its way through a job. Each group of fields is filled by one stage."""

    path: str  # relative to the archive
    size: int
    stamp: str  # changes when the file is written
    facts: Facts = NO_FACTS
    failure: Rejected | None = None

    header: Header = NO_HEADER
    mask_digest: str = ""

    key: str = ""
    links: tuple[str, ...] = ()  # keyed hashes of its patient IDs and study UID
    has_patient_id: bool = False
    patient: str = ""
    study: str = ""
    anonymous: bool = False
    split: str = ""


class Archive:
    def __init__(self, source: Location, leave_out: Iterable[Location] = ()) -> None:
        """`leave_out` are this job's own folders, which may lie inside the archive."""
        with source.explained("list"):
            source.fs.invalidate_cache()
            if source.path and not source.fs.exists(source.path):
                raise UserError(f"There is nothing at {source}. Give the folder that holds the echo files.")
            self.root = source
            if source.path and source.fs.isfile(source.path):
                self.root = source.parent
                info = source.fs.info(source.path)
                found: Iterable[Entry] = [Entry(source.name, info["size"], tokenize(info))]
            elif source.is_local:
                found = _walk(source.path, "", {os.path.realpath(folder.path) for folder in leave_out})
            else:
                found = _find(source, tuple(f"{folder.path.rstrip('/')}/" for folder in leave_out))
            found = (member for entry in found for member in _expand_zip(self.root, entry))
            self.entries = {entry.path: entry for entry in sorted(found, key=lambda entry: entry.path)}
        if not self.entries:
            raise UserError(f"{source} is empty. Give the folder that holds the echo files.")
        for path, entry in self.entries.items():
            *folders, name = path.split("/")
            if name.startswith("._") or any(part in LITTER or part.endswith(".private") for part in folders):
                entry.failure = Skipped("system file")

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries.values())

    def sound(self) -> list[Entry]:
        """The files that nothing has ruled out so far."""
        return [entry for entry in self if not entry.failure]

    def same_files(self, files: Iterable[Location]) -> Iterator[Entry]:
        """The entries that are among these local files, by whatever links either is reached."""
        statuses = [Path(file.path).stat() for file in files] if self.root.is_local else []
        stamps = {(status.st_size, str(status.st_mtime_ns)) for status in statuses}
        nodes = {(status.st_dev, status.st_ino) for status in statuses}
        for entry in self:
            if (entry.size, entry.stamp) in stamps:
                status = Path(self.root.path, entry.path).stat()
                if (status.st_dev, status.st_ino) in nodes:
                    yield entry


def _expand_zip(root: Location, entry: Entry) -> list[Entry]:
    """A zip file's members, under paths such as `study.zip!/IM0001`. Any other file stands for itself."""
    name = posixpath.basename(entry.path)
    if entry.failure or not name.lower().endswith(".zip") or name.startswith("._"):
        return [entry]
    try:
        with (root / entry.path).open() as stream, zipfile.ZipFile(stream) as contents:
            members = [member for member in contents.infolist() if not member.is_dir()]
    except (zipfile.BadZipFile, PermissionError, FileNotFoundError) as error:
        return [replace(entry, failure=Rejected("unreadable", str(error)))]
    return [Entry(f"{entry.path}!/{m.filename}", m.file_size, f"crc {m.CRC}") for m in members] or [entry]


def _walk(folder: str, prefix: str, seen: set[str]) -> Iterator[Entry]:
    """Follows links, and enters each real folder once."""
    real = os.path.realpath(folder)
    if real in seen:
        return
    seen.add(real)
    for name in sorted(os.listdir(folder)):  # noqa: PTH208 (pathlib doubles the time of a large listing)
        path = f"{folder}/{name}"
        try:
            status = os.stat(path)  # noqa: PTH116 (as above)
            if stat.S_ISDIR(status.st_mode):
                yield from _walk(path, f"{prefix}{name}/", seen)
            elif stat.S_ISREG(status.st_mode):
                yield Entry(prefix + name, status.st_size, str(status.st_mtime_ns))
        except OSError as error:
            yield Entry(prefix + name, 0, "", failure=Rejected("unreadable", error.strerror or ""))


def _find(folder: Location, leave_out: tuple[str, ...]) -> Iterator[Entry]:
    # s3fs does not try a listing's pages again.
    for path, info in folder.patiently(lambda: folder.fs.find(folder.path, detail=True)).items():
        if info["type"] == "file" and not path.endswith("/") and not path.startswith(leave_out):
            yield Entry(path.removeprefix(folder.path).lstrip("/"), info["size"], tokenize(info))
