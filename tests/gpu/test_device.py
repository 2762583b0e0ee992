"""`make gpu-check`: the GPU's paths against the CPU's, and against each other on small networks."""

import os
import signal
import subprocess
import sys
import time
from copy import deepcopy

import numpy as np
import pytest
import timm
import torch
from jobs import SMALL_EDMAE, STEADY, assert_same_state, job, metrics, train
from small_cardiacnet import SMALL_CARDIACNET
from tiny_data import noise_clips, write_dataset

from benchmarks.plain_cardiacnet import PlainGenerator, in_running_order
from echo_pretrain.data import decode
from echo_pretrain.data.config import DataConfig
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.encoded import Encoded
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.engine.hardware import default_device
from echo_pretrain.nets.clip_autoencoder import Generator
from echo_pretrain.nets.codebook import Codebook
from echo_pretrain.nets.packed_densenet import PackedDenseNet

pytestmark = pytest.mark.skipif(not os.environ.get("GPU_CHECK"), reason="run by `make gpu-check`")

DEVICE, CPU = default_device(), torch.device("cpu")
METHODS = {"edmae": [*SMALL_EDMAE, STEADY], "cardiacnet": [*SMALL_CARDIACNET, STEADY]}


def test_there_is_a_gpu():
    assert DEVICE.type == "cuda", "no GPU was found, so the other tests ran on the CPU"


def test_the_packed_encoder_gives_the_cpus_features_and_gradients():
    torch.manual_seed(0)
    net = PackedDenseNet(timm.models.DenseNet(8, (2, 3, 2), in_chans=1, num_classes=0)).double()
    pixels, kept = torch.rand(3, 1, 64, 64).double(), torch.rand(3, 16).argsort()[:, :5].sort().values
    results = []
    for device in (DEVICE, CPU):
        twin = deepcopy(net).to(device)
        features = twin.patches(pixels.to(device), kept.to(device), 16)
        results.append([features, *torch.autograd.grad(features.square().mean(), list(twin.parameters()))])
    torch.testing.assert_close(*results, check_device=False)


def test_cardiacnets_generator_gives_the_plain_ones_clips_and_gradients():
    torch.manual_seed(0)
    ours = Generator("paper", 1, (6, 8, 8), Codebook(16, 8, 4, 0.99)).double().to(DEVICE)
    plain, clips = PlainGenerator(ours, 1, (6, 8, 8)), torch.rand(2, 1, 4, 16, 16).double().to(DEVICE)
    results = []
    for generator, weights in ((ours, in_running_order(ours)), (plain, list(plain.parameters()))):
        drawn = generator(clips)[0]
        results.append([drawn, *torch.autograd.grad(drawn.square().sum(), weights)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("library", ["torchvision", "dali"])
def test_the_loader_gives_the_cpus_pixels(tmp_path, library, channels):
    if library == "dali":
        pytest.importorskip("nvidia.dali")
    write_dataset(tmp_path, noise_clips(8, size=256))
    warps = {"zoom": 0.2, "rotate": 10, "gain": 0.2}
    config = DataConfig(
        path=str(tmp_path), size=112, frames=4, channels=channels, decoder=library, augment=warps
    )
    corpus = Corpus(config, "clips")
    found, expected = (
        torch.cat(
            [
                batch.pixels
                for batch in Loader(corpus, device).batches(corpus.order("train", 4, 0), range(20), Share(4))
            ]
        )
        for device in (DEVICE, CPU)
    )
    assert (found.cpu() - expected).abs().mean((1, 2, 3, 4)).max() < 1 / 255


def test_the_video_decoder_gives_the_stored_frames(tmp_path):
    pytest.importorskip("nvidia.dali")
    clips, wanted = noise_clips(2, frames=20, size=256), [19, 3, 3, 10]
    dataset = write_dataset(tmp_path, clips, codec="h264" if DEVICE.type == "cuda" else "jpeg")
    frames = decode.DaliVideo(1, DEVICE)(
        Encoded.join([[dataset.video(row)] for row in range(2)], [wanted] * 2)
    )
    assert decode.difference(frames, torch.from_numpy(np.stack(clips)[:, wanted])) < 4


@pytest.mark.parametrize("method", METHODS)
def test_zero_stages_agree(small_data, tmp_path, method):
    """Without clipping: each stage sums the gradient norm in its own order, and training magnifies that."""
    for stage in range(4):
        train(
            job(
                tmp_path / str(stage), small_data, f"zero.stage={stage}", "optim.clip=0", base=METHODS[method]
            )
        )
    for stage in range(1, 4):
        assert_same_state(tmp_path / str(stage), tmp_path / "0", 1e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("setup", ["zero.stage=1", "zero.stage=3", "zero.offload=true"])
def test_resuming_is_bit_identical_in_the_devices_precision(small_data, tmp_path, method, setup):
    base = [*METHODS[method], setup, "train.precision=auto"]
    train(job(tmp_path / "whole", small_data, base=base))
    train(job(tmp_path / "resumed", small_data, "run.max_minutes=1e-9", base=base))
    train(job(tmp_path / "resumed", small_data, base=base))
    assert_same_state(tmp_path / "resumed", tmp_path / "whole")
    assert metrics(tmp_path / "resumed")[-1]["skipped"] == 0


def test_a_killed_job_resumes_bit_identically(small_data, tmp_path):
    longer = ["train.precision=auto", "train.steps=60", "train.checkpoint_every=5"]
    arguments = job(tmp_path / "killed", small_data, *longer)
    with subprocess.Popen([sys.executable, "-m", "echo_pretrain", "pretrain", *arguments]) as process:
        while process.poll() is None and not list((tmp_path / "killed" / "checkpoints").glob("*.json")):
            time.sleep(0.02)
        process.kill()
    assert process.returncode == -signal.SIGKILL and len(metrics(tmp_path / "killed")) < 60
    train(arguments)
    train(job(tmp_path / "whole", small_data, *longer))
    assert_same_state(tmp_path / "killed", tmp_path / "whole")


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("setting", ["auto", "graphs"])
def test_a_fast_path_gives_the_eager_gradients(small_data, tmp_path, method, setting):
    """Adam's state after one step. Over more, rounding can flip a LeakyReLU or a nearest code."""
    for name in (setting, "eager"):
        train(
            job(tmp_path / name, small_data, f"train.compile={name}", "train.steps=1", base=METHODS[method])
        )
    assert_same_state(tmp_path / setting, tmp_path / "eager", 1e-4)
