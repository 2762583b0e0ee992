"""Count what a data set holds, from its index alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shards.dataset import Dataset
from shards.manifest import SPLITS

COLUMNS = [
    "patient",
    "study",
    "split",
    "anonymous",
    "frames",
    "fps",
    "mode",
    "colour",
    "scanner",
    "mask_frames",
]
MOST_CLASSES = 12  # a numeric column with more values is shown by its range
MOST_LINES = 30


def overview(dataset: Dataset, rows: np.ndarray | None = None) -> dict[str, Any]:
    table = dataset.index.read(COLUMNS + dataset.labels)
    if rows is not None and len(rows) < len(table):
        table = table.take(rows)
    splits = {split: table.filter(pc.equal(table["split"], split)) for split in SPLITS}
    return {
        "revision": dataset.revision,
        "fingerprint": dataset.fingerprint,
        "size": dataset.size,
        "codec": dataset.codec,
        "shards": len(dataset.manifest.shards),
        "bytes": sum(shard.bytes for shard in dataset.manifest.shards),
        **_totals(table),
        "splits": {split: _totals(part) for split, part in splits.items()},
        "scanner": _column("scanner", table, splits),
        "mode": _column("mode", table, splits),
        "labels": {name: _column(name, table, splits) for name in dataset.labels},
    }


def as_text(counts: dict[str, Any]) -> str:
    parts = [counts, *counts["splits"].values()]
    rows: list[tuple[str, list[Any]]] = [("", ["all", *SPLITS])]
    rows += [(name.replace("_", " "), [part[name] for part in parts]) for name in parts[1]]
    for name, column in {"scanner": counts["scanner"], "mode": counts["mode"], **counts["labels"]}.items():
        lines = list(column.get("values", column.get("range", {})).items())
        shown = lines[:MOST_LINES] + [("(missing)", column["missing"])] * bool(column["missing"]["all"])
        rows += [("", []), (name, [])]
        rows += [(f"  {value or '(unknown)'}", list(cells.values())) for value, cells in shown]
        rows += [(f"  and {len(lines) - MOST_LINES} more", [])] * (len(lines) > MOST_LINES)
    width = max(len(name) for name, _ in rows)
    heading = (
        f"Revision {counts['revision']}: {counts['size']} x {counts['size']} {counts['codec']}, "
        f"{counts['bytes'] / 1e6:,.1f} MB in {counts['shards']:,} shards"
    )
    lines = [(_printable(name).ljust(width) + "".join(map(_cell, cells))).rstrip() for name, cells in rows]
    return "\n".join([heading, *lines])


def _totals(table: pa.Table) -> dict[str, int]:
    def total(values: pa.ChunkedArray) -> int:
        return pc.sum(values).as_py() or 0

    named = table.filter(pc.invert(table["anonymous"]))
    return {
        "clips": len(table),
        "patients": pc.count_distinct(named["patient"]).as_py(),
        "studies": pc.count_distinct(named["study"]).as_py(),
        "frames": total(table["frames"]),
        "stills": total(pc.equal(table["frames"], 1)),
        "in_colour": total(table["colour"]),
        "with_masks": total(pc.greater(table["mask_frames"], 0)),
        "without_patient": total(table["anonymous"]),
        "without_timing": total(pc.and_(pc.greater(table["frames"], 1), pc.is_null(table["fps"]))),
    }


def _column(name: str, table: pa.Table, splits: dict[str, pa.Table]) -> dict[str, Any]:
    """Each figure is given for all clips and for each split."""
    parts = {"all": table[name]} | {split: part[name] for split, part in splits.items()}
    missing = {split: values.null_count for split, values in parts.items()}
    is_text = pa.types.is_string(table[name].type)
    if not is_text and pc.count_distinct(table[name]).as_py() > MOST_CLASSES:
        figures = {
            figure: {split: pc.call_function(figure, [values]).as_py() for split, values in parts.items()}
            for figure in ("min", "mean", "max")
        }
        return {"range": figures, "missing": missing}
    tallies = {
        split: {item["values"]: item["counts"] for item in pc.value_counts(values.drop_null()).to_pylist()}
        for split, values in parts.items()
    }
    order = sorted(tallies["all"], key=lambda value: (-tallies["all"][value] if is_text else 0, value))
    counts = {str(value): {split: tally.get(value, 0) for split, tally in tallies.items()} for value in order}
    return {"values": counts, "missing": missing}


def _cell(value: object) -> str:
    text = f"{value:,}" if isinstance(value, int) else f"{value:.4g}" if isinstance(value, float) else value
    return f"{text or '-':>12}"


def _printable(text: str) -> str:
    """A label must not be able to steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
