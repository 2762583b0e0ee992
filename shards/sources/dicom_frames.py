"""Split encapsulated DICOM pixel data into the compressed streams of its frames."""

from __future__ import annotations

import re
import struct
from typing import IO

import pydicom
from pydicom import uid
from pydicom.encaps import generate_fragments

from shards.sources.clip import Rejected

ITEM_TAG = b"\xfe\xff\x00\xe0"
ITEM_HEADER_BYTES = 8
ENCAPSULATED_PIXELS_HEADER = re.compile(rb"\xe0\x7f\x10\x00O[BW]\x00\x00\xff{4}")
JPEG_START = re.compile(rb"\xff\xd8\xff|\xff\x4f\xff\x51|\x00\x00\x00\x0cjP  ")  # JPEG 2000 is bare or boxed
JPEG_END = re.compile(rb"\xff\xd9[\x00\xff]?$")
RLE_START = re.compile(rb"[\x01-\x0f]\x00{3}\x40\x00{3}")  # the segment count and the first segment's offset


def read_undelimited_pixels(stream: IO[bytes], declared_count: int) -> bytes | None:
    """Read pixel data that lack their sequence delimiter, from `stream` at the Pixel Data element.

    Returns None if an item is cut short or fewer than `declared_count` frames are present.
    """
    if not ENCAPSULATED_PIXELS_HEADER.fullmatch(stream.read(12)):
        return None
    items = []
    while len(header := stream.read(ITEM_HEADER_BYTES)) == ITEM_HEADER_BYTES and header[:4] == ITEM_TAG:
        length = int.from_bytes(header[4:], "little")
        items.append(header + stream.read(length))
        if len(items[-1]) < ITEM_HEADER_BYTES + length:
            return None
    starts = [
        JPEG_START.match(item, ITEM_HEADER_BYTES) or RLE_START.match(item, ITEM_HEADER_BYTES)
        for item in items
    ]
    return b"".join(items) if sum(map(bool, starts)) >= declared_count else None


def read_fragments(tags: pydicom.Dataset) -> tuple[bytes, list[bytes]]:
    """Returns the basic offset table and the fragments."""
    try:
        offset_table, *fragments = generate_fragments(tags.PixelData)
    except (ValueError, struct.error) as error:
        raise Rejected("truncated", str(error)) from error
    return offset_table, fragments


def split_frames(tags: pydicom.Dataset, declared_count: int) -> list[bytes | None]:
    """One stream for each frame. A frame without its header is None, so that later ones keep their times."""
    is_rle = tags.file_meta.TransferSyntaxUID == uid.RLELossless
    start_pattern = RLE_START if is_rle else JPEG_START
    offset_table, fragments = read_fragments(tags)
    offsets = {offset for (offset,) in struct.iter_unpack("<I", offset_table[: len(offset_table) // 4 * 4])}
    has_one_fragment_each = len(fragments) == declared_count
    frames: list[list[bytes]] = []
    position = 0
    for fragment in fragments:
        if (
            not frames
            or start_pattern.match(fragment)
            or (has_one_fragment_each and not any(fragment))
            or (position in offsets and len(offsets) == declared_count)
            or (not is_rle and JPEG_END.search(frames[-1][-1][-3:]))
        ):
            frames.append([])
        frames[-1].append(fragment)
        position += ITEM_HEADER_BYTES + len(fragment)
    streams = [b"".join(parts) if start_pattern.match(parts[0]) else None for parts in frames]
    if not any(streams):
        raise Rejected("truncated", "there are no frames")
    return streams


def reassign_huffman_tables(frame: bytes) -> bytes:
    """Point the chroma components of a lossless JPEG at Huffman table 1, if that table is defined and unused.

    Some encoders code chroma with table 1 but write table 0 in the scan header.
    """
    scan = re.search(rb"\xff\xda\x00\x0c\x03.\x00.\x00.\x00", frame, re.DOTALL)
    if not scan or not re.search(rb"\xff\xc4..\x01", frame[: scan.start()], re.DOTALL):
        return frame
    repaired = bytearray(frame)
    repaired[scan.start() + 8] = repaired[scan.start() + 10] = 0x10
    return bytes(repaired)
