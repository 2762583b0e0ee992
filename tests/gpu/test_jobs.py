"""Jobs on the fast paths, with the shipped networks at their real sizes."""

import logging
import os
import re
import shutil

import numpy as np
import pytest
import torch
from evaluations import command as run_command
from evaluations import evaluate, predictions
from jobs import assert_same_state, job, metrics, train
from tiny_data import noise_clips, write_dataset
from toy_method import TOY

from echo_pretrain.engine import inference

pytestmark = pytest.mark.skipif(not os.environ.get("GPU_CHECK"), reason="run by `make gpu-check`")

SHORT_RUN = ["train.steps=4", "train.log_every=1", "optim.warmup=0", "optim.lr=1e-5"]
# Each has two micro-batches in a step, whose gradients a replay must add up.
CONFIGS = {
    "edmae": ["edmae", "train.global_batch=32", "train.micro_batch=16"],
    "edmae-small": ["edmae-small"],
    "cardiacnet": ["cardiacnet", "data.domain=asd"],
    "cardiacnet-fast": [
        "cardiacnet-fast",
        "data.domain=asd",
        "train.global_batch=32",
        "train.micro_batch=16",
    ],
}
FASTEST_PATH = "Training with Triton kernels and CUDA graphs."
# Sort-based backward passes, and convolutions that miss the tensor cores.
SLOW_KERNELS = re.compile("indexing_backward|implicit_convolve|wgrad_alg[01]|dgrad_engine|grouped_direct")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    clips = noise_clips(40, frames=16, size=256)
    masks = [{2: (clip[2, ..., 0] > 128).astype(np.uint8)} for clip in clips]
    splits = ["train"] * 32 + ["val", "val", "test", "test"] * 2
    directory = tmp_path_factory.mktemp("gpu") / "data"
    write_dataset(directory, clips, splits=splits, masks=masks, labels={"asd": [0, 1] * 20})
    return directory


@pytest.fixture(autouse=True)
def _release_resources(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    yield
    shutil.rmtree(tmp_path)
    torch.cuda.empty_cache()


def get_losses(run):
    return [line["loss"] for line in metrics(run)]


@pytest.mark.parametrize(
    ("name", "stage"),
    [("cardiacnet", 1), ("cardiacnet-fast", 2), ("edmae", 1), ("edmae", 2), ("edmae-small", 0)],
)
def test_the_default_is_captured_follows_eager_and_resumes(data, tmp_path, caplog, name, stage):
    base = [*CONFIGS[name], *SHORT_RUN, f"zero.stage={stage}"]
    train(job(tmp_path / "auto", data, base=base))
    assert FASTEST_PATH in caplog.text
    train(job(tmp_path / "resumed", data, "run.max_minutes=1e-9", base=base))
    train(job(tmp_path / "resumed", data, base=base))
    assert_same_state(tmp_path / "resumed", tmp_path / "auto")
    train(job(tmp_path / "eager", data, "train.compile=eager", base=base))
    assert get_losses(tmp_path / "auto") == pytest.approx(get_losses(tmp_path / "eager"), rel=0.05, abs=0.05)


@pytest.mark.parametrize(
    ("name", "override", "expected"),
    [
        ("edmae", "train.compile=graphs", "Triton kernels and torch.compile and CUDA graphs."),
        ("edmae", "train.compile=kernels", "Triton kernels and torch.compile."),
        ("edmae", "zero.stage=3", "Triton kernels."),
        ("edmae", "zero.offload=true", "Triton kernels and CUDA graphs."),
        ("cardiacnet-fast", "zero.stage=3", "Triton kernels."),
    ],
)
def test_other_paths_follow_the_default(data, tmp_path, caplog, name, override, expected):
    base = [*CONFIGS[name], *SHORT_RUN]
    train(job(tmp_path / "other", data, override, base=base))
    assert f"Training with {expected}" in caplog.text
    train(job(tmp_path / "auto", data, base=base))
    assert get_losses(tmp_path / "other") == pytest.approx(get_losses(tmp_path / "auto"), rel=0.05, abs=0.05)


@pytest.mark.parametrize("name", ["edmae", "cardiacnet", "cardiacnet-fast"])
def test_a_replay_has_no_slow_kernel(data, name):
    from benchmarks.steps import engine_step
    from echo_pretrain.engine.config import load_config
    from echo_pretrain.engine.ranks import Ranks

    config_name, *overrides = job("unused", data, base=CONFIGS[name])
    config = load_config(config_name, [*overrides, "train.global_batch=4", "train.micro_batch=4"])
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with (
        engine_step(config, Ranks(), "bf16") as (step, _),
        torch.profiler.profile(activities=activities) as profile,
    ):
        step()
        torch.cuda.synchronize()
    kernels = {event.key for event in profile.key_averages()}
    assert "cudaGraphLaunch" in kernels
    assert len(kernels) > 30
    assert not list(filter(SLOW_KERNELS.search, kernels))


@pytest.mark.parametrize("target", ["mask", "asd"])
def test_fine_tuning_is_captured_and_resumes(data, tmp_path, caplog, target):
    train(job(tmp_path / "run", data, base=[*CONFIGS["edmae"], *SHORT_RUN]))
    caplog.clear()
    arguments = ("finetune", tmp_path / "run", data, target)
    overrides = ["train.steps=4", "train.checkpoint_every=2", "optim.warmup=0"]
    with pytest.raises(SystemExit, match="75"):
        evaluate(*arguments, tmp_path / "resumed", *overrides, "run.max_minutes=1e-9")
    assert FASTEST_PATH in caplog.text
    resumed = evaluate(*arguments, tmp_path / "resumed", *overrides)
    assert resumed == evaluate(*arguments, tmp_path / "uninterrupted", *overrides)
    assert_same_state(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_probe_and_predict_match_the_pytorch_path(data, tmp_path, monkeypatch, caplog):
    train(job(tmp_path / "run", data, base=[*CONFIGS["edmae"], *SHORT_RUN]))
    evaluate("probe", tmp_path / "run", data, "asd", tmp_path / "probe")
    run_command("predict", tmp_path / "probe", data, "--out", tmp_path / "triton")
    assert "slower PyTorch operators" not in caplog.text
    monkeypatch.setattr(inference, "is_triton_available", lambda device: False)
    run_command("predict", tmp_path / "probe", data, "--out", tmp_path / "pytorch")
    actual, expected = (
        [float(list(row.values())[-1]) for row in predictions(tmp_path / name)]
        for name in ("triton", "pytorch")
    )
    assert actual == pytest.approx(expected, abs=1e-3)


def test_a_step_that_waits_for_the_gpu_continues_eagerly(small_data, tmp_path, caplog):
    base = [*TOY, "method={name: 'toy_method:SynchronizingToy'}"]
    train(job(tmp_path / "auto", small_data, base=base))
    assert "continues on the slower reference path" in caplog.text
    train(job(tmp_path / "eager", small_data, "train.compile=eager", base=base))
    assert_same_state(tmp_path / "auto", tmp_path / "eager")


def test_dropout_in_a_graph_matches_eager(small_data, tmp_path, caplog):
    base = [*TOY, "method={name: 'toy_method:CapturableToy'}", "method.bad_loss=[3]"]
    train(job(tmp_path / "auto", small_data, base=base))
    assert FASTEST_PATH in caplog.text
    train(job(tmp_path / "eager", small_data, "train.compile=eager", base=base))
    assert_same_state(tmp_path / "auto", tmp_path / "eager")
