"""Write a small data set straight from arrays, through the real encoder, tar writer and index."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from shards import Dataset
from shards.geometry import Placement
from shards.index import SCHEMA
from shards.indexing import next_revision
from shards.location import Location
from shards.manifest import SPLITS, manifest_name
from shards.preparation import Prepared
from shards.redaction import describe_redaction
from shards.samples import pack
from shards.writer import write_shard


def noise_clips(count, frames=8, size=32, channels=1, seed=0):
    """Distinct blocky clips, which survive compression well."""
    blocks = np.random.default_rng(seed).integers(0, 256, (count, frames, size // 8, size // 8, channels))
    return list(blocks.astype(np.uint8).repeat(8, axis=2).repeat(8, axis=3))


def write_dataset(
    out,
    clips,
    *,
    patients=None,
    splits="train",
    labels=None,
    fps=30.0,
    masks=None,
    spacing=None,
    kept=None,
    clips_per_shard=4,
    codec="jpeg",
):
    """Store `clips` (uint8, T x S x S, or with 1 or 3 channels) unmasked at a path or URL, and open them.

    `patients`, `splits`, `fps`, `spacing` and `masks` (frame number -> S x S labels) are one value for
    all clips or a list with one each; `labels` maps a column to a list. Clip i has the key `clip{i:06d}`.
    Rows are in the given order within each split, training first. `kept` has a boolean S x S mask for each
    clip, of which the index records the complement as redacted.
    """
    folder = Location(out)
    if folder.is_local:
        Path(folder.path).mkdir(parents=True, exist_ok=True)

    def each(value):
        return list(value) if isinstance(value, list | tuple | np.ndarray) else [value] * len(clips)

    patients = (
        [f"patient{number:06d}" for number in range(len(clips))] if patients is None else each(patients)
    )
    splits, fps, masks, spacing = map(each, (splits, fps, masks, spacing))
    size = clips[0].shape[1]

    def sample(number, shard):
        frames = np.ascontiguousarray(clips[number]).reshape(len(clips[number]), size, size, -1)
        times = [n / fps[number] for n in range(len(frames))] if fps[number] and len(frames) > 1 else None
        placement = Placement(1, size, size, 0, 0, size, size, size, size)
        whole = np.full((size, size), 255, np.uint8)
        keep_mask = whole if kept is None else whole * kept[number]
        redaction = describe_redaction(whole, keep_mask, placement)
        clip = Prepared(frames, times, "b-mode", spacing[number], placement, keep_mask > 0, *redaction)
        packed = pack(f"clip{number:06d}", clip, dict(sorted((masks[number] or {}).items())), codec)
        patient = str(patients[number])
        packed.row.update(patient=patient, study=patient, anonymous=False, scanner="", shard=shard)
        return packed

    order, receipts = [], []
    for split in SPLITS:
        numbers = [number for number in range(len(clips)) if splits[number] == split]
        order += numbers
        for start in range(0, len(numbers), clips_per_shard):
            samples = [sample(number, len(receipts)) for number in numbers[start : start + clips_per_shard]]
            name = f"{split}-001-{start // clips_per_shard:06d}.tar"
            receipts.append(write_shard(folder / name, split, samples))
    table = pa.concat_tables([SCHEMA.empty_table(), *(receipt.rows for receipt in receipts)])
    for name, values in (labels or {}).items():
        table = table.append_column(name, pa.array(values).take(order))
    key_id = hashlib.sha256(b"tiny").hexdigest()[:24]
    manifest, index = next_revision(table, [receipt.shard for receipt in receipts], 1, size, codec, key_id)
    (folder / manifest.index.name).write(index)
    (folder / manifest_name(1)).write(manifest.to_bytes())
    return Dataset(out)
