"""`data.decoder` and `--decoder` reach everything that decodes shards."""

import pytest
import torch
from evaluations import command, evaluate
from jobs import job

from echo_pretrain.cluster.sweep.definition import SweepConfig
from echo_pretrain.cluster.sweep.validation import ValidationProbe
from echo_pretrain.data.decode import DaliJpeg
from echo_pretrain.engine.config import load_config

pytest.importorskip("nvidia.dali")


@pytest.fixture(autouse=True)
def _break_dali(monkeypatch):
    def fail(*_):
        raise RuntimeError("DALI was used")

    monkeypatch.setattr(DaliJpeg, "__call__", fail)


def test_probe_predict_and_embed(folder, tmp_path):
    run = folder / "run"
    data = folder / "data"
    flag = "--decoder=torchvision"
    evaluate("probe", run, data, "side", tmp_path / "probe", flag, "--random-init", f"--cache={tmp_path}")
    command("predict", tmp_path / "probe", data, "--out", tmp_path / "predictions", flag)
    command("embed", run, data, "--out", tmp_path / "features.parquet", flag)
    with pytest.raises(RuntimeError, match="DALI was used"):
        command("embed", run, data, "--out", tmp_path / "default.parquet")


@pytest.mark.parametrize("target", ["side", "mask"])
def test_finetune_validation_and_evaluation(folder, tmp_path, target):
    overrides = ["train.steps=1", "train.checkpoint_every=1", "data.frames=1", "data.decoder=torchvision"]
    assert "test" in evaluate(
        "finetune", folder / "run", folder / "data", target, tmp_path / "out", *overrides
    )


def test_sweep_probe(folder):
    name, *overrides = job("run", folder / "data", "data.decoder=torchvision")
    config = load_config(name, overrides)
    probe = ValidationProbe(SweepConfig(target="side"), config)
    assert 0 <= probe.score(config.build_method(), torch.device("cpu")) <= 1
