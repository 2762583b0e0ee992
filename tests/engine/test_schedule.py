import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from echo_pretrain.engine import hardware
from echo_pretrain.engine.collapse import collapse_metrics
from echo_pretrain.engine.schedule import OptimConfig, Plateau, Schedule

LOSSES = np.random.default_rng(0).random(120) + np.linspace(1, 0, 120) ** 8


def ours(**settings):
    schedule, plateau = Schedule(OptimConfig(lr=1, **settings), 120, steps_per_epoch=4), Plateau()
    for step, loss in enumerate(LOSSES):
        yield schedule.rate(step, plateau)
        schedule.observe(step, loss, plateau)


@pytest.mark.parametrize("name", ["cosine", "step", "plateau"])
def test_rates_are_those_of_torchs_schedulers(name):
    optimiser = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler = {
        "cosine": lambda: lr_scheduler.CosineAnnealingLR(optimiser, 120),
        "step": lambda: lr_scheduler.StepLR(optimiser, 40, 0.5),
        "plateau": lambda: lr_scheduler.ReduceLROnPlateau(optimiser, factor=0.5, patience=2, threshold=0),
    }[name]()
    expected = []
    for step in range(1, 121):
        expected.append(optimiser.param_groups[0]["lr"])
        optimiser.step()
        if name != "plateau":
            scheduler.step()
        elif step % 4 == 0:
            scheduler.step(LOSSES[step - 4 : step].mean())
    assert expected[-1] < 0.3
    assert list(ours(schedule=name, step_epochs=10, patience=2, factor=0.5)) == pytest.approx(expected)


def test_warm_up_rises_in_a_line():
    assert list(ours(schedule="cosine", warmup=3))[:4] == [0.25, 0.5, 0.75, 1]


def test_collapse_metrics_of_orthogonal_and_of_equal_features():
    assert collapse_metrics(torch.eye(5)) == pytest.approx({"feature_spread": 0.8**0.5, "feature_rank": 4})
    assert collapse_metrics(torch.ones(5, 8))["feature_spread"] < 1e-9


@pytest.mark.parametrize(
    ("capabilities", "expected"), [({"avx2": True}, "fp32"), ({"avx512_bf16": True}, "bf16")]
)
def test_bf16_is_chosen_only_where_it_is_native(monkeypatch, capabilities, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert hardware.choose_precision("auto", torch.device("cpu")) == expected
