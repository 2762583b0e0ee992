"""removals.json: which people were removed from a data set, in a form that names nobody."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from shards.errors import UserError
from shards.location import Location

FORMAT = 1
NAME = "removals.json"


@dataclass
class Removal:
    """One removed person."""

    revision: int  # the revision that the removal publishes
    tombstones: list[str]  # `make_tombstone` of each of the person's keys, ID hashes and pixel hashes
    clip_counts: dict[str, dict[str, int]]  # manifest fingerprint -> split -> clips removed from it
    is_complete: bool = False


def make_tombstone(link: str) -> str:
    """Hash an index value again, so that it can be recognized later without being stored."""
    return hashlib.sha256(f"removed\0{link}".encode()).hexdigest()[:24]


def read_removals(directory: Location) -> list[Removal]:
    if NAME not in directory.sizes():
        return []
    file = directory / NAME
    with file.explained("read"):
        data = file.read()
    try:
        content = json.loads(data)
        if content["format"] > FORMAT:
            raise UserError(f"{file} is in a newer format. Upgrade echo-pretrain.")
        return [Removal(**fields) for fields in content["removals"]]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged ({error}). Restore it from a copy.") from error


def write_removals(directory: Location, removals: Sequence[Removal]) -> None:
    content = {"format": FORMAT, "removals": [asdict(removal) for removal in removals]}
    (directory / NAME).write(json.dumps(content, sort_keys=True).encode())


def check_removals_complete(directory: Location) -> None:
    if not all(removal.is_complete for removal in read_removals(directory)):
        raise UserError(f"A removal from {directory} was interrupted. Run the same `remove` command again.")
