"""Public data sets, recognised by their own files anywhere in the archive."""

from __future__ import annotations

from shards.archive import Archive
from shards.layouts import camus, cardiacnet, echonet, mimic, tmed

LAYOUTS = {
    "EchoNet-Dynamic": echonet.dynamic,
    "EchoNet-Pediatric": echonet.pediatric,
    "CAMUS": camus.describe,
    "CardiacNet": cardiacnet.describe,
    "MIMIC-IV-ECHO": mimic.describe,
    "TMED-2": tmed.describe,
}


def recognise(archive: Archive) -> list[str]:
    """Give each file of a known layout its facts, and say what was found."""
    notes = []
    for name, describe in LAYOUTS.items():
        count, labels = 0, set[str]()
        for entry, facts in describe(archive):
            entry.facts = facts
            count += 1
            labels.update(facts.labels)
        if count:
            notes.append(f"Found {name}: {count:,} files; labels: {', '.join(sorted(labels)) or 'none'}.")
    return notes
