"""Dress a scan as a scanner would: burned-in text, an ECG trace, and a multi-frame JPEG DICOM."""

from collections.abc import Iterator

import cv2
import numpy as np
import simplejpeg
from pydicom import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.tag import Tag
from pydicom.uid import JPEGBaseline8Bit, UltrasoundMultiFrameImageStorage, generate_uid

from shards.phantom.scan import APEX, HEIGHT, RADIUS, WIDTH, Image, Scan

INSTITUTION = "SYNTHETIC HEART CLINIC"
ECG_LEFT, ECG_RIGHT, ECG_BASELINE = 12, 300, HEIGHT - 8
TEXT, BANNER, TRACE = (225, 225, 225), (28, 38, 66), (40, 210, 150)


def to_dicom(scan: Scan, instance: int) -> Dataset:
    frames = [
        simplejpeg.encode_jpeg(frame, quality=88, colorspace="RGB", colorsubsampling="422")
        for frame in _screens(scan)
    ]
    dicom = _identity(scan, instance)
    dicom.Modality = "US"
    dicom.ImageType = ["ORIGINAL", "PRIMARY"]
    dicom.Manufacturer, dicom.ManufacturerModelName = "echo-pretrain", "Phantom"
    dicom.BurnedInAnnotation = "YES"
    dicom.HeartRate = round(scan.heart_rate)
    dicom.NumberOfFrames = len(frames)
    dicom.FrameTime, dicom.CineRate = f"{1000 / scan.fps:.4f}", round(scan.fps)
    dicom.FrameIncrementPointer = Tag("FrameTime")
    dicom.SequenceOfUltrasoundRegions = [_region(scan)]
    dicom.Rows, dicom.Columns = HEIGHT, WIDTH
    dicom.SamplesPerPixel, dicom.PlanarConfiguration = 3, 0
    dicom.PhotometricInterpretation = "YBR_FULL_422"
    dicom.BitsAllocated, dicom.BitsStored, dicom.HighBit, dicom.PixelRepresentation = 8, 8, 7, 0
    dicom.LossyImageCompression = "01"
    dicom.PixelData = encapsulate(frames)
    dicom["PixelData"].VR = "OB"
    dicom.file_meta = FileMetaDataset()
    dicom.file_meta.TransferSyntaxUID = JPEGBaseline8Bit
    return dicom


def _identity(scan: Scan, instance: int) -> Dataset:
    patient = scan.patient

    def uid(role: str) -> str:
        return generate_uid(entropy_srcs=[f"phantom {patient.seed} {patient.number} {role}"])

    dicom = Dataset()
    dicom.PatientName, dicom.PatientID = patient.name, patient.identifier
    dicom.PatientBirthDate = f"{patient.born:%Y%m%d}"
    dicom.StudyDate = dicom.ContentDate = f"{patient.examined:%Y%m%d}"
    dicom.InstitutionName = INSTITUTION
    dicom.AccessionNumber = f"A{patient.identifier}"
    dicom.StudyInstanceUID, dicom.SeriesInstanceUID = uid("study"), uid("series")
    dicom.SOPClassUID, dicom.SOPInstanceUID = UltrasoundMultiFrameImageStorage, uid(str(instance))
    dicom.SeriesNumber, dicom.InstanceNumber = 1, instance
    return dicom


def _region(scan: Scan) -> Dataset:
    half_width = int(np.ceil(RADIUS * np.sin(scan.half_angle)))
    x, y = APEX.tolist()
    region = Dataset()
    region.RegionSpatialFormat = region.RegionDataType = 1  # two-dimensional tissue
    region.RegionFlags = 2
    region.RegionLocationMinX0, region.RegionLocationMaxX1 = x - half_width, x + half_width
    region.RegionLocationMinY0, region.RegionLocationMaxY1 = y, y + RADIUS
    region.ReferencePixelX0, region.ReferencePixelY0 = half_width, 0
    region.PhysicalUnitsXDirection = region.PhysicalUnitsYDirection = 3  # centimetres
    region.PhysicalDeltaX = region.PhysicalDeltaY = scan.cm_per_pixel
    return region


def _screens(scan: Scan) -> Iterator[Image]:
    overlay = _overlay(scan)
    cursors = np.linspace(ECG_LEFT, ECG_RIGHT, len(scan.phases)).astype(int)
    for frame, cursor in zip(scan.frames(), cursors, strict=True):
        screen = np.maximum(cv2.cvtColor(frame, cv2.COLOR_GRAY2RGB), overlay)
        screen[ECG_BASELINE - 14 : ECG_BASELINE + 5, cursor] = TEXT
        yield screen


def _overlay(scan: Scan) -> Image:
    patient = scan.patient
    overlay = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    overlay[:18] = BANNER
    texts = {
        (4, 13): patient.name.replace("^", ", "),
        (170, 13): patient.identifier,
        (325, 13): f"{patient.examined:%d/%m/%Y}",
        (4, 36): INSTITUTION,
        (4, 50): f"DOB {patient.born:%d/%m/%Y}",  # inside the region's box, as on many scanners
        (4, 76): f"{scan.fps:.0f} Hz",
        (4, 90): f"{scan.depth:.0f} cm",
        (340, HEIGHT - 6): f"{scan.heart_rate:.0f} bpm",
    }
    for place, text in texts.items():
        cv2.putText(overlay, text, place, cv2.FONT_HERSHEY_SIMPLEX, 0.35, TEXT, 1, cv2.LINE_AA)
    for centimetre in range(int(scan.depth) + 1):
        y = APEX[1] + round(centimetre / scan.cm_per_pixel)
        overlay[y, WIDTH - (12 if centimetre % 5 == 0 else 8) : WIDTH - 5] = TEXT
    x = np.arange(ECG_LEFT, ECG_RIGHT)
    y = ECG_BASELINE - 13 * _ecg(np.linspace(scan.phases[0], scan.phases[-1], len(x)))
    cv2.polylines(overlay, [np.stack([x, y], axis=1).astype(np.int32)], False, TRACE, 1, cv2.LINE_AA)
    return overlay


def _ecg(phases: np.ndarray) -> np.ndarray:
    """P, R, S and T waves; the same for every diagnosis."""
    waves = ((0.84, 0.03, 0.15), (0, 0.012, 1), (0.03, 0.012, -0.3), (0.32, 0.05, 0.3))
    centre, width, height = np.array(waves).T
    distance = (phases[:, None] - centre + 0.5) % 1 - 0.5
    return np.exp(-0.5 * (distance / width) ** 2) @ height
