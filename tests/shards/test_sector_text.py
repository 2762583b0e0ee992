"""Text that is hard to see. All pictures are synthetic, and the finder was trained on none of the fonts."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
import simplejpeg
from echo_files import burn, fan, fan_mask, rgb, speckle

from shards.sector import find_sector, overlays
from shards.sources.clip import Clip

HEIGHT, WIDTH = 360, 480
TISSUE = fan_mask(HEIGHT, WIDTH)
FONTS = [
    Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")
    for name in ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif")
]
TEXTS = ["Smith^John 1957", "MRN 00482913", "12/03/2024 14:22"]
SEEDS = range(6)


def tissue(seed, level):
    grey = np.clip(level + 0.7 * (speckle(1, HEIGHT, WIDTH, seed) - 85.0), 12, 255)
    return rgb(grey.astype(np.uint8) * TISSUE)


def doppler(seed):
    """Red and blue patches that run into each other."""
    screen = tissue(seed, 70)
    speed = speckle(1, HEIGHT, WIDTH, seed + 100, grain=(7, 7))[0] - 85.0
    flow = np.stack(
        [np.where(speed > 0, 170 + speed, 20), 30 + 0 * speed, np.where(speed > 0, 20, 170 - speed)], -1
    )
    inside = np.s_[140:270, 160:330]
    screen[0][inside] = np.clip(flow, 0, 255)[inside]
    return screen


def write(screen, seed, colour, lines=1):
    rng = np.random.default_rng(seed)
    words = "\n".join(rng.choice(TEXTS, lines))
    place = rng.integers(165, 195), rng.integers(160, 210)
    return burn(screen, words, place, int(rng.choice([11, 13, 15])), colour, rng.choice(FONTS))


def kept_of(screen, lossy=False):
    if lossy:
        screen = simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(screen[0], 85, colorsubsampling="422"))[None]
    return find_sector(Clip.from_array(screen), cropped=False).kept > 0


def assert_only_the_text_goes(kept, ink):
    assert not (kept & ink).any()
    rows = np.flatnonzero(ink.any(axis=1))
    elsewhere = TISSUE.copy()
    elsewhere[rows[0] - 30 : rows[-1] + 30] = False
    assert kept[elsewhere].mean() > 0.995


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("contrast", "lines"), [(35, 1), (-35, 1), (35, 3)])
def test_faint_text_is_blanked_whether_lighter_or_darker_than_the_tissue(seed, contrast, lines):
    screen = tissue(seed, 150)
    level = int(screen[0, 160:230, 170:300].mean()) + contrast
    ink = write(screen, seed, (level,) * 3, lines)
    assert_only_the_text_goes(kept_of(screen, lossy=seed % 2), ink)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("colour", [(255, 40, 40), (50, 90, 255), (130, 130, 130)])
def test_text_on_flow_is_blanked_even_in_the_colours_of_flow(seed, colour):
    screen = doppler(seed)
    ink = write(screen, seed, colour)
    kept = kept_of(screen, lossy=seed % 2)
    assert not (kept & ink).any()
    # Compression frays the edges of flow, which beside text may then go with it.
    spared = TISSUE.copy()
    spared[120:290] = False
    assert kept[spared].all()
    if not seed % 2:
        assert_only_the_text_goes(kept, ink)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_dark_line_is_followed_into_tissue_of_its_own_brightness(seed):
    blend = np.clip((np.arange(WIDTH) - 210) / 40, 0, 1)[:, None]
    screen = (tissue(seed, 235) * (1 - blend) + tissue(seed, 110) * blend).astype(np.uint8)
    ink = burn(screen, "Kowalczyk Anna 1957-03-12", (140, 230), 14, (110, 110, 110), FONTS[seed % 4])
    assert_only_the_text_goes(kept_of(screen), ink)


def test_a_frozen_clip_is_searched_as_a_still():
    screen = doppler(0)
    ink = write(screen, 0, (255, 40, 40))
    assert not (kept_of(np.repeat(screen, 4, axis=0)) & ink).any()


@pytest.mark.parametrize("seed", SEEDS)
def test_flow_and_a_bright_level_layer_are_not_taken_for_text(seed):
    layered = tissue(seed, 70)
    gain = 1 + 1.5 * np.exp(-(((np.arange(HEIGHT) - 200) / 5) ** 2))
    layered = np.clip(layered * gain[:, None, None], 0, 255).astype(np.uint8)
    for screen in (doppler(seed), layered):
        assert kept_of(screen, lossy=seed % 2)[TISSUE].mean() > 0.999


@pytest.mark.parametrize("color", [(255, 255, 255), (255, 255, 0)])
def test_calipers_are_blanked_and_take_little_tissue(color):
    screen = tissue(0, 120)
    for center in ((200, 180), (290, 240)):
        cv2.drawMarker(screen[0], center, color, cv2.MARKER_CROSS, 11)
    kept = kept_of(screen)
    assert not kept[(screen != tissue(0, 120)).any(axis=(0, 3))].any()
    assert kept[TISSUE].mean() > 0.98


@pytest.mark.parametrize("frame_count", [1, 8])
@pytest.mark.parametrize(("size", "sigma"), [(13, 1.2), (18, 1.8), (24, 2.5)])
def test_blurred_text_is_blanked(frame_count, size, sigma):
    screen = rgb(fan(frame_count, HEIGHT, WIDTH))
    ink = burn(screen, "JANE DOE\n4471902", (175, 215), size, font=FONTS[1])
    assert_only_the_text_goes(
        kept_of(np.stack([cv2.GaussianBlur(frame, (0, 0), sigma) for frame in screen])), ink
    )


@pytest.mark.parametrize("degrees", [-70, -45, -30, -12, 8, 30, 45, 60, 90, 270])
def test_slanted_and_upright_lines_are_blanked(degrees):
    screen, layer = tissue(0, 110), np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    burn(layer, "Smith^John 1957", (185, 200), 14, font=FONTS[0])
    layer = cv2.warpAffine(layer, cv2.getRotationMatrix2D((240, 208), degrees, 1), (WIDTH, HEIGHT))
    kept = kept_of(np.maximum(screen, layer))
    assert not kept[layer[..., 0] > 64].any()
    assert kept[TISSUE].mean() > 0.75


@pytest.mark.parametrize(("words", "size"), [("JD", 13), ("47", 18), ("DOE", 48), ("Jane", 64)])
def test_initials_and_very_large_type_are_blanked(words, size):
    screen = tissue(1, 110)
    ink = burn(screen, words, (180, 170), size, (230, 230, 230), FONTS[0])
    assert not (kept_of(screen) & ink).any()


@pytest.mark.parametrize("place", [(-20, 90), (250, 90), (100, -6), (100, 191)])
def test_text_that_the_frame_cuts_is_blanked(place):
    screen = rgb(speckle(1, 200, 300))
    ink = burn(screen, "MRN 00482913", place, 14, (220, 220, 220), FONTS[2])
    assert not (kept_of(screen) & ink).any()


def test_a_coloured_name_in_one_frame_of_a_colour_cine_is_blanked():
    screen = np.concatenate([doppler(seed) for seed in range(4)])
    ink = burn(screen[2], "Kowalczyk Anna", (180, 110), 13, (40, 160, 60), FONTS[1])
    assert not (kept_of(screen) & ink).any()


def test_a_picture_scored_in_strips_gives_the_same_mask(monkeypatch):
    screen = tissue(2, 110)
    write(screen, 2, (255, 255, 255), lines=3)
    whole = overlays.compute_overlay_logits(screen[0, ..., 0], screen[0])
    monkeypatch.setattr(overlays, "MAX_PIXELS", 40 * WIDTH)
    assert whole.max() > 0
    assert np.allclose(overlays.compute_overlay_logits(screen[0, ..., 0], screen[0]), whole, atol=1e-3)


def test_threads_and_earlier_pictures_do_not_change_a_mask():
    screens = [rgb(fan(1, 150 + 11 * number, 200 + 7 * number)) for number in range(8)]
    for screen in screens:
        burn(screen, "DOE, JANE", (70, 80))
    alone = [kept_of(screen) for screen in screens]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(kept_of, screens[::-1]))[::-1]
    assert all(map(np.array_equal, alone, together))
