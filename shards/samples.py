"""One source file -> the members of its WebDataset sample, and its row of the index."""

from __future__ import annotations

import hashlib
import zlib
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import numpy as np
import orjson

from shards.geometry import turn
from shards.location import Location
from shards.masks import MaskSource, placed_masks
from shards.sources import judged, read_clip
from shards.sources.clip import Clip, Rejected

if TYPE_CHECKING:
    from shards.preparation import Prepared

TALLEST_PNG = 1_000_000  # libpng writes no more rows


class Order(NamedTuple):
    """One file to store."""

    key: str
    tag: str  # differs whenever the sample would
    path: str
    format: str
    mask: MaskSource | None
    fps: float | None
    cropped: bool


class Sample(NamedTuple):
    members: dict[str, bytes]  # by extension
    row: dict[str, Any]


def make_sample(root: Location, size: int, codec: str, order: Order) -> Sample:
    from shards.preparation import prepare_clip

    file = root / order.path
    with judged(file):
        source = read_clip(file, order.format)
        clip = prepare_clip(source, size, cropped=order.cropped, fps=order.fps)
        masks = placed_masks(order.mask, len(clip.frames), clip.placement) if order.mask else {}
        sample = pack(order.key, clip, masks, codec)
        sample.row.update(hash_source_pixels(source, clip))
        return sample


def hash_source_pixels(source: Clip, clip: Prepared) -> dict[str, str]:
    """Return the two fingerprints that depend on neither the key, the size nor the codec.

    `content_hash` covers whole frames, so it does not depend on the sector detector. `region_hash` covers
    the imaged region, so it does not depend on the text around it. A cine is sampled: the first, middle
    and last frames each give every third row.
    """
    count = len(source.grey)
    indices = sorted({0, count // 2, count - 1})
    crop = clip.placement.crop
    keep_mask = clip.kept[crop]
    content = hashlib.sha256(repr(("content", count, clip.kept.shape)).encode())
    region = hashlib.sha256(repr(("region", count, keep_mask.shape)).encode())
    for offset, index in enumerate(indices):
        frame = turn(source.grey[index], source.orientation)
        rows = slice(offset, None, len(indices))
        content.update(np.ascontiguousarray(frame[rows]).data)
        region.update(np.ascontiguousarray(frame[crop][rows] * keep_mask[rows]).data)
    return {"content_hash": content.hexdigest()[:24], "region_hash": region.hexdigest()[:24]}


def pack(key: str, clip: Prepared, masks: dict[int, np.ndarray], codec: str) -> Sample:
    from shards.codecs import encode

    video, layout = encode(clip.frames, clip.times, codec)
    members, mask_layout = {"mp4": video}, None
    if len(masks) * clip.frames.shape[1] > TALLEST_PNG:
        raise Rejected("too large", f"it has {len(masks):,} masks, and may have {TALLEST_PNG:,} rows of them")
    if masks:
        members["png"] = png = cv2.imencode(".png", np.concatenate(list(masks.values())))[1].tobytes()
        mask_layout = {"frames": list(masks), "bytes": len(png), "crc32": zlib.crc32(png)}
    shared = {
        "key": key,
        "frames": len(clip.frames),
        "fps": clip.fps,
        "mode": clip.mode,
        "colour": clip.colour,
        "spacing": clip.spacing,
    }
    members["json"] = orjson.dumps(shared | {"times": clip.times, "video": layout, "masks": mask_layout})
    row = shared | asdict(clip.placement)
    row["mask_frames"] = len(masks)
    row["redacted_fraction"] = clip.redacted_fraction
    row["redaction_mask"] = clip.redaction_mask
    row["identity_hashes"] = ""
    row["pixel_hash"] = hashlib.sha256(np.ascontiguousarray(clip.frames).data).hexdigest()[:32]
    return Sample(members, row)
