import io

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_data import noise_clips, write_dataset

from echo_pretrain.data import decode
from echo_pretrain.data.encoded import Encoded
from shards.errors import UserError

CPU = torch.device("cpu")
FRAMES = [5, 0, 0, 7]


def smooth_clips():
    """One grey and one colour clip, with colour too gentle for decoders' upsampling to differ on."""
    grey = noise_clips(1)[0]
    return [grey, (grey // 2 + np.array([60, 0, 20])).astype(np.uint8)]


@pytest.fixture(scope="module")
def jpeg(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("jpeg"), smooth_clips())


def packets(dataset, count=2):
    return Encoded.join([dataset.packets(row, FRAMES) for row in range(count)], [FRAMES] * count)


def videos(dataset):
    return Encoded.join([[dataset.video(row)] for row in range(2)], [FRAMES] * 2)


def by_pillow(dataset, channels):
    images = [Image.open(io.BytesIO(jpeg)) for row in range(2) for jpeg in dataset.packets(row, FRAMES)]
    arrays = np.stack([image.convert("L" if channels == 1 else "RGB") for image in images])
    return torch.from_numpy(arrays).view(2, len(FRAMES), 32, 32, channels)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("library", ["dali", "torchvision"])
def test_jpeg_decoders_agree_with_pillow_at_any_batch_size(jpeg, library, channels):
    if library == "dali":
        pytest.importorskip("nvidia.dali")
    decoder, expected = decode.make_decoder(library, "jpeg", channels, CPU), by_pillow(jpeg, channels)
    results = [(count, decoder(packets(jpeg, count))) for count in (1, 2, 1)]
    for count, frames in results:
        assert decode.difference(frames, expected[:count]) < 0.6


@pytest.mark.parametrize("channels", [1, 3])
def test_the_gpus_video_graph_picks_the_right_frames_of_motion_jpeg(jpeg, channels):
    pytest.importorskip("nvidia.dali")
    frames = decode.DaliVideo(channels, CPU)(videos(jpeg))
    assert decode.difference(frames, by_pillow(jpeg, channels)) < decode.DECODER_TOLERANCE


@pytest.mark.parametrize("channels", [1, 3])
def test_h264_gives_the_frames_that_jpeg_gives(jpeg, tmp_path, channels):
    h264 = write_dataset(tmp_path, smooth_clips(), codec="h264")
    frames = decode.make_decoder("auto", "h264", channels, CPU)(videos(h264))
    assert decode.difference(frames, by_pillow(jpeg, channels)) < 4


def test_a_decoder_that_mistakes_the_range_is_caught_at_its_first_batch(jpeg):
    plain = decode.TorchvisionJpeg(1, CPU)
    assert torch.equal(decode.Checked(plain, plain)(packets(jpeg)), plain(packets(jpeg)))
    with pytest.raises(UserError, match="differ from the CPU's"):
        decode.Checked(lambda batch: (plain(batch) * (219 / 255) + 16).byte(), plain)(packets(jpeg))
