"""DICOM files whose tags or framing are wrong. The expected pixels are those they were made from."""

import io
import struct

import numpy as np
import pytest
import simplejpeg
from echo_files import dicom, encapsulated, fan, jpeg_dicom, region, rgb, save, with_flow
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import convert_color_space
from pydicom.tag import Tag

from shards import Rejected, prepare
from shards.location import Location
from shards.sources import read_clip

GRAY = fan(6)
COLOR = with_flow(GRAY)
YBR = convert_color_space(COLOR, "RGB", "YBR_FULL")
DELIMITER_BYTES = 8


@pytest.fixture
def read(tmp_path):
    return lambda content: read_clip(Location(save(tmp_path / "IM1", content)))


def compute_error(clip, expected=COLOR):
    return np.abs(
        np.stack([clip.rgb(index) for index in range(len(clip.grey))]).astype(int) - expected
    ).mean()


def encode_components(pixels, space, keep_adobe_marker=False):
    """JPEG frames that hold `pixels` unconverted, with no marker that names their color space."""
    frames = []
    for frame in pixels:
        stream = io.BytesIO()
        image = Image.frombytes("RGB" if keep_adobe_marker else "YCbCr", frame.shape[1::-1], frame.tobytes())
        image.save(stream, "JPEG", quality=95, subsampling=0, keep_rgb=keep_adobe_marker)
        encoded = stream.getvalue()
        frames.append(encoded if keep_adobe_marker else encoded[:2] + encoded[encoded.index(b"\xff\xdb") :])
    return encapsulated(dicom(pixels, space), frames)


def subsample(ybr):
    pairs = ybr.reshape(-1, 6)
    return pairs[:, [0, 3, 1, 2]].tobytes()


MISTAGGED = {
    "ybr-tagged-rgb": lambda: dicom(YBR, "RGB"),
    "rgb-tagged-ybr": lambda: dicom(COLOR, "YBR_FULL"),
    "rgb-tagged-422": lambda: dicom(COLOR, "YBR_FULL_422"),
    "ybr-tagged-422": lambda: dicom(YBR, "YBR_FULL_422"),
    "422-tagged-ybr": lambda: dicom(YBR, "YBR_FULL", PixelData=subsample(YBR)),
    "422-tagged-rgb": lambda: dicom(YBR, "RGB", PixelData=subsample(YBR)),
    "422-tagged-422": lambda: dicom(YBR, "YBR_FULL_422", PixelData=subsample(YBR)),
    "interleaved-tagged-planar": lambda: dicom(COLOR, PlanarConfiguration=1),
    "planar-tagged-interleaved": lambda: dicom(COLOR, PixelData=np.moveaxis(COLOR, 3, 1).tobytes()),
    "ybr-jpeg-tagged-rgb": lambda: encode_components(YBR, "RGB"),
    "rgb-jpeg-tagged-ybr": lambda: encode_components(COLOR, "YBR_FULL_422"),
    "rgb-jpeg-tagged-rgb": lambda: encode_components(COLOR, "RGB"),
    "ybr-jpeg-marked-rgb": lambda: encode_components(YBR, "RGB", keep_adobe_marker=True),
}


@pytest.mark.parametrize("name", MISTAGGED)
def test_the_pixels_overrule_wrong_color_tags(read, name):
    clip = read(MISTAGGED[name]())
    assert len(clip.grey) == len(COLOR)
    assert compute_error(clip) < 1.5


@pytest.mark.parametrize(("source", "target"), [("RGB", "YBR_FULL"), ("YBR_FULL", "RGB")])
def test_a_wrong_conversion_in_an_exported_picture_is_rejected(tmp_path, source, target):
    with pytest.raises(Rejected, match="wrong colors"):
        prepare(save(tmp_path / "a.png", convert_color_space(COLOR, source, target)))


@pytest.mark.parametrize("frame_count", [1, 6])
def test_rle_frames_may_span_fragments(read, frame_count):
    file = dicom(COLOR[:frame_count])
    file.compress(uid.RLELossless, encoding_plugin="pylibjpeg")
    frames = list(generate_frames(file.PixelData, number_of_frames=frame_count))
    assert compute_error(read(encapsulated(file, frames, uid.RLELossless, 5)), COLOR[:frame_count]) == 0


def encode_lossless_jpeg(frame, chroma_table, declared_table):
    """ITU-T T.81 annex H with predictor 1. Table 0 has codes of 4 bits and table 1 of 5."""
    samples = frame.astype(int)
    predicted = np.roll(samples, 1, axis=1)
    predicted[:, 0] = np.roll(samples[:, 0], 1, axis=0)
    predicted[0, 0] = 128
    codes = []
    for index, difference in enumerate((samples - predicted).ravel().tolist()):
        size = abs(difference).bit_length()
        codes.append(format(size, "05b" if index % 3 and chroma_table else "04b"))
        codes.append(format(difference + (difference < 0) * (2**size - 1), f"0{size}b") if size else "")
    bits = "".join(codes)
    bits += "1" * (-len(bits) % 8)
    header = (
        b"\xff\xd8\xff\xc3"
        + struct.pack(">HBHHB", 17, 8, *frame.shape)
        + bytes([1, 17, 0, 2, 17, 0, 3, 17, 0])
    )
    for table in (0, 1):
        counts = [9 * (length == 4 + table) for length in range(1, 17)]
        header += b"\xff\xc4\x00\x1c" + bytes([table, *counts, *range(9)])
    header += b"\xff\xda\x00\x0c" + bytes([3, 1, 0, 2, declared_table << 4, 3, declared_table << 4, 1, 0, 0])
    return header + int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\x00") + b"\xff\xd9"


@pytest.mark.parametrize(("chroma_table", "declared_table"), [(0, 0), (1, 1), (1, 0)])
def test_lossless_jpeg_decodes_whichever_table_codes_its_chroma(read, chroma_table, declared_table):
    frames = [encode_lossless_jpeg(frame, chroma_table, declared_table) for frame in YBR[:2]]
    clip = read(encapsulated(dicom(YBR[:2], "YBR_FULL"), frames, uid.JPEGLosslessSV1))
    assert np.array_equal(clip.grey, YBR[:2, ..., 0])
    assert compute_error(clip, COLOR[:2]) < 0.5


@pytest.mark.parametrize("padding", [b"", bytes(DELIMITER_BYTES)])
def test_a_missing_delimiter_is_accepted_only_if_every_frame_is_there(read, tmp_path, padding):
    encoded = save(tmp_path / "whole", jpeg_dicom(COLOR)).read_bytes()[:-DELIMITER_BYTES]
    assert compute_error(read(encoded + padding)) < 2
    with pytest.raises(Rejected, match=r"^truncated"):
        read(encoded[: encoded.rindex(b"\xfe\xff\x00\xe0")] + padding)


@pytest.mark.parametrize("zeroed", [[3], [0], [2, 3], [5]])
@pytest.mark.parametrize(("fragment_count", "has_offsets"), [(1, False), (1, True), (2, True)])
def test_frames_after_a_zeroed_one_keep_their_times(read, zeroed, fragment_count, has_offsets):
    frames = [simplejpeg.encode_jpeg(frame, 92) for frame in COLOR]
    frames = [bytes(len(frame)) if index in zeroed else frame for index, frame in enumerate(frames)]
    file = jpeg_dicom(COLOR, FrameTime=20)
    file.PixelData = encapsulate(frames, fragment_count, has_bot=has_offsets)
    clip = read(file)
    intact = np.delete(np.arange(6), zeroed)
    assert clip.times == pytest.approx(0.02 * (intact - intact[0]))
    assert compute_error(clip, COLOR[intact]) < 2


def test_a_philips_volume_is_not_read_as_a_cine(read):
    file = dicom(GRAY, NumberOfFrames=2)
    file.private_block(0x3001, "Philips3D", create=True).add_new(0x01, "UL", 3)
    with pytest.raises(Rejected, match="3D volume"):
        read(file)


@pytest.mark.parametrize(("pointer", "last_time"), [("FrameTime", 0.1), ("FrameTimeVector", 0.15)])
def test_the_frame_increment_pointer_selects_the_timing(read, pointer, last_time):
    file = dicom(GRAY, FrameTime=20, FrameTimeVector=[0] + [30] * 5, FrameIncrementPointer=Tag(pointer))
    assert read(file).times[-1] == pytest.approx(last_time)


@pytest.mark.parametrize(("second_scale", "expected"), [(0.05, 0.5), (0.15, None)])
def test_panes_have_a_spacing_only_if_they_share_it(read, second_scale, expected):
    regions = [region("b-mode", 0, 0, 64, 96), region("b-mode", 64, 0, 128, 96, (second_scale,) * 2)]
    assert read(dicom(rgb(GRAY), SequenceOfUltrasoundRegions=regions)).spacing == expected
