from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
import simplejpeg
from echo_files import burn, dicom, fan, fan_mask, region, rgb, save, speckle, strip_screen, with_flow
from PIL import Image

from shards import Rejected, prepare
from shards.phantom import Scan, draw_patient
from shards.phantom.dicom import to_dicom
from shards.sector import find_sector
from shards.sources.clip import Clip

HEIGHT, WIDTH = 360, 480
TISSUE = fan_mask(HEIGHT, WIDTH)
CINE = fan(8, HEIGHT, WIDTH)
FONTS = [
    Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf")
    for name in ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSansMono", "DejaVuSerif", "DejaVuSans-Oblique")
]
INKS = [(255, 255, 255), (210, 210, 210), (255, 255, 0), (80, 255, 120)]


def analyse(pixels):
    sector = find_sector(Clip.from_array(pixels), cropped=False)
    return sector, sector.kept > 0


def lossy(pixels):
    return np.stack(
        [simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(f, 85, colorsubsampling="422")) for f in pixels]
    )


def draw_ecg(frame, baseline, colour, shift=0):
    x = np.arange(10, WIDTH - 10)
    y = baseline - 30 * np.exp(-((((x + shift) % 120) - 20) ** 2) / 9)
    cv2.polylines(frame, [np.stack([x, y], axis=1).astype(np.int32)], False, colour)


@pytest.mark.parametrize("frames", [1, 8])
@pytest.mark.parametrize("make", [rgb, with_flow])
def test_everything_around_the_fan_goes_and_the_fan_stays(frames, make):
    screen = make(CINE[:frames])
    screen[:, :42] = (40, 50, 90)  # a banner that the apex touches
    screen[:, 80:240, 455:470] = np.linspace(255, 0, 160)[:, None, None]
    screen[:, 80:160, 5:20], screen[:, 160:240, 5:20] = (220, 30, 20), (20, 50, 220)
    burn(screen, "DOE, JANE   1957-03-12", (10, 10))
    burn(screen, "MRN 00482913\nGain 50\nMI 1.1", (330, 50), 12)
    for number, frame in enumerate(screen):
        draw_ecg(frame, 350, (40, 210, 150))
        frame[325:356, 20 + 9 * number] = 255
    sector, kept = analyse(lossy(screen))
    assert kept[TISSUE].mean() > 0.995
    assert not (
        kept & screen.any(axis=(0, 3)) & (cv2.dilate(TISSUE.astype(np.uint8), np.ones((17, 17))) == 0)
    ).any()
    assert sector.mode == ("colour" if make is with_flow else "b-mode")


@pytest.mark.parametrize("seed", range(40))
def test_text_of_any_font_size_and_place_is_blanked(seed):
    rng = np.random.default_rng(seed)
    screen = (with_flow if seed % 5 == 0 else rgb)(CINE[: 8 if seed % 2 else 1])
    text = rng.choice(["DOE, JANE", "Smith^John 1957-03-12", "MRN 00482913", "12/03/2024 14:22"])
    place = rng.integers(40, 300), rng.integers(40, 310)
    ink = burn(screen, text, place, int(rng.choice([10, 13, 18, 26])), rng.choice(INKS), rng.choice(FONTS))
    _, kept = analyse(lossy(screen) if seed % 3 else screen)
    assert not (kept & ink).any()
    rows = np.flatnonzero(ink.any(axis=1))
    elsewhere = TISSUE.copy()
    elsewhere[rows[0] - 25 : rows[-1] + 25] = False
    assert kept[elsewhere].mean() > 0.995


def test_a_ticking_clock_and_a_name_in_one_frame_are_blanked():
    screen = rgb(CINE)
    inks = [burn(frame, f"14:22:{number * 7:02d}", (120, 170)) for number, frame in enumerate(screen)]
    inks.append(burn(screen[5], "Kowalczyk Anna", (200, 240)))
    _, kept = analyse(screen)
    assert not (kept & np.any(inks, axis=0)).any()


def test_red_text_beside_flow_is_blanked():
    screen = with_flow(CINE[:1])
    ink = burn(screen, "Smith^John 1957", (140, 215), colour=(255, 40, 40), font=FONTS[1])
    assert not (analyse(screen)[1] & ink).any()


@pytest.mark.parametrize("colour", [(255, 40, 40), (50, 90, 255)])
@pytest.mark.parametrize("font", FONTS)
def test_a_word_in_the_colours_of_flow_goes_from_a_cine_and_the_flow_stays(colour, font):
    screen = rgb(CINE)
    for number, frame in enumerate(screen):
        cv2.circle(frame, (240, 170), 50, (210, 30, 20) if number < 4 else (20, 50, 220), -1)
    assert analyse(screen)[1][TISSUE].all()
    ink = burn(screen, "DOE, JANE", (150, 195), 13, colour, font)
    _, kept = analyse(lossy(screen))
    assert not (kept & ink).any()
    assert kept[:180][TISSUE[:180]].all()


def test_dark_text_on_a_light_box_is_blanked():
    screen = rgb(CINE[:1])
    screen[:, 200:222, 290:400] = 230
    ink = burn(screen, "DOE, JANE", (296, 202), colour=(0, 0, 0))
    assert not (analyse(screen)[1] & ink).any()


@pytest.mark.parametrize(
    ("colour", "speed"), [((40, 210, 150), 0), ((40, 210, 150), 11), ((255, 255, 255), 0)]
)
def test_an_ecg_across_the_fan_is_blanked(colour, speed):
    screen = rgb(CINE)
    for number, frame in enumerate(screen):
        draw_ecg(frame, 295, colour, speed * number)
    _, kept = analyse(screen)
    drawn = (screen != rgb(CINE)).any(axis=(0, 3))
    assert (kept & drawn).sum() <= 0.02 * drawn.sum()
    assert kept[:240][TISSUE[:240]].all()


@pytest.mark.parametrize("mode", ["m-mode", "spectral"])
@pytest.mark.parametrize("tags", ["none", "right", "stale"])
def test_a_strip_is_kept_with_its_mode_and_without_its_text(tmp_path, mode, tags):
    clean, box = strip_screen(mode)
    screen = clean[None].copy()
    places = {
        (10, 5): INKS[0],
        (10, 60): INKS[0],
        (60, 180): INKS[0],
        (380, 300): INKS[2],
        (590, 260): INKS[0],
    }
    ink = np.any([burn(screen, "Smith 12/03/2024", place, colour=c) for place, c in places.items()], axis=0)
    regions = {
        "none": [],
        "right": [region("b-mode", 220, 30, 420, 180), region(mode, *box)],
        "stale": [region(mode, 30, 100, 380, 300)],
    }[tags]
    clip = prepare(save(tmp_path / "a", dicom(screen, SequenceOfUltrasoundRegions=regions)))
    assert (clip.mode, clip.spacing) == (mode, None)
    assert not (clip.kept & ink).any()
    assert clip.kept[clean.any(axis=2)].mean() > 0.88


@pytest.mark.parametrize(
    ("seed", "patient", "instance"), [(23, 260, 1), (23, 51, 3), (23, 296, 1), (0, 25, 3)]
)
def test_valves_and_the_near_field_are_not_taken_for_text(tmp_path, seed, patient, instance):
    patient = draw_patient(seed, patient)
    scan = Scan(patient, patient.views[instance - 1])
    clip = prepare(save(tmp_path / "a", to_dicom(scan, instance)), 32)
    assert clip.kept[scan.frames()[0] > 20].mean() > 0.998


def test_a_tint_is_grey_and_flow_is_colour(tmp_path):
    sepia = (CINE[..., None] * np.array([1, 0.85, 0.6])).astype(np.uint8)
    assert prepare(save(tmp_path / "a", dicom(sepia)), 64).frames.shape[3] == 1
    clip = prepare(save(tmp_path / "b", dicom(with_flow(CINE))), 64)
    red, _, blue = np.moveaxis(clip.frames[0].astype(int), 2, 0)
    assert np.argwhere(red - blue > 100)[:, 1].mean() < np.argwhere(blue - red > 100)[:, 1].mean()


@pytest.mark.parametrize(
    "pixels",
    [
        speckle(1, 112, 112) * fan_mask(112, 112, (0, 0.5), 1, 0.75),
        speckle(5, 224, 224) * fan_mask(224, 224, (0, 0.5), 1, 0.53),
        speckle(1, 200, 300),
    ],
)
def test_cropped_data_loses_nothing_and_keeps_its_frame(pixels):
    sector, kept = analyse(pixels)
    assert kept[pixels[0] > 0].mean() > 0.999
    assert sector.outline.all()


@pytest.mark.parametrize(("paper", "ink"), [(0, 255), (60, 255), (255, 0)])
def test_a_page_of_text_is_rejected_and_never_stored_whole(paper, ink):
    screen = np.full((1, HEIGHT, WIDTH, 3), paper, np.uint8)
    burn(screen, "Name: DOE, JANE   Born: 1957-03-12   MRN 00482913\n" * 18, (10, 10), colour=(ink,) * 3)
    for pixels in (screen, lossy(screen), screen * 0):
        with pytest.raises(Rejected, match="imaged region not found"):
            analyse(pixels)


@pytest.mark.parametrize("color_mode", ["RGB", "L"])
@pytest.mark.parametrize("container", ["a.png", "a.dcm"])
def test_a_portrait_photograph_is_rejected(tmp_path, color_mode, container):
    with Image.open(Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")) as image:
        pixels = np.asarray(image.convert(color_mode))[None]
    with pytest.raises(Rejected, match="not an ultrasound image"):
        prepare(save(tmp_path / container, dicom(pixels) if container == "a.dcm" else pixels))


def test_a_grainy_scan_of_a_form_is_rejected():
    page = rgb(np.random.default_rng(0).normal(150, 12, (1, HEIGHT, WIDTH)).astype(np.uint8))
    burn(page, "Name: DOE, JANE\n\nBorn: 1957-03-12\n\nConsent: yes", (30, 40), colour=(20, 20, 20))
    with pytest.raises(Rejected, match="not an ultrasound image"):
        analyse(page)


def test_a_color_mapped_spectrum_is_kept_whole_and_stored_gray():
    screen, (left, top, right, bottom) = strip_screen("spectral")
    strip = screen[top:bottom, left:right]
    strip[...] = np.clip(strip * (1.3, 0.85, 0.45), 0, 255)
    sector, kept = analyse(screen[None])
    assert (sector.mode, sector.colour) == ("spectral", False)
    assert kept[screen.any(axis=2)].mean() > 0.95


def test_small_flow_patches_make_a_color_clip_and_stay():
    screen = rgb(CINE[:1])
    for index, center in enumerate([(220, 160), (250, 175), (235, 210), (270, 230)]):
        cv2.circle(screen[0], center, 4, (210, 30, 20) if index % 2 else (20, 50, 220), cv2.FILLED)
    sector, kept = analyse(screen)
    assert sector.mode == "colour"
    assert kept[TISSUE].all()


def test_a_dashed_cursor_takes_little_more_than_itself():
    screen = with_flow(CINE[:1])
    for top in range(40, 330, 10):
        cv2.line(screen[0], (250, top), (250, top + 5), (90, 255, 90))
    assert analyse(screen)[1][TISSUE].mean() > 0.97


def test_a_dim_near_field_is_kept():
    gain = np.clip((np.arange(HEIGHT) - 40) / 90, 0.2, 1) ** 2
    assert analyse(rgb((CINE[:1] * gain[:, None]).astype(np.uint8)))[1][TISSUE].mean() > 0.995
