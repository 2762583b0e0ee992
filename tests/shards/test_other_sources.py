import gzip
from fractions import Fraction

import nibabel
import numpy as np
import pytest
from echo_files import fan, save, save_video
from PIL import Image

from shards import Rejected, prepare
from shards.geometry import TURNS, Placement, turn
from shards.location import Location
from shards.masks import MaskSource, placed_masks
from shards.sources import read_clip
from shards.sources.clip import Skipped

CLIP = fan(6)


@pytest.fixture
def reference(tmp_path):
    return prepare(save(tmp_path / "reference.nii", CLIP), 64)


def assert_alike(clip, reference):
    """The bright spot and the fan agree, as they would not if turned, mirrored or squeezed."""

    def landmarks(frames):
        spot, lit = np.argwhere(frames[0, ..., 0] > 200), np.argwhere(frames[0, ..., 0] > 25)
        return [*spot.mean(axis=0), *lit.mean(axis=0), *lit.std(axis=0)]

    assert landmarks(clip.frames) == pytest.approx(landmarks(reference.frames), abs=2.5)


@pytest.mark.parametrize("name", ["a.mp4", "a.AVI", "a.mkv", "a.nii.gz", "a.mhd", "a.mha"])
def test_every_container_gives_the_same_clip(tmp_path, reference, name):
    clip = prepare(save(tmp_path / name, CLIP), 64)
    assert clip.frames.shape == (6, 64, 64, 1)
    assert_alike(clip, reference)
    assert clip.fps == (50 if name[2:] in ("mp4", "AVI", "mkv") else None)


@pytest.mark.parametrize("name", ["a.png", "a.JPG", "a.bmp", "a.tif"])
def test_a_still_is_a_clip_of_one_frame(tmp_path, reference, name):
    clip = prepare(save(tmp_path / name, CLIP), 64)
    assert (len(clip.frames), clip.fps) == (1, None)
    assert_alike(clip, reference)


def test_a_variable_frame_rate_is_kept(tmp_path):
    milliseconds = [0, 20, 70, 80, 130, 200]
    clip = prepare(save_video(tmp_path / "a.mp4", CLIP, milliseconds=milliseconds), 32)
    assert clip.times == pytest.approx(np.divide(milliseconds, 1000))


@pytest.mark.parametrize("stated", [0, 2, 900])
def test_a_wrong_frame_count_in_a_video_header_is_ignored(tmp_path, stated):
    content = bytearray(save(tmp_path / "a.avi", CLIP).read_bytes())
    for chunk, field in ((b"avih", 24), (b"strh", 40)):
        start = content.index(chunk) + field
        assert content[start] == 6
        content[start : start + 4] = stated.to_bytes(4, "little")
    assert len(prepare(save(tmp_path / "b.avi", bytes(content)), 32).frames) == 6


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.png", "a.jpg", "a.nii", "a.nii.gz", "a.mha"])
def test_a_cut_file_is_rejected_as_truncated(tmp_path, name):
    content = save(tmp_path / name, CLIP).read_bytes()
    with pytest.raises(Rejected, match=r"^truncated"):
        prepare(save(tmp_path / name, content[: len(content) * 2 // 3]))


def test_a_playlist_under_a_videos_name_opens_no_other_file(tmp_path):
    save(tmp_path / "other.avi", CLIP)
    with pytest.raises(Rejected, match="unreadable"):
        prepare(save(tmp_path / "a.avi", "ffconcat version 1.0\nfile other.avi\n"))


@pytest.mark.parametrize("quarters", [1, 2, 3])
def test_a_rotation_flag_is_applied(tmp_path, reference, quarters):
    def flag(stream):
        stream.set_display_rotation(90 * quarters)  # anticlockwise

    stored = np.rot90(CLIP, -quarters, axes=(1, 2))
    assert_alike(prepare(save_video(tmp_path / "a.mp4", stored, prepare=flag), 64), reference)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_exif_orientation_is_applied_as_pillow_applies_it(tmp_path, orientation):
    from PIL import ImageOps

    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(CLIP[0]).save(tmp_path / "a.png", exif=exif)
    clip = read_clip(Location(tmp_path / "a.png"))
    expected = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    assert np.array_equal(turn(clip.grey[0], clip.orientation), expected)


def test_odd_sizes_and_wide_pixels_come_out_true_to_shape(tmp_path, reference):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    narrow = CLIP[:, :95, ::2][..., :63]
    assert_alike(prepare(save_video(tmp_path / "a.mkv", narrow, "ffv1", prepare=widen), 64), reference)
    assert_alike(prepare(save(tmp_path / "a.mhd", narrow, spacing=(0.6, 0.3)), 64), reference)


@pytest.mark.parametrize(
    "arrange",
    [
        lambda clip: clip.T,
        lambda clip: clip.T[:, :, None],
        lambda clip: clip.transpose(1, 2, 0),
        lambda clip: clip[:, ::-1].T,
        lambda clip: clip.T.astype(np.float32) / 255,
        lambda clip: clip.T.astype(np.float64),
    ],
    ids=["x-y-t", "x-y-1-t", "y-x-t", "apex-down", "0-to-1", "0-to-255"],
)
def test_a_nifti_from_nibabel_is_apex_up_and_its_mask_follows(tmp_path, reference, arrange):
    spot = (CLIP > 200).astype(np.uint8)
    for name, volume in (("a.nii.gz", arrange(CLIP)), ("mask.nii.gz", (arrange(spot) > 0).astype(np.uint8))):
        nibabel.save(nibabel.Nifti1Image(volume, np.eye(4)), tmp_path / name)
    clip = prepare(tmp_path / "a.nii.gz", 64)
    assert np.array_equal(clip.frames, reference.frames)
    mask = placed_masks(MaskSource(Location(tmp_path / "mask.nii.gz")), 6, clip.placement)[0]
    assert clip.frames[0][mask > 0].mean() > 200


def test_nifti_units_scaling_and_shear(tmp_path):
    sheared = np.array([[1, 0.3, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])
    image = nibabel.Nifti1Image(CLIP.T[:, :, None].astype(np.float32), sheared, dtype=np.int16)
    image.header.set_zooms((300, 600, 1, 25))
    image.header.set_xyzt_units("micron", "msec")
    nibabel.save(image, tmp_path / "a.nii")
    clip = read_clip(Location(tmp_path / "a.nii"))
    assert np.abs(clip.grey.astype(int) - CLIP).max() <= 1
    assert (clip.spacing, clip.aspect, clip.times[1]) == pytest.approx((0.3, 2, 0.025))


def test_a_volume_past_the_limits_is_refused_from_its_header(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((8000, 8000, 9000))
    with pytest.raises(Rejected, match="too large"):
        prepare(save(tmp_path / "a.nii.gz", gzip.compress(header.binaryblock + bytes(1000))))


def test_a_header_without_its_data_file_is_rejected(tmp_path):
    save(tmp_path / "a.mhd", CLIP)
    (tmp_path / "a.raw").unlink()
    with pytest.raises(Rejected, match=r"header without its data file: a\.raw"):
        prepare(tmp_path / "a.mhd")


@pytest.mark.parametrize(
    ("name", "content"), [("notes.txt", "a"), ("thumb_1.png", CLIP), ("a.png", CLIP[:, :40, :40])]
)
def test_what_is_no_echo_is_skipped(tmp_path, name, content):
    with pytest.raises(Skipped):
        prepare(save(tmp_path / name, content))


@pytest.mark.parametrize("orientation", TURNS)
def test_a_stored_mask_maps_back_to_the_source_pixels(orientation):
    source = np.zeros((90, 140), np.uint8)
    source[20:50, 30:100], source[50:70, 30:50] = 1, 2
    region = np.zeros_like(source)
    region[10:80, 20:125] = 255
    place = Placement.around(turn(region, orientation), 1.3, orientation, 256)
    stored = place.fit(turn(source, orientation)[place.crop], labels=True)
    assert np.array_equal(place.restore(stored), source)
