"""CardiacNet on the real engine."""

import numpy as np
import pytest
import torch
from evaluations import evaluate
from jobs import assert_same_state, job, launch, metrics, state, train
from small_cardiacnet import SMALL_CARDIACNET
from tiny_data import noise_clips, write_dataset

from echo_pretrain import load_encoder
from echo_pretrain.engine.run_record import load_method
from echo_pretrain.report.run import run_values
from shards.errors import UserError

# Some weights of each generator and discriminator are past the size at which ZeRO-3 partitions them.
WIDE = {
    "paper": [
        "method.widths=[6,6,64]",
        "method.discriminator_widths=[2,26,64]",
        "data.frames=2",
    ],
    "fast": ["method.widths=[8,112]", "method.discriminator_widths=[36,64]", "method.redrawn_pairs=1"],
}
COMMON = ["optim.schedule=constant", "optim.lr=1e-4", "method.decay=0.5"]  # codes die within five steps
SETUPS = [(ranks, stage) for ranks in (1, 2) for stage in range(4)]
RUNS = [("fast", *setup) for setup in SETUPS] + [("paper", 1, 0), ("paper", 2, 3)]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_data):
    folder = tmp_path_factory.mktemp("cardiacnet")

    def arguments(name, design, stage, *more):
        overrides = [f"method.design={design}", *WIDE[design], *COMMON, f"zero.stage={stage}", *more]
        return job(folder / name, small_data, *overrides, base=SMALL_CARDIACNET)

    jobs = {1: [], 2: [arguments("resumed", "fast", 3, f"train.steps={steps}") for steps in (2, 5)]}
    for design, ranks, stage in RUNS:
        jobs[ranks].append(arguments(f"{design}-{ranks}-{stage}", design, stage))
    assert not any(launch(2, jobs[2]))
    for one in jobs[1]:
        train(one)
    return folder


@pytest.mark.parametrize(("design", "ranks", "stage"), [run for run in RUNS if run[1:] != (1, 0)])
def test_five_steps_agree_on_every_stage_and_number_of_ranks(runs, design, ranks, stage):
    assert_same_state(runs / f"{design}-{ranks}-{stage}", runs / f"{design}-1-0", 1e-5)


def test_the_checkpoint_holds_working_codebooks_and_banks(runs):
    saved = {name.partition("generators.")[2]: value for name, value in state(runs / "fast-2-3").items()}
    assert saved["banks.filled"] == 10 and saved["banks.slots"].norm(dim=2).min() > 0
    assert all(saved[f"{side}.codebook.use"].max() > 1 for side in "ab")
    assert metrics(runs / "fast-2-3")[-1]["commitment"] > 0


def test_resuming_is_exact(runs):
    assert_same_state(runs / "resumed", runs / "fast-2-3")


def test_the_exported_encoder_is_encoder_a_and_can_be_probed(runs, small_data, tmp_path):
    run, clips = runs / "fast-2-3", torch.rand(2, 1, 4, 16, 16)
    assert torch.equal(load_encoder(run)(clips), load_method(str(run))[0].generators.a.encoder(clips))
    assert (
        evaluate("probe", run, small_data, "asd", tmp_path, "--cache", tmp_path / "cache")["probe"]["step"]
        == 5
    )


def test_the_report_shows_reconstructions_codes_and_classes(runs):
    titles = {figure.title for figure in run_values(str(runs / "fast-1-0"))["figures"]}
    assert {"Reconstructions", "Codebook use", "The two classes over training"} <= titles


def test_a_rule_picks_the_classes_and_the_transport_loss_parts_them(tmp_path):
    clips, ef = noise_clips(60), np.tile([35.0, 52.0, 60.0], 20)
    for clip in (clip for clip, value in zip(clips, ef, strict=True) if value <= 50):
        clip[:] = clip[0]  # the abnormal ones stand still
    write_dataset(tmp_path / "data", clips, splits=["train"] * 36 + ["val"] * 24, labels={"ef": ef.tolist()})
    rule = ["data.domain=ef", "data.normal=>=55", "data.abnormal=<=50", "train.steps=30", "optim.lr=3e-3"]
    train(job(tmp_path / "run", tmp_path / "data", *rule, base=SMALL_CARDIACNET))
    first, *_, last = metrics(tmp_path / "run")
    assert last["transport"] < -2 and last["cycle"] < first["cycle"] and last["validation_auc"] > 0.9


@pytest.mark.parametrize(
    ("frames", "labels", "cause"), [(8, [0, 0], "No clip has asd"), (1, [0, 1], "still")]
)
def test_an_empty_class_or_stills_are_refused_before_anything_is_written(tmp_path, frames, labels, cause):
    write_dataset(tmp_path / "data", noise_clips(8, frames), labels={"asd": labels * 4})
    with pytest.raises(UserError, match=cause):
        train(job(tmp_path / "run", tmp_path / "data", base=SMALL_CARDIACNET))
    assert not (tmp_path / "run").exists()
