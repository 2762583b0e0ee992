"""The private folder: the key, the map back to the sources, and the state of an unfinished job."""

from __future__ import annotations

import csv
import hashlib
import hmac
import io
import json
import os
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shards.archive import Archive
from shards.errors import UserError
from shards.labels.identifiers import normalize_id
from shards.location import PARTIAL, Location
from shards.sources.clip import Header
from shards.spreadsheet import csv_bytes, unescape_cell

FORMAT = 2
SHORTEST_KEY = 16
SAMPLES, SOURCES = "sample", "sources.csv"
HEADERS = "headers.json"
ID_RULES = "id-rules.json"
TOMBSTONES = "tombstones.json"


class Source(NamedTuple):
    """Where a stored clip came from."""

    file: str
    digest: str
    mask_digest: str
    patient_tag: str
    study_uid: str
    patient_name: str  # as the table or the tag spells it
    patient: str  # empty if the clip names nobody
    twin: str  # for a duplicate, the key that stands in the index in its place
    root: str = ""  # the archive that `file` is relative to; unknown in format 1


class Catalogue(NamedTuple):
    sources: dict[str, Source]  # by key
    masks: list[str]  # files of the archive that a table has called masks
    replaced: dict[str, Sequence[Any]]  # key -> index values of a clip whose file was overwritten


class IdRules(NamedTuple):
    """The normalized values of every `--placeholder-ids` and `--trusted-ids` so far."""

    placeholder_ids: frozenset[str]
    trusted_ids: frozenset[str]

    def extend(self, placeholder_ids: Iterable[str], trusted_ids: Iterable[str]) -> IdRules:
        """Listing a value in one option takes it out of the other."""
        placeholders = frozenset(map(normalize_id, placeholder_ids))
        trusted = frozenset(map(normalize_id, trusted_ids))
        return IdRules(
            (self.placeholder_ids - trusted) | placeholders, (self.trusted_ids - placeholders) | trusted
        )


class PrivateFolder:
    """Nothing is written until `create`."""

    def __init__(self, out: Location, folder: str | os.PathLike[str] | None) -> None:
        if folder is None and not out.is_local:
            raise UserError(
                f"{out} is remote, so give --private DIR: a local folder for the key and the map "
                "back to your files."
            )
        place = Location(f"{os.path.normpath(out.path)}.private" if folder is None else folder)
        if not place.is_local:
            raise UserError(f"--private must be a local folder, not {place}.")
        self.place, self.path = place, Path(place.path)
        if out.is_local and self.path.resolve().is_relative_to(Path(out.path).resolve()):
            raise UserError(f"{place} is inside {out}, and would be shared with it. Give another --private.")
        names = [name for name in place.sizes() if name != SAMPLES and not name.endswith(PARTIAL)]
        if names and "key" not in names:
            raise UserError(f"{place} holds other things and no key. Give --private a folder of its own.")
        self.set_key(b"")
        self.is_key_saved = False
        # Several data sets may share a key, and so this folder.
        self.work = f"unfinished-{hashlib.sha256(os.fsencode(out.url)).hexdigest()[:12]}"

    def create(self) -> None:
        with self.place.explained("write"):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.chmod(0o700)

    def load_key(self, key_id: str | None) -> None:
        """Read the key, or draw one. `key_id` is that of the data set being added to, if any."""
        file = self.place / "key"
        with file.explained("read"):
            self.is_key_saved = Path(file.path).exists()
            self.set_key(file.read().strip() if self.is_key_saved else self.draw_key())
        if len(self._key) < SHORTEST_KEY:
            raise UserError(f"{file} is too short for a key. Restore it from a copy.")
        if key_id not in (None, self.key_id):
            raise UserError(
                f"{self.place} does not hold this data set's key. Give --private the directory that the "
                "data set was made with."
            )

    def draw_key(self) -> bytes:
        self.set_key(secrets.token_hex(32).encode())
        return self._key

    def set_key(self, key: bytes) -> None:
        self._key = key
        self._hmac = hmac.new(key, digestmod="sha256")

    def save_key(self) -> None:
        self.create()
        file = self.path / "key"
        if not file.exists():
            (self.place / "key").write(self._key + b"\n")
            file.chmod(0o600)
        if file.read_bytes().strip() != self._key:
            raise UserError(f"Another job has just put a key in {self.place}. Run this command again.")

    @property
    def key_id(self) -> str:
        return self.hash("key id", "")

    def hash(self, kind: str, text: str) -> str:
        digest = self._hmac.copy()  # faster than setting up the key for each value
        digest.update(os.fsencode(f"{kind}\0{text}"))
        return digest.hexdigest()[:24]

    def recall_headers(self, archive: Archive) -> dict[str, str]:
        """Restore the headers of unchanged files. Returns the earlier digest of each changed file."""
        known = self.read(HEADERS, {}).get(str(archive.root), {})
        changed = {}
        for entry in archive.sound():
            size, stamp, *fields = known.pop(entry.path, (None, None))
            if (size, stamp) == (entry.size, entry.stamp):
                entry.header = Header(*fields)
            elif fields:
                changed[entry.path] = Header(*fields).digest
        return changed

    def save_headers(self, archive: Archive) -> None:
        known = {
            entry.path: (entry.size, entry.stamp, *entry.header) for entry in archive if entry.header.format
        }
        self.write(HEADERS, {str(archive.root): known})

    def catalogue(self, fingerprint: str) -> Catalogue:
        """Named by its manifest, so that a kill between writing the two cannot pair them wrongly."""
        sources, masks, *rest = self.read(_get_catalogue_name(fingerprint), ({}, []))
        replaced = rest[0] if rest else {}  # absent in format 1
        return Catalogue({key: Source(*fields) for key, fields in sources.items()}, masks, replaced)

    def save_catalogue(self, fingerprint: str, catalogue: Catalogue) -> None:
        self.write(_get_catalogue_name(fingerprint), catalogue)
        # The list may also hold the clips of other data sets that share this folder.
        rows: dict[str, Sequence[str]] = {row[0]: row for row in self._read_list(SOURCES)}
        rows.pop("key", None)
        rows |= {
            key: (key, s.file, s.patient, s.patient_name, s.twin) for key, s in catalogue.sources.items()
        }
        self.write_list(SOURCES, ("key", "file", "patient", "source_patient", "duplicate_of"), rows.values())

    def read_id_rules(self) -> IdRules:
        return IdRules(*map(frozenset, self.read(ID_RULES, ((), ()))))

    def save_id_rules(self, rules: IdRules) -> None:
        if rules != self.read_id_rules():
            self.write(ID_RULES, [sorted(values) for values in rules])

    def read_tombstones(self) -> set[str]:
        return set(self.read(TOMBSTONES, ()))

    def add_tombstones(self, tombstones: set[str]) -> None:
        if not tombstones <= (saved := self.read_tombstones()):
            self.write(TOMBSTONES, sorted(saved | tombstones))

    def erase_sources(self, catalogue_ids: Collection[str], is_removed: Callable[[str], bool]) -> None:
        """Erase the file names, tags and previews of the clips whose keys satisfy `is_removed`."""
        values: set[str] = set()
        for catalogue_id in catalogue_ids:
            for key, source in self.catalogue(catalogue_id).sources.items():
                values.update((key, source.file) if is_removed(key) else ())
        for file in self.path.glob("*.csv"):
            header, *rows = self._read_list(file.name) or [[]]
            # sources.csv may list another archive's file under the same relative path.
            width = 1 if file.name == SOURCES else None
            retained = [row for row in rows if values.isdisjoint(map(unescape_cell, row[:width]))]
            if len(retained) < len(rows):
                self.write_list(file.name, header, retained)
        if headers := self.read(HEADERS, {}):
            self.write(
                HEADERS,
                {
                    root: {p: v for p, v in files.items() if p not in values}
                    for root, files in headers.items()
                },
            )
        for page in self.path.glob(f"{SAMPLES}/page-*.png"):
            page.unlink()
        self.forget_work()
        # Last, since a rerun after a kill finds the file names here.
        for catalogue_id in catalogue_ids:
            catalogue = self.catalogue(catalogue_id)
            sources = {key: source for key, source in catalogue.sources.items() if not is_removed(key)}
            replaced = {key: fields for key, fields in catalogue.replaced.items() if not is_removed(key)}
            if len(sources) + len(replaced) < len(catalogue.sources) + len(catalogue.replaced):
                self.write(_get_catalogue_name(catalogue_id), Catalogue(sources, catalogue.masks, replaced))

    def forget_work(self, but: Iterable[str] = ()) -> None:
        kept = {self.path / name for name in but}
        for file in {*self.path.glob(f"{self.work}/*"), *self.path.glob(f"*{PARTIAL}")} - kept:
            file.unlink(missing_ok=True)
        with suppress(OSError):
            (self.path / self.work).rmdir()

    def read(self, name: str, default: Any) -> Any:
        file = self.place / name
        if not Path(file.path).exists():
            return default
        with file.explained("read"):
            try:
                stored = json.loads(file.read())
                if stored["format"] > FORMAT:
                    raise UserError(f"{file} was written by a later version. Upgrade echo-pretrain.")
                return stored["content"]
            except (ValueError, KeyError, TypeError) as error:
                raise UserError(f"{file} is damaged. Restore it from a copy, or delete it.") from error

    def write(self, name: str, content: Any) -> None:
        (self.path / name).parent.mkdir(exist_ok=True)
        (self.place / name).write(json.dumps({"format": FORMAT, "content": content}).encode())

    def write_list(self, name: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        (self.place / name).write(csv_bytes(header, rows))

    def _read_list(self, name: str) -> list[list[str]]:
        file = self.path / name
        text = file.read_bytes().decode(errors="replace") if file.exists() else ""
        return [row for row in csv.reader(io.StringIO(text, "")) if row]


def _get_catalogue_name(catalogue_id: str) -> str:
    return f"catalogue-{catalogue_id[:16]}.json"
