"""The same weights on every ZeRO stage and number of ranks, and across resumes between them."""

import shutil

import pytest
import torch
from jobs import SMALL_EDMAE, assert_same_state, job, launch, metrics, state, train
from toy_method import TOY

from echo_pretrain import load_encoder
from echo_pretrain.data.corpus import Corpus
from echo_pretrain.data.loader import Loader, Share
from echo_pretrain.engine.checkpoints import WEIGHTS, under
from echo_pretrain.engine.config import load_config
from echo_pretrain.methods.base import prepare_batch

SETUPS = {f"stage{stage}": [f"zero.stage={stage}"] for stage in range(4)} | {
    f"offload{stage}": [f"zero.stage={stage}", "zero.offload=true"] for stage in (1, 2, 3)
}
SETUPS["graphs2"] = ["zero.stage=2", "train.compile=graphs"]
RUNS = [f"1-stage{stage}" for stage in range(4)] + [f"2-{name}" for name in SETUPS]
CONSTANT = ["optim.schedule=constant"]
FAULTS = ["method.bad_loss=[3]", "method.bad_gradient=[4]"]
# Past ZeRO-3's persistence threshold, so that some parameters really are partitioned.
WIDE = [*SMALL_EDMAE, "method.head_width=112", "method.regressor_depth=1", *CONSTANT]


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_data):
    folder = tmp_path_factory.mktemp("zero")

    def jobs_on(ranks):
        for name in (name for name in RUNS if name.startswith(f"{ranks}-")):
            run, setup = folder / name, SETUPS[name[2:]]
            yield job(run, small_data, *setup, base=WIDE)
            for steps in (2, 5):
                yield job(f"{run}-resumed", small_data, *setup, f"train.steps={steps}", base=WIDE)
            yield job(f"{run}-before-faults", small_data, *setup, "train.steps=2", base=TOY)
            yield job(f"{run}-faults", small_data, *setup, *FAULTS, "train.steps=4", base=TOY)
            yield job(f"{run}-recovered", small_data, *setup, *FAULTS, base=TOY)

    def moved(steps, setup):
        return job(folder / "moved", small_data, f"train.steps={steps}", *SETUPS[setup], base=WIDE)

    assert not any(launch(2, [*jobs_on(2), moved(1, "stage2")]))
    for arguments in [*jobs_on(1), moved(2, "stage0")]:
        train(arguments)
    assert not any(launch(4, [moved(3, "stage3"), moved(4, "offload1")]))
    train(moved(5, "offload3"))
    yield folder
    shutil.rmtree(folder)


each_setup = pytest.mark.parametrize("run", RUNS)


def test_the_engine_does_what_plain_pytorch_does(runs, small_data):
    arguments = job("unused", small_data, base=WIDE)
    config = load_config(arguments[0], arguments[1:])
    torch.manual_seed(0)
    method, corpus = config.build_method(), Corpus(config.data, "frames")
    trained = list(method.online.parameters())
    kinds = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in trained if p.ndim == 1], "weight_decay": 0},
    ]
    optimiser = torch.optim.AdamW(kinds, eps=1e-6)

    def optimise(group, *inputs):
        outputs = method.online(*inputs)
        (outputs["loss"] / 4).backward()
        return outputs

    batches = Loader(corpus, torch.device("cpu")).batches(corpus.order("train", 8, 0), range(5), Share(2))
    for rate in (1e-3 / 3, 2e-3 / 3, 1e-3, 1e-3, 1e-3):
        for _ in range(4):
            batch = next(batches)
            batch.random.bit_generator.random_raw()  # the engine's first draw seeds torch
            method.step(prepare_batch(method, batch), optimise)
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        for kind in optimiser.param_groups:
            kind["lr"] = rate
        optimiser.step()
        optimiser.zero_grad()
        for target, online in zip(method.target.parameters(), method.encoder().parameters(), strict=True):
            target.data = (target.data + online.data) / 2
    found = under(state(runs / "1-stage0"), WEIGHTS)
    torch.testing.assert_close(found, dict(method.state_dict()), rtol=0, atol=1e-5)
    assert not torch.equal(
        found["target.net.features.conv0.weight"], found["online.encoder.net.features.conv0.weight"]
    )


@each_setup
def test_five_steps_agree(runs, run):
    assert_same_state(runs / run, runs / "1-stage0", 1e-5)
    exported, reference = (load_encoder(runs / name).state_dict() for name in (run, "1-stage0"))
    torch.testing.assert_close(exported, reference, rtol=1e-4, atol=1e-5)


@each_setup
def test_resuming_is_bit_identical(runs, run):
    assert_same_state(runs / f"{run}-resumed", runs / run)
    assert metrics(runs / f"{run}-resumed") == metrics(runs / run)


def test_a_run_moves_between_ranks_and_stages(runs):
    assert_same_state(runs / "moved", runs / "1-stage0", 1e-5)
    for line, expected in zip(metrics(runs / "moved"), metrics(runs / "1-stage0"), strict=True):
        assert line == pytest.approx(expected, rel=1e-4)


@each_setup
def test_a_non_finite_loss_or_gradient_on_one_rank_changes_nothing(runs, run):
    assert_same_state(runs / f"{run}-faults", runs / f"{run}-before-faults")
    lines = metrics(runs / f"{run}-faults")
    assert [line["skipped"] for line in lines] == [0, 0, 1, 2]
    assert [line["loss"] is None for line in lines] == [False, False, True, False]


@each_setup
def test_training_goes_on_after_skipped_steps(runs, run):
    def without_statistics(name):  # each rank keeps its own
        return {
            key: value
            for key, value in state(runs / name).items()
            if ".net.1.running" not in key and "tracked" not in key
        }

    recovered = without_statistics(f"{run}-recovered")
    torch.testing.assert_close(recovered, without_statistics("1-stage0-recovered"), rtol=0, atol=1e-5)
    assert not torch.equal(recovered["weights/average"], state(runs / f"{run}-faults")["weights/average"])
