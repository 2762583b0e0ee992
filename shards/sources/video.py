"""Video files, and the video streams inside DICOM, through PyAV."""

from __future__ import annotations

import io
from typing import IO, cast

import av
import numpy as np
from av.sidedata.sidedata import Type as SideData

from shards.location import Location
from shards.sources.clip import Clip, Rejected, Skipped, check_limits

# Only real containers: a playlist under a video's name would make FFmpeg open other files and URLs.
CONTAINERS = "mov,avi,matroska,asf,mpeg,mpegts,ogg,h264,hevc,mpegvideo"
BARE_STREAMS = ("h264", "hevc", "mpegvideo")
# The signs of a display matrix's upper left 2 x 2 -> the EXIF code that means the same.
ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


def read_clip(file: Location) -> Clip:
    with file.open() if file.is_local else io.BytesIO(file.read()) as stream:
        return decode(stream)


def decode(source: IO[bytes]) -> Clip:
    _check_whole(source)
    with av.open(source, "r", options={"format_whitelist": CONTAINERS}) as container:
        if not container.streams.video:
            raise Skipped("not an image or video")
        stream = container.streams.video[0]
        frames = _frames(container, stream)
        pixel_width = stream.sample_aspect_ratio or 1
        has_times = container.format.name not in BARE_STREAMS
    width, height = frames[0].width, frames[0].height
    converter = av.video.reformatter.VideoReformatter()

    def convert(frame: av.VideoFrame, layout: str) -> np.ndarray:
        converted = converter.reformat(frame, width, height, layout, dst_color_range="JPEG", threads=1)
        return converted.to_ndarray()

    return Clip(
        [convert(frame, "gray") for frame in frames],
        lambda number: convert(frames[number], "rgb24"),
        times=_times(frames) if has_times else None,
        aspect=float(1 / pixel_width),
        orientation=_orientation(frames[0]),
    )


def _check_whole(source: IO[bytes]) -> None:
    """FFmpeg plays what there is of a cut AVI or MP4, but both formats state their own length."""
    size = source.seek(0, io.SEEK_END)
    source.seek(0)
    head, end = source.read(8), 0
    if head[:4] == b"RIFF" and head[4:] != b"\xff\xff\xff\xff":
        end = 8 + int.from_bytes(head[4:], "little")
    while head[4:] == b"ftyp" and end + 8 <= size:
        source.seek(end)
        box = source.read(8)
        if int.from_bytes(box[:4]) < 8 or not box[4:].isalnum():
            break
        end += int.from_bytes(box[:4])
    if end > size:
        raise Rejected("truncated", f"{size:,} of {end:,} bytes")
    source.seek(0)


def _frames(container: av.container.InputContainer, stream: av.VideoStream) -> list[av.VideoFrame]:
    decoder = stream.codec_context
    decoder.thread_count = 1
    # Only MP4 counts its frames in a table, and so cannot be wrong.
    check_limits(stream.frames if "mp4" in container.format.name else 1, decoder.height, decoder.width)
    frames = []
    for frame in container.decode(stream):
        frames.append(frame)
        check_limits(len(frames), frame.height, frame.width)
    if not frames:
        raise Rejected("unreadable", "no frame decodes")
    return frames


def _times(frames: list[av.VideoFrame]) -> list[float] | None:
    # AVI has no presentation times, so B-frames come out with their neighbours' stamps.
    times = sorted({frame.time for frame in frames if frame.time is not None})
    return [time - times[0] for time in times] if len(times) == len(frames) else None


def _orientation(frame: av.VideoFrame) -> int:
    matrix = frame.side_data.get(SideData.DISPLAYMATRIX)
    if matrix is None:
        return 1
    signs = np.sign(np.frombuffer(cast(bytes, matrix), np.int32)[[0, 1, 3, 4]])
    return ORIENTATIONS.get(tuple(signs.tolist()), 1)
