"""CAMUS, in its NIfTI and its MetaImage release."""

from __future__ import annotations

import re
from collections.abc import Iterator

from shards.archive import MASK, Archive, Entry, Facts
from shards.labels.values import SPLIT_NAMES, number, present
from shards.layouts.search import find, folder_of
from shards.masks import MaskSource

IMAGE = (
    r"(?:(training|testing)/)?(?:patient\d+/)?(patient\d{4})_([24])CH_(ED|ES|half_sequence|sequence)(_gt)?"
)
LABELS = {"ef": "ef", "lvef": "ef", "lvedv": "edv", "lvesv": "esv", "sex": "sex", "age": "age"}
LABELS["imagequality"] = "quality"


def describe(archive: Archive) -> Iterator[tuple[Entry, Facts]]:
    files = list(find(archive, rf"{IMAGE}\.(?:nii|nii\.gz|mhd)"))
    if not files:
        return
    masks = {}
    for entry, match in files:
        if match[5]:
            entry.failure = MASK
            masks[folder_of(entry), *match.group(2, 3, 4)] = MaskSource(archive.root / entry.path)
    splits = {
        patient.lower(): SPLIT_NAMES[match[1].lower()]
        for entry, match in find(archive, r"subgroup_(training|validation|testing)\.txt")
        for patient in _text(archive, entry).split()
    }
    infos = {
        (folder_of(entry), match[1]): dict(re.findall(r"(\w+)\s*:[ \t]*(\S+)", _text(archive, entry)))
        for entry, match in find(archive, r"Info_([24])CH\.cfg")
    }
    for entry, match in files:
        group, patient, chambers, phase, is_mask = match.groups("")
        if is_mask:
            continue
        info = {name.lower(): value for name, value in infos.get((folder_of(entry), chambers), {}).items()}
        labels = {label: present(info[name]) for name, label in LABELS.items() if name in info}
        is_clip = phase.lower().endswith("sequence")
        labels |= {"view": f"A{chambers}C", "phase": None if is_clip else phase.upper()}
        for name in ("ed", "es") if is_clip else ():
            # CAMUS counts frames from 1.
            labels[f"{name}_frame"] = str(int(info[name]) - 1) if info.get(name, "").isdigit() else None
        # The MetaImage release numbers its test patients from 1 again, and has no validation list.
        is_test = group.lower() == "testing"
        facts = Facts(
            patient=f"camus {'test ' * is_test}{patient}",
            split="test" if is_test else splits.get(patient.lower(), ""),
            labels=labels,
            mask=masks.get((folder_of(entry), patient, chambers, phase)),
            fps=number(info.get("framerate", "")),
            cropped=True,
        )
        yield entry, facts


def _text(archive: Archive, entry: Entry) -> str:
    file = archive.root / entry.path
    with file.explained("read"):
        return file.read().decode("utf-8-sig", errors="replace")
