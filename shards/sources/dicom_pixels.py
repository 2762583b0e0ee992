"""DICOM pixels. The frame count comes from the data, never from its tag."""

from __future__ import annotations

import io
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
import pydicom
import simplejpeg
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, convert_color_space, get_decoder

from shards.sources.clip import Clip, Rejected, check_limits, interleaved, to_uint8
from shards.sources.color_space import detect_ybr, select_reading
from shards.sources.dicom_frames import read_fragments, reassign_huffman_tables, split_frames

UNDEFINED_LENGTH = 0xFFFFFFFF
YBR_SPACES = ("YBR_FULL", "YBR_FULL_422")


def decode(tags: pydicom.Dataset, declared_count: int) -> tuple[Clip, list[bool]]:
    """Returns the clip, and for each frame of the file whether it is intact and so in the clip."""
    syntax = tags.file_meta.TransferSyntaxUID
    _check_whole(tags)
    if syntax in uid.MPEGTransferSyntaxes:
        from shards.sources import video

        clip = video.decode(io.BytesIO(b"".join(read_fragments(tags)[1])))
    elif not _has_decoder(syntax):
        raise Rejected("unknown transfer syntax", str(syntax))
    elif syntax.is_encapsulated:
        frames = split_frames(tags, declared_count)
        clip = _decode_compressed(tags, [frame for frame in frames if frame])
        return clip, [frame is not None for frame in frames]
    else:
        clip = _decode_native(tags)
    return clip, [True] * len(clip.grey)


def _decode_native(tags: pydicom.Dataset) -> Clip:
    if tags.SamplesPerPixel == 3 and tags.BitsAllocated == 8:
        _correct_sample_layout(tags)
    tags.NumberOfFrames = len(tags.PixelData) // _frame_bytes(tags)
    if not tags.NumberOfFrames:
        raise Rejected("truncated", "there is less than one frame of pixels")
    check_limits(int(tags.NumberOfFrames), tags.Rows, tags.Columns)
    return _as_shown(*_decode_with_pydicom(tags), tags)


def _correct_sample_layout(tags: pydicom.Dataset) -> None:
    """Rewrite the tags if the bytes are interleaved, planar or subsampled other than they say."""
    pixel_count = tags.Rows * tags.Columns
    samples = np.frombuffer(tags.PixelData, np.uint8)
    is_subsampled = tags.PhotometricInterpretation == "YBR_FULL_422"
    full_space = "YBR_FULL" if is_subsampled else tags.PhotometricInterpretation
    readings = {}
    if len(samples) >= 3 * pixel_count:
        frame = samples[: 3 * pixel_count]
        readings[full_space, 0] = frame.reshape(tags.Rows, -1, 3)
        readings[full_space, 1] = np.moveaxis(frame.reshape(3, tags.Rows, -1), 0, 2)
    if (
        tags.Columns % 2 == 0
        and len(samples) >= 2 * pixel_count
        and (is_subsampled or len(samples) % (2 * pixel_count) == 0)
    ):
        pairs = samples[: 2 * pixel_count].reshape(-1, 4)
        readings["YBR_FULL_422", 0] = pairs[:, [0, 2, 3, 1, 2, 3]].reshape(tags.Rows, -1, 3)
    tagged = tags.PhotometricInterpretation, 0 if is_subsampled else tags.get("PlanarConfiguration") or 0
    if layouts := sorted(readings, key=lambda layout: layout != tagged):
        index = select_reading([readings[layout] for layout in layouts])
        tags.PhotometricInterpretation, tags.PlanarConfiguration = layouts[index]


def _decode_compressed(tags: pydicom.Dataset, frames: list[bytes]) -> Clip:
    syntax = tags.file_meta.TransferSyntaxUID
    check_limits(len(frames), tags.Rows, tags.Columns)
    if syntax == uid.JPEGBaseline8Bit and (clip := _plain_jpeg(tags, frames)):
        return clip
    if (
        syntax == uid.RLELossless
        and tags.BitsAllocated == tags.BitsStored == 8
        and not tags.PixelRepresentation
    ):
        return _as_shown(_plain_rle(tags, frames), tags.PhotometricInterpretation, tags)
    if syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1) and _has_wrong_huffman_tables(tags, frames[0]):
        frames = [reassign_huffman_tables(frame) for frame in frames]
    return _as_shown(*_decode_streams(tags, frames), tags)


def _has_wrong_huffman_tables(tags: pydicom.Dataset, frame: bytes) -> bool:
    repaired = reassign_huffman_tables(frame)
    if repaired == frame:
        return False
    readings = {}
    for is_repaired, stream in enumerate((frame, repaired)):
        with suppress(RuntimeError):
            readings[bool(is_repaired)] = _decode_streams(tags, [stream])[0][0]
    return bool(readings) and list(readings)[select_reading(list(readings.values()))]


def _decode_streams(tags: pydicom.Dataset, frames: list[bytes]) -> tuple[np.ndarray, str]:
    tags.NumberOfFrames = len(frames)
    tags.PixelData = encapsulate(frames)
    tags.pop("ExtendedOffsetTable", None)
    # A compressed stream has its own layout, but pydicom would rearrange its pixels by this tag.
    tags.PlanarConfiguration = 0
    return _decode_with_pydicom(tags)


def _check_whole(tags: pydicom.Dataset) -> None:
    element = tags.get_item("PixelData") if "PixelData" in tags else None
    if element is None or not element.value:
        raise Rejected("truncated", "the pixel data are missing or do not end")
    declared = getattr(element, "length", UNDEFINED_LENGTH)
    if declared != UNDEFINED_LENGTH and len(element.value) < declared:
        raise Rejected("truncated", f"{len(element.value):,} of {declared:,} bytes of pixel data")


def _has_decoder(syntax: uid.UID) -> bool:
    try:
        return get_decoder(syntax).is_available
    except NotImplementedError:
        return False


def _frame_bytes(tags: pydicom.Dataset) -> int:
    samples = 2 if tags.PhotometricInterpretation == "YBR_FULL_422" else tags.SamplesPerPixel
    return tags.Rows * tags.Columns * samples * tags.BitsAllocated // 8


def _plain_jpeg(tags: pydicom.Dataset, frames: list[bytes]) -> Clip | None:
    """The fast path: libjpeg-turbo gives luma without touching chroma. None if its colors are wrong."""
    is_gray = tags.PhotometricInterpretation == "MONOCHROME2"
    if not is_gray and tags.PhotometricInterpretation not in (*YBR_SPACES, "RGB"):
        return None
    expected = (tags.Rows, tags.Columns, "Gray" if is_gray else "YCbCr")
    try:
        if any(simplejpeg.decode_jpeg_header(frame)[:3] != expected for frame in frames):
            return None
        if not is_gray and not _is_converted_correctly(tags, frames[len(frames) // 2]):
            return None
        grey = [simplejpeg.decode_jpeg(frame, "GRAY")[..., 0] for frame in frames]
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise Rejected("truncated", "a JPEG frame ends early") from error
        if "bad huffman code" in str(error).lower():
            raise Rejected("unreadable", "a JPEG frame is corrupt") from error
        return None
    if is_gray:
        return Clip(grey)
    return Clip(grey, lambda number: simplejpeg.decode_jpeg(frames[number], "RGB"))


def _is_converted_correctly(tags: pydicom.Dataset, frame: bytes) -> bool:
    """Whether the components of a JPEG `frame` are YCbCr, as libjpeg-turbo takes them to be."""
    with Image.open(io.BytesIO(frame)) as image:
        image.draft("YCbCr", (tags.Columns // 2, tags.Rows // 2))
        return detect_ybr(np.asarray(image), tags.PhotometricInterpretation in YBR_SPACES)


def _plain_rle(tags: pydicom.Dataset, frames: list[bytes]) -> np.ndarray:
    """pydicom's own decoder, without the three copies that pydicom makes around it."""
    from rle.rle import decode_frame

    planes = np.empty((len(frames), tags.SamplesPerPixel, tags.Rows, tags.Columns), np.uint8)
    for frame, target in zip(frames, planes, strict=True):
        target.ravel()[:] = np.frombuffer(decode_frame(frame, tags.Rows * tags.Columns, 8, "<"), np.uint8)
    return np.moveaxis(planes, 1, -1) if tags.SamplesPerPixel > 1 else planes[:, 0]


def _decode_with_pydicom(tags: pydicom.Dataset) -> tuple[np.ndarray, str]:
    """Returns the components as they are stored, and the color space that the file claims for them."""
    decoder = get_decoder(tags.file_meta.TransferSyntaxUID)
    plugin = "pylibjpeg" if "pylibjpeg" in decoder.available_plugins else ""
    options: dict[str, Any] = {"as_rgb": False, "view_only": True, "decoding_plugin": plugin}
    pixels, found = decoder.as_array(tags, **options)
    pixels = pixels[None] if int(found["number_of_frames"]) == 1 else pixels
    return pixels, str(found["photometric_interpretation"])


def _as_shown(pixels: np.ndarray, space: str, tags: pydicom.Dataset) -> Clip:
    if space == "PALETTE COLOR":
        return _from_palette(pixels, tags)
    if pixels.ndim == 4:
        pixels = to_uint8(pixels)
        if detect_ybr(pixels[len(pixels) // 2], space in YBR_SPACES):
            luma = [cv2.extractChannel(interleaved(frame), 0) for frame in pixels]
            return Clip(luma, lambda number: convert_color_space(pixels[number], "YBR_FULL", "RGB"))
    if space == "MONOCHROME1":
        pixels = (1 << tags.BitsStored) - 1 - pixels if pixels.dtype.kind == "u" else pixels.max() - pixels
    return Clip.from_array(pixels)


def _from_palette(indices: np.ndarray, tags: pydicom.Dataset) -> Clip:
    count, first, _ = tags.RedPaletteColorLookupTableDescriptor
    palette = _palette(tags, count or 1 << 16, first)
    palette = palette[(np.arange(1 << 8 * indices.itemsize) - first).clip(0, len(palette) - 1)]
    luma = cv2.cvtColor(palette[None], cv2.COLOR_RGB2GRAY)[0]
    grey = [cv2.LUT(frame, luma) if indices.dtype == np.uint8 else luma[frame] for frame in indices]
    return Clip(grey, lambda number: palette.take(indices[number], axis=0))


def _palette(tags: pydicom.Dataset, count: int, first: int) -> np.ndarray:
    """Entries x 3, uint8. The depth is read off the entries, since descriptors often have it wrong."""
    if "RedPaletteColorLookupTableData" in tags:
        tables = [tags[f"{name}PaletteColorLookupTableData"].value for name in ("Red", "Green", "Blue")]
        order = "<" if tags.file_meta.TransferSyntaxUID.is_little_endian else ">"
        kind = f"{order}u2" if len(tables[0]) >= 2 * count else "u1"
        entries = np.stack([np.frombuffer(table, kind)[:count] for table in tables], axis=1)
    else:
        entries = apply_color_lut(np.arange(first, first + count, dtype=np.uint16), tags)[:, :3]
    return (entries >> 8 if entries.max() > 255 else entries).astype(np.uint8)
