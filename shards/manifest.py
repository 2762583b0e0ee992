"""The manifest: what one revision of a data set consists of. It is written last."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from shards.errors import UserError
from shards.location import Location

FORMAT = 2
SPLITS = ("train", "val", "test")
MODES = ("b-mode", "colour", "m-mode", "spectral", "3d")
CODECS = ("jpeg", "h264")
UNFINISHED = "unfinished.json"  # present from the first write of a job until its manifest
SUPERSEDED = ".superseded"  # appended to the name of a tar that only earlier revisions list


@dataclass(frozen=True)
class Shard:
    name: str
    split: str
    bytes: int
    sha256: str
    samples: int  # in the tar, counting any that the index leaves out


@dataclass(frozen=True)
class IndexFile:
    name: str
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    revision: int
    size: int
    codec: str
    key_id: str  # tells whether two data sets share a private key, and nothing about the key
    clips: int
    labels: list[str]
    index: IndexFile
    shards: list[Shard]  # the index's `shard` column counts along this list
    format: int = FORMAT
    catalogue_id: str = ""  # names the private directory's catalogue; the manifest's fingerprint if empty
    previous_fingerprints: list[str] = field(default_factory=list)  # of this revision before each removal

    @property
    def files(self) -> list[IndexFile | Shard]:
        return [self.index, *self.shards]

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self), indent=1, sort_keys=True).encode() + b"\n"

    @classmethod
    def from_bytes(cls, data: bytes, origin: Location) -> Manifest:
        try:
            fields = json.loads(data)
            if fields["format"] > FORMAT:
                raise UserError(
                    f"{origin} is in shard format {fields['format']}, and this version reads up "
                    f"to format {FORMAT}. Upgrade echo-pretrain."
                )
            fields["index"] = IndexFile(**fields["index"])
            fields["shards"] = [Shard(**shard) for shard in fields["shards"]]
            return cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{origin} is damaged ({error}). Restore it from a copy.") from error


def manifest_name(revision: int) -> str:
    return f"manifest-{revision:05d}.json"


def read_shard_range(file: Location, offset: int, length: int) -> bytes:
    """Read from a tar under either of its names: a later revision can supersede it at any time."""
    try:
        return file.read_range(offset, length)
    except FileNotFoundError:
        return (file.parent / (file.name + SUPERSEDED)).read_range(offset, length)


def revisions(names: Iterable[str]) -> list[int]:
    matches = (re.fullmatch(r"manifest-(\d{5,})\.json", name) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def read_manifest(folder: Location, revision: int | None = None) -> tuple[Manifest, str]:
    """The newest manifest, or the numbered one, and its fingerprint."""
    names = folder.sizes()
    found = revisions(names)
    if not found and UNFINISHED in names:
        raise UserError(f"{folder} is unfinished. Run the same `shard` command again to finish it.")
    if not found:
        raise UserError(
            f"There is no data set at {folder}. Make one with `echo-pretrain shard SRC OUT`, "
            "and give its OUT here."
        )
    if revision is not None and revision not in found:
        raise UserError(f"{folder} has no revision {revision}; its newest is {found[-1]}.")
    file = folder / manifest_name(revision or found[-1])
    with file.explained("read"):
        data = file.read()
    return Manifest.from_bytes(data, file), hashlib.sha256(data).hexdigest()
