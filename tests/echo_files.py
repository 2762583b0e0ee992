"""Tiny synthetic scanner screens, and the files that they are saved in."""

from fractions import Fraction

import av
import cv2
import numpy as np
import SimpleITK as sitk
import simplejpeg
from PIL import Image, ImageDraw, ImageFont
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate


def fan_mask(height, width, apex=(0.12, 0.5), depth=0.75, half_angle=0.62):
    y, x = np.mgrid[:height, :width]
    y, x = y - apex[0] * height, x - apex[1] * width
    return (np.hypot(y, x) < depth * height) & (np.abs(np.arctan2(x, y)) < half_angle)


def speckle(frames, height, width, seed=0, grain=(1.2, 3.0)):
    """Smeared sideways, as echoes are, and drifting from frame to frame."""
    rng = np.random.default_rng(seed)

    def noise(down, across):
        field = cv2.GaussianBlur(rng.normal(size=(height + frames, width)), (0, 0), across, sigmaY=down)
        return field / field.std()

    field = np.clip(85 + 20 * noise(*grain) + 22 * noise(height / 16, height / 16), 12, 230)
    return np.stack([field[number : number + height] for number in range(frames)]).astype(np.uint8)


def fan(frames=4, height=96, width=128, seed=0):
    """T x H x W, with a bright spot on the left that shows up any mirroring."""
    clip = speckle(frames, height, width, seed)
    spot = np.zeros((height, width), np.float32)
    spot[height * 6 // 10, width * 4 // 10] = 1
    spot = cv2.GaussianBlur(spot, (0, 0), height / 24)
    return np.maximum(clip, (250 * spot / spot.max()).astype(np.uint8)) * fan_mask(height, width)


def rgb(clip):
    return np.repeat(clip[..., None], 3, axis=-1)


def with_flow(clip):
    """A red patch on the left of a blue one."""
    clip, (height, width) = rgb(clip), clip.shape[1:]
    for number, frame in enumerate(clip):
        for across, colour in ((0.44, (210, 30, 20)), (0.58, (20, 50, 220))):
            cv2.circle(frame, (int(across * width), height // 2 + number % 5), height // 12, colour, -1)
    return clip


def strip_screen(mode, seed=0):
    """A 480 x 640 RGB screen with a small fan over an M-mode or a spectrum, and the strip's box."""
    screen = np.zeros((480, 640), np.uint8)
    screen[30:180, 220:420] = fan(1, 150, 200, seed)[0]
    left, top, right, bottom = box = 30, 200, 580, 430
    height, width = bottom - top, right - left
    y, x = np.mgrid[:height, :width]
    beat = np.sin(x / 22)
    if mode == "m-mode":
        layers = speckle(1, height + 40, width, seed, grain=(1.2, 25))[0]
        strip = layers[(y + 20 + 12 * beat * y / height).astype(int), x]
    else:
        grain = speckle(1, height, width, seed, grain=(3, 0.7))[0]
        speed = (70 - y) / np.where(beat > 0, -150 * beat - 4, 4 - 55 * beat)
        strip = np.where((speed >= 0) & (speed < 1), grain * 1.5, 0).clip(0, 255)
        strip[70] = 230
    screen[top:bottom, left:right] = strip
    return rgb(screen), box


def burn(clip, text, place, size=14, colour=(255, 255, 255), font=None):
    """Write on every RGB frame, in place. Returns where the ink is."""
    layer = Image.new("L", clip.shape[-2:-4:-1])
    typeface = ImageFont.truetype(font, size) if font else ImageFont.load_default(size)
    ImageDraw.Draw(layer).text(place, text, 255, typeface)
    alpha = np.asarray(layer)
    inked = alpha > 0
    share = alpha[inked][:, None] / 255
    clip[..., inked, :] = np.rint(clip[..., inked, :] * (1 - share) + share * colour)
    return alpha > 64


def dicom(pixels, space=None, **tags):
    """An uncompressed ultrasound file. A tag given as None is left out."""
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    file.SOPClassUID, file.SOPInstanceUID, file.Modality = uid.UltrasoundMultiFrameImageStorage, "1.2.3", "US"
    file.NumberOfFrames, file.Rows, file.Columns = pixels.shape[:3]
    file.SamplesPerPixel = 3 if pixels.ndim == 4 else 1
    file.PhotometricInterpretation = space or ("RGB" if pixels.ndim == 4 else "MONOCHROME2")
    if pixels.ndim == 4:
        file.PlanarConfiguration = 0
    file.BitsAllocated = file.BitsStored = 8 * pixels.itemsize
    file.HighBit, file.PixelRepresentation = file.BitsStored - 1, 0
    file.PixelData = pixels.tobytes()
    file["PixelData"].VR = "OB" if pixels.itemsize == 1 else "OW"
    for name, value in tags.items():
        delattr(file, name) if value is None else setattr(file, name, value)
    return file


def encapsulated(file, frames, syntax=uid.JPEGBaseline8Bit, fragments=1):
    file.file_meta.TransferSyntaxUID = syntax
    file.PixelData = encapsulate(frames, fragments, has_bot=False)
    file["PixelData"].VR, file["PixelData"].is_undefined_length = "OB", True
    return file


def jpeg_dicom(pixels, space="YBR_FULL_422", fragments=1, **tags):
    frames = [simplejpeg.encode_jpeg(frame, 92, colorsubsampling="422") for frame in pixels]
    return encapsulated(dicom(pixels, space, **tags), frames, fragments=fragments)


def region(kind, left, top, right, bottom, cm=(0.05, 0.05)):
    item = Dataset()
    item.RegionSpatialFormat = {"b-mode": 1, "m-mode": 2, "spectral": 3}[kind]
    item.RegionLocationMinX0, item.RegionLocationMinY0 = left, top
    item.RegionLocationMaxX1, item.RegionLocationMaxY1 = right - 1, bottom - 1
    item.PhysicalUnitsXDirection = item.PhysicalUnitsYDirection = 3 if kind == "b-mode" else 4
    item.PhysicalDeltaX, item.PhysicalDeltaY = cm
    return item


def save(path, content, spacing=None):
    """A DICOM data set, text, bytes, or T x H x W (x 3) pixels in the format that the name implies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    name = path.name.lower()
    if isinstance(content, Dataset):
        content.save_as(path, enforce_file_format=True)
    elif isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif name.endswith((".nii", ".nii.gz", ".mhd", ".mha")):
        volume = sitk.GetImageFromArray(content)
        volume.SetSpacing((*(spacing or (1, 1)), 1))
        sitk.WriteImage(volume, path)
    elif name.endswith((".mp4", ".avi", ".mkv")):
        save_video(path, content, "mjpeg" if name.endswith(".avi") else "libx264")
    else:
        Image.fromarray(content[0]).save(path)
    return path


def save_video(path, clip, codec="libx264", milliseconds=None, format=None, prepare=lambda stream: None):
    """At 50 frames a second, unless each frame's time is given."""
    with av.open(str(path), "w", format=format) as container:
        stream = container.add_stream(codec, rate=50)
        encoder = stream.codec_context
        encoder.height, encoder.width = clip.shape[1:3]
        encoder.pix_fmt = {"mjpeg": "yuvj420p", "ffv1": "gray"}.get(codec, "yuv420p")
        encoder.qmax = 12 if codec == "libx264" else 2
        if milliseconds:
            encoder.time_base = Fraction(1, 1000)
        prepare(stream)
        for number, pixels in enumerate(clip):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(pixels), "rgb24" if clip.ndim == 4 else "gray"
            )
            frame.pts = milliseconds[number] if milliseconds else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_archive(folder, patients=6, clips=2, first=0):
    """`007/IM0.dcm` and so on, each patient with one study on a day of their own."""
    for patient in range(first, first + patients):
        for clip in range(clips):
            tags = {
                "PatientID": f"{patient + 7:03d}",
                "PatientName": f"Surname{chr(65 + patient % 26)}^Given",
                "AccessionNumber": f"ACC{patient:05d}",
                "StudyInstanceUID": f"1.2.826.0.1.{patient + 1}",
                "StudyDate": f"202103{patient % 28 + 1:02d}",
                "FrameTime": 20,
            }
            pixels = fan(seed=100 * patient + clip)
            save(folder / tags["PatientID"] / f"IM{clip}.dcm", dicom(pixels, **tags))
    return folder
