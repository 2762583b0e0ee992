"""The whole `shard` command, start-up included, beside the usual conversion script, on synthetic cines."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import av
import cv2
import numpy as np
import pydicom
import SimpleITK as sitk
import simplejpeg
from pydicom import uid
from pydicom.encaps import encapsulate

from benchmarks.harness import COMMAND, Row, Usage, race, run, versus
from shards.phantom import Scan, draw_patient
from shards.phantom.dicom import to_dicom

WIDTH, HEIGHT, FRAMES, SIZE = 800, 600, 70, 256
# Kind -> its ending, and how many files the command and the script are timed on.
KINDS = {
    "JPEG DICOM": (".dcm", 50, 2),
    "uncompressed DICOM": (".dcm", 50, 8),
    "RLE DICOM": (".dcm", 30, 4),
    "Motion JPEG AVI": (".avi", 40, 6),
    "gzipped NIfTI": (".nii.gz", 40, 6),
}
PEERS = {".dcm": "pydicom", ".avi": "OpenCV", ".nii.gz": "SimpleITK"}


def rows() -> Iterator[Row]:
    cv2.setNumThreads(1)
    header, cine = screen()
    for kind, (ending, count, peer_count) in KINDS.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            first = folder / "archive" / f"0{ending}"
            first.parent.mkdir()
            write(kind, first, header, cine)
            # Copies are decoded and stored like any other file; only the index leaves them out.
            for number in range(1, count):
                os.link(first, first.with_name(f"{number}{ending}"))
            scripts = {f"{PEERS[ending]}, OpenCV resize, x264 veryfast": False}
            if kind == "JPEG DICOM":
                scripts["the same, tuned to skip colour conversion"] = True
            ours, *theirs = race(
                partial(run_shard, folder),
                *(partial(run_script, first, peer_count, luma) for luma in scripts.values()),
                warm_up=0,
            )
        work = f"`shard`: {kind}, {WIDTH} x {HEIGHT} x {FRAMES}"
        for (peer, luma), timing in zip(scripts.items(), theirs, strict=True):
            goal = "5x" if kind == "JPEG DICOM" and not luma else ""
            yield versus(work, "files/s", ours.of(count), peer, timing.of(peer_count), goal)


def run_script(source: Path, count: int, luma: bool) -> None:
    for _ in range(count):
        usual_script(source, source.parents[1] / "peer.mp4", luma)


def run_shard(folder: Path) -> Usage:
    for name in ("data", "data.private"):
        shutil.rmtree(folder / name, ignore_errors=True)
    return run(*COMMAND, "shard", folder / "archive", folder / "data", "--workers", 1)


def usual_script(source: Path, target: Path, luma: bool = False) -> None:
    """No masking, index or checksums, and its imports are not timed."""
    if source.suffix == ".dcm":
        file = pydicom.dcmread(source)
        # Pillow's libjpeg-turbo is the fastest of pydicom's JPEG plugins, and pylibjpeg of its RLE ones.
        plugins = {uid.JPEGBaseline8Bit: "pillow", uid.RLELossless: "pylibjpeg"}
        file.pixel_array_options(raw=luma, decoding_plugin=plugins.get(file.file_meta.TransferSyntaxUID, ""))
        frames = iter(file.pixel_array)
    elif source.suffix == ".avi":
        capture = cv2.VideoCapture(str(source), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1])
        frames = (capture.retrieve()[1] for _ in iter(capture.grab, False))
    else:
        frames = iter(sitk.GetArrayFromImage(sitk.ReadImage(source)))
    with av.open(str(target), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "crf": "18", "threads": "1"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = SIZE, SIZE, "yuv420p"
        for frame in frames:
            small = cv2.resize(frame, (SIZE, SIZE))
            small = cv2.extractChannel(small, 0) if luma else small
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(small, "rgb24" if small.ndim == 3 else "gray"))
            )
        container.mux(stream.encode())


def screen() -> tuple[pydicom.Dataset, np.ndarray]:
    """A phantom's screen, with its text and ECG, at a scanner's size and with speckle as fine."""
    header = to_dicom(Scan(draw_patient(0, 0), "a4c"), 1)
    header.pixel_array_options(decoding_plugin="pillow")
    small, rng = header.pixel_array, np.random.default_rng(0)
    cine = np.stack([cv2.resize(small[number % len(small)], (WIDTH, HEIGHT)) for number in range(FRAMES)])
    for frame in cine:
        grain = cv2.resize(rng.normal(1, 0.12, (HEIGHT // 2, WIDTH // 4)).astype(np.float32), (WIDTH, HEIGHT))
        frame[...] = np.minimum(frame * grain[..., None], 255)
    del header.SequenceOfUltrasoundRegions
    header.NumberOfFrames, header.Rows, header.Columns = cine.shape[:3]
    return header, cine


def write(kind: str, path: Path, header: pydicom.Dataset, cine: np.ndarray) -> None:
    if kind == "gzipped NIfTI":
        sitk.WriteImage(sitk.GetImageFromArray(cine[..., 1]), path)
    elif kind == "Motion JPEG AVI":
        writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 30, (WIDTH, HEIGHT))
        for frame in cine:
            writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        writer.release()
    else:
        if kind == "JPEG DICOM":
            header.PixelData = encapsulate(
                [simplejpeg.encode_jpeg(f, 90, colorsubsampling="422") for f in cine]
            )
        else:
            header.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
            header.set_pixel_data(cine, "RGB", 8)
            header["PixelData"].is_undefined_length = False
        if kind == "RLE DICOM":
            header.compress(uid.RLELossless, encoding_plugin="pylibjpeg")
        header.save_as(path, enforce_file_format=True)
