"""DICOM tags: identity, timing, spacing and the screen's regions."""

from __future__ import annotations

import io
import math
from contextlib import suppress
from itertools import accumulate, compress
from typing import Any

import pydicom
from pydicom import uid
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from shards.location import Location
from shards.sources.clip import Clip, Header, Region, Rejected, Skipped, check_limits, even_times
from shards.sources.dicom_frames import read_undelimited_pixels
from shards.sources.dicom_pixels import decode

# Single and multi-frame, current and retired.
ULTRASOUND_CLASSES = {f"1.2.840.10008.5.1.4.1.1.{end}" for end in ("3", "3.1", "6", "6.1")}
SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.7"
REGION_MODES = {1: "b-mode", 2: "m-mode", 3: "spectral"}
CENTIMETRES = 3
LONGEST_SCANNER = 80
IDENTIFYING_TAGS = (
    "PatientName",
    "OtherPatientIDs",
    "StudyID",
    "SOPInstanceUID",
    "ReferringPhysicianName",
    "PerformingPhysicianName",
    "OperatorsName",
)


def read_header(file: Location, head: bytes) -> Header:
    tags = _tags(file, head)
    _check_kind(tags)
    check_limits(1, tags.Rows, tags.Columns)
    patient, accession, date = (_text(tags, name) for name in ("PatientID", "AccessionNumber", "StudyDate"))
    identifiers = [text for name in IDENTIFYING_TAGS if (text := _text(tags, name))]
    return Header(
        "dicom",
        frames=_get_declared_frame_count(tags),
        patient=patient,
        study_uid=_text(tags, "StudyInstanceUID"),
        accession=accession,
        date=date.replace(".", "").replace("-", ""),
        scanner=_scanner(tags, [patient, accession, date, *identifiers]),
        identifiers=identifiers,
    )


def _scanner(tags: pydicom.Dataset, identifiers: list[str]) -> str:
    """The only text that is copied from the tags, and not where it repeats an identifier."""
    secrets = [*identifiers, _text(tags, "PatientBirthDate"), _text(tags, "InstitutionName")]
    words = {word for text in secrets for word in text.casefold().split("^") if len(word) > 3}
    names = (_text(tags, name) for name in ("Manufacturer", "ManufacturerModelName"))
    safe = (name for name in names if not any(word in name.casefold() for word in words))
    return " ".join(" ".join(safe).split())[:LONGEST_SCANNER]


def read_clip(file: Location) -> Clip:
    with file.open() if file.is_local else io.BytesIO(file.read()) as stream:
        tags = pydicom.dcmread(stream, force=True)
        if "PixelData" not in tags:  # pydicom drops every tag if the pixel data lack their delimiter
            stream.seek(0)
            tags = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
            tags.add_new("PixelData", "OB", read_undelimited_pixels(stream, _get_declared_frame_count(tags)))
    if "TransferSyntaxUID" not in tags.file_meta:
        implicit = tags.original_encoding[0]
        tags.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
        )
    _check_kind(tags)  # again, since a cached header may come from an earlier version
    clip, is_intact = decode(tags, _get_declared_frame_count(tags))
    if times := list(compress(_times(tags, len(is_intact)) or (), is_intact)):
        clip.times = [time - times[0] for time in times]
    _measure(clip, tags)
    return clip


def _get_declared_frame_count(tags: pydicom.Dataset) -> int:
    return max(1, int(_number(tags, "NumberOfFrames") or 1))


def _tags(file: Location, head: bytes) -> pydicom.Dataset:
    """The tags before the pixels. Most headers fit in the bytes already fetched."""
    with suppress(Exception):
        stream = io.BytesIO(head)
        tags = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
        if stream.tell() < len(head) and "Rows" in tags:
            return tags
    with file.open() as whole:
        try:
            return pydicom.dcmread(whole, stop_before_pixels=True, force=True)
        except Exception as error:
            if whole.read(1):
                raise
            raise Rejected("truncated", "the file ends inside its header") from error


def _check_kind(tags: pydicom.Dataset) -> None:
    sop_class = _text(tags, "SOPClassUID") or _text(tags.file_meta, "MediaStorageSOPClassUID")
    modality = _text(tags, "Modality").upper()
    is_ultrasound = sop_class in ULTRASOUND_CLASSES
    if not _number(tags, "Rows") or not _number(tags, "Columns"):
        if is_ultrasound or sop_class.startswith(SECONDARY_CAPTURE) or not uid.UID(sop_class).keyword:
            raise Rejected("truncated", "the header stops before the image is described")
        raise Skipped("DICOM without an image")
    if modality not in ("US", "") and not (is_ultrasound and modality == "OT"):
        raise Skipped("another modality", modality)
    if sop_class == uid.EnhancedUSVolumeStorage or _is_philips_volume(tags):
        raise Skipped("3D volume")
    if "THUMBNAIL" in _text(tags, "ImageType").upper():
        raise Skipped("thumbnail")


def _is_philips_volume(tags: pydicom.Dataset) -> bool:
    """QLAB's Cartesian export stacks slices as if they were frames. MITK knows it by this private creator."""
    return "Philips3D" in tags.private_creators(0x3001)


def _times(tags: pydicom.Dataset, count: int) -> list[float] | None:
    frame_time = _number(tags, "FrameTime")
    # PS3.3 C.7.6.5.1.1: the pointer says which of the two tags applies.
    uses_frame_time = frame_time and _numbers(tags, "FrameIncrementPointer") == [Tag("FrameTime")]
    steps = [] if uses_frame_time else _numbers(tags, "FrameTimeVector")
    # The standard starts the vector with a zero, which some scanners leave out.
    steps = steps if len(steps) == count - 1 and steps[:1] != [0] else steps[1:count]
    if len(steps) == count - 1 and steps and min(steps) > 0:
        return [0.0, *(total / 1000 for total in accumulate(steps))]
    return even_times(count, 1000 / frame_time if frame_time else _number(tags, "CineRate"))


def _measure(clip: Clip, tags: pydicom.Dataset) -> None:
    """Fill in regions, spacing and aspect, each from the most direct tag that has it."""
    for name in ("PixelAspectRatio", "PixelSpacing"):
        sides = _numbers(tags, name)
        if len(sides) == 2 and min(sides) > 0:
            clip.aspect = sides[0] / sides[1]
            clip.spacing = sides[1] if name == "PixelSpacing" else None
    items = [
        item
        for item in tags.get("SequenceOfUltrasoundRegions") or ()
        if item.get("RegionSpatialFormat") in REGION_MODES
    ]
    regions = [_region(item) for item in items]
    if not all(region.right <= tags.Columns + 1 and region.bottom <= tags.Rows + 1 for region in regions):
        return  # The image was scaled down after the regions were written, so their spacing is wrong too.
    clip.regions = regions
    scales = []
    for item, region in zip(items, regions, strict=True):
        units = {item.get("PhysicalUnitsXDirection"), item.get("PhysicalUnitsYDirection")}
        width, height = (abs(_number(item, f"PhysicalDelta{axis}") or 0) for axis in "XY")
        if region.mode == "b-mode" and units == {CENTIMETRES} and width and height:
            scales.append((width, height))
    if scales:
        width, height = scales[0]
        clip.aspect = height / width
        # PS3.3 C.8.5.5 calibrates each region, so two panes of different depths have no common spacing.
        is_uniform = all(math.isclose(other, width, rel_tol=0.01) for other, _ in scales)
        clip.spacing = 10 * width if is_uniform else None


def _region(item: pydicom.Dataset) -> Region:
    left, top, right, bottom = (
        max(0, int(_number(item, f"RegionLocation{corner}") or 0))
        for corner in ("MinX0", "MinY0", "MaxX1", "MaxY1")
    )
    return Region(REGION_MODES[item.RegionSpatialFormat], left, top, right + 1, bottom + 1)


def _value(tags: pydicom.Dataset, name: str) -> Any:
    """One malformed tag must not cost the file."""
    try:
        return tags.get(name)
    except (ValueError, TypeError, OverflowError):
        return None


def _text(tags: pydicom.Dataset, name: str) -> str:
    return str(_value(tags, name) or "").strip()


def _numbers(tags: pydicom.Dataset, name: str) -> list[float]:
    value = _value(tags, name)
    try:
        numbers = [float(item) for item in (value if isinstance(value, MultiValue | list) else [value])]
    except (ValueError, TypeError):
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _number(tags: pydicom.Dataset, name: str) -> float | None:
    return next(iter(_numbers(tags, name)), None)
