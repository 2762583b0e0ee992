"""Image files, through Pillow. A GIF or TIFF with several pages is a clip."""

from __future__ import annotations

import io
from itertools import accumulate

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from shards.location import Location
from shards.sources.clip import Clip, Rejected, Skipped, check_limits

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP")
GREY_MODES = ("L", "I", "F", "I;16", "I;16B", "I;16L")
SMALLEST_SIDE = 48


def read_clip(file: Location) -> Clip:
    with open_image(file) as image:
        if max(image.size) < SMALLEST_SIDE:
            raise Skipped("thumbnail")
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        mode = image.mode if image.mode in GREY_MODES else "RGB"
        # Pillow turns TIFFs as it loads them, and an MPO's later pages are previews.
        orientation = orientation if orientation in range(1, 9) and image.format != "TIFF" else 1
        pages, durations = [], []
        for page in [image] if image.format == "MPO" else ImageSequence.Iterator(image):
            pages.append(np.asarray(page if page.mode == mode else page.convert(mode)))
            durations.append(page.info.get("duration", 0))
    clip = Clip.from_array(np.stack(pages))
    clip.orientation = orientation
    if all(durations):
        clip.times = [0.0, *(total / 1000 for total in accumulate(durations[:-1]))]
    return clip


def open_image(file: Location) -> Image.Image:
    try:
        image = Image.open(io.BytesIO(file.read()), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise Rejected("too large", str(error)) from error
    check_limits(getattr(image, "n_frames", 1), image.height, image.width)
    return image
