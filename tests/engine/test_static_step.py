"""The engine's static-buffer path, which a GPU replays as a CUDA graph and a CPU runs as it is."""

import logging

import pytest
import torch
from evaluations import QUICK, evaluate
from jobs import SMALL_EDMAE, assert_same_state, job, metrics, state, train
from small_cardiacnet import SMALL_CARDIACNET
from toy_method import TOY

from echo_pretrain.engine import cuda_graph, trainer
from echo_pretrain.engine.compiling import StepPlan
from shards.errors import UserError

METHODS = {
    "edmae": [*SMALL_EDMAE, "method.masking=block", "method.standardise=frame"],
    "cardiacnet-fast": SMALL_CARDIACNET,
}
CAPTURABLE_TOY = [*TOY, "method={name: 'toy_method:CapturableToy'}"]


@pytest.fixture
def static_path(monkeypatch):
    """`train.compile=auto` takes the plan of a GPU, less its Triton kernels."""

    def choose_step_plan(config, method, device):
        return StepPlan(graph=config.train.compile == "auto")

    monkeypatch.setattr(trainer, "choose_step_plan", choose_step_plan)


@pytest.mark.parametrize("target", ["mask", "ef,view"])
def test_fine_tuning_gives_the_eager_weights_and_resumes(labeled_run, tmp_path, static_path, target):
    overrides = [
        *QUICK,
        "train.steps=3",
        "train.checkpoint_every=3",
        "train.global_batch=4",
        "train.micro_batch=2",
    ]
    with pytest.raises(SystemExit, match="75"):
        evaluate("finetune", *labeled_run, target, tmp_path / "static", *overrides, "run.max_minutes=1e-9")
    evaluate("finetune", *labeled_run, target, tmp_path / "static", *overrides)
    evaluate("finetune", *labeled_run, target, tmp_path / "eager", *overrides, "train.compile=eager")
    assert_same_state(tmp_path / "static", tmp_path / "eager")


@pytest.mark.parametrize(("method", "stage"), [("edmae", 0), ("edmae", 2), ("cardiacnet-fast", 1)])
def test_static_buffers_give_the_eager_weights_and_resume(small_data, tmp_path, static_path, method, stage):
    base = [*METHODS[method], f"zero.stage={stage}", "train.checkpoint_every=3"]
    train(job(tmp_path / "static", small_data, base=base))
    train(job(tmp_path / "eager", small_data, "train.compile=eager", base=base))
    # Eager stage 2 does not flatten the parameters, so it sums the gradient norm in another order.
    assert_same_state(tmp_path / "static", tmp_path / "eager", 1e-4 if stage == 2 else 0)
    assert train(job(tmp_path / "resumed", small_data, "run.max_minutes=1e-9", base=base)).step == 1
    train(job(tmp_path / "resumed", small_data, base=base))
    assert_same_state(tmp_path / "resumed", tmp_path / "static")
    assert metrics(tmp_path / "resumed") == metrics(tmp_path / "static")


@pytest.mark.parametrize(
    "overrides",
    [
        ["method.bad_loss=[2,4]"],
        ["run.max_minutes=1e-9"],
        ["optim.schedule=plateau", "optim.patience=0", "train.steps=13"],
    ],
    ids=["skipped", "stopped", "plateau"],
)
def test_reading_results_a_step_late_changes_nothing(small_data, tmp_path, static_path, overrides):
    """With dropout, running statistics and a moving average."""
    for setting in ("auto", "eager"):
        train(
            job(tmp_path / setting, small_data, f"train.compile={setting}", *overrides, base=CAPTURABLE_TOY)
        )
    assert_same_state(tmp_path / "auto", tmp_path / "eager")
    assert metrics(tmp_path / "auto") == metrics(tmp_path / "eager")


def test_too_many_skipped_steps_save_the_last_good_state(small_data, tmp_path, static_path):
    with pytest.raises(UserError, match="2 steps in a row"):
        train(
            job(
                tmp_path / "bad",
                small_data,
                "method.bad_loss=[2,3]",
                "train.max_skipped=2",
                base=CAPTURABLE_TOY,
            )
        )
    train(job(tmp_path / "good", small_data, "train.steps=1", base=CAPTURABLE_TOY))
    assert_same_state(tmp_path / "bad", tmp_path / "good")


@pytest.mark.parametrize("method", ["edmae", "cardiacnet-fast"])
def test_a_skipped_step_leaves_moving_averages_and_banks_alone(
    small_data, tmp_path, static_path, monkeypatch, method
):
    base = [*METHODS[method], "optim.schedule=constant"]
    train(job(tmp_path, small_data, "train.steps=2", base=base))
    before = state(tmp_path)
    accumulate = trainer.Trainer.accumulate

    def accumulate_nan(self, next_batch):
        def corrupt_batch():
            batch = next_batch()
            batch.pixels.fill_(torch.nan)
            return batch

        return accumulate(self, corrupt_batch)

    monkeypatch.setattr(trainer.Trainer, "accumulate", accumulate_nan)
    train(job(tmp_path, small_data, "train.steps=4", base=base))
    assert metrics(tmp_path)[-1]["skipped"] == 2
    torch.testing.assert_close(state(tmp_path), before, rtol=0, atol=0)


def test_a_step_that_cannot_be_captured_continues_eagerly(small_data, tmp_path, static_path, caplog):
    """The toy method reads `batch.rows`, which a graph would freeze."""
    with caplog.at_level(logging.WARNING):
        train(job(tmp_path / "auto", small_data, base=TOY))
    assert "Capturing the step for CUDA graphs failed on rank 0" in caplog.text
    train(job(tmp_path / "eager", small_data, "train.compile=eager", base=TOY))
    assert_same_state(tmp_path / "auto", tmp_path / "eager")


def test_a_graph_that_ignores_its_inputs_stops_the_job(small_data, tmp_path, static_path, monkeypatch):
    monkeypatch.setattr(cuda_graph, "_list_inputs", lambda batch: {})
    with pytest.raises(UserError, match="Start-up check failed for the CUDA graph"):
        train(job(tmp_path, small_data))
    assert not list(tmp_path.glob("checkpoints/*"))
