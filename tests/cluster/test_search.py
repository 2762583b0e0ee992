"""A sweep's definition, proposals, cut-offs and table, without running a trial."""

import csv
from itertools import product
from math import log10
from pathlib import Path
from statistics import median

import numpy as np
import pytest
import torch
from jobs import SMALL_EDMAE, job
from tiny_data import noise_clips, write_dataset

from echo_pretrain.cluster.sweep.definition import SweepConfig, load_definition, shipped_sweeps
from echo_pretrain.cluster.sweep.ledger import Ledger, Probe, Trial, find_ledger
from echo_pretrain.cluster.sweep.rank import Seat
from echo_pretrain.cluster.sweep.results import write_results
from echo_pretrain.cluster.sweep.space import Space
from echo_pretrain.cluster.sweep.trial import variables
from echo_pretrain.cluster.sweep.tuning import Halving
from echo_pretrain.cluster.sweep.validation import ValidationProbe
from echo_pretrain.engine.config import load_config
from shards.location import Location

GIVEN = ["data.path=data", "run.dir=out", "sweep.target=asd"]
RATES = {"optim.lr": {"min": "1e-6", "max": "1", "log": "true"}}


def run_search(space, search, count, score=lambda values: 0.0, seed=0, sign=1):
    trials = []
    for number in range(count):
        values = Space(space).propose(search, seed, trials, sign)
        trials.append(Trial(number, values, "finished", [Probe(1, 1, score(values))]))
    return [trial.values for trial in trials]


@pytest.mark.parametrize("name", shipped_sweeps())
def test_every_extreme_of_a_shipped_sweep_is_a_valid_config(name):
    definition = load_definition(name, [*GIVEN, "data.domain=asd"])
    assert {definition.config(values).method.name for values in definition.space.extremes()} == {
        name.split("-")[0]
    }


def test_keys_may_be_dotted_nested_or_overridden_and_the_base_lies_beside_the_sweep(tmp_path):
    (tmp_path / "mine.yaml").write_text("method: {name: edmae, growth: 8}\ntrain: {steps: 9, micro_batch: 2}")
    (tmp_path / "sweep.yaml").write_text(
        "base: mine.yaml\ntrain.steps: 7\nsweep.search: grid\n"
        "space:\n  method: {blocks: [[2, 2], [4]]}\n  optim.lr: [1, 2]\n  run.seed: [1, 2]\n"
    )
    definition = load_definition(
        str(tmp_path / "sweep.yaml"), [*GIVEN, "space.optim.lr=[3e-4]", "space.run.seed=null"]
    )
    config = definition.config(definition.space.propose("grid", 0, [], 1))
    assert definition.trials == 2
    assert (config.method.growth, config.method.blocks, config.optim.lr) == (8, (2, 2), 3e-4)
    assert (config.train.steps, config.train.micro_batch, config.run.seed) == (7, 2, 0)


@pytest.mark.parametrize("search", ["grid", "random", "optuna"])
def test_a_small_space_is_covered_with_no_repeat(search):
    found = run_search({"a": ["1", "2", "3"], "b": [["4"], None]}, search, 6)
    assert sorted(map(str, found)) == sorted(str({"a": a, "b": b}) for a, b in product("123", [["4"], None]))


def test_random_values_follow_their_range_and_their_seed():
    space = RATES | {"depth": {"min": "1", "max": "3", "integer": "true"}}
    found = run_search(space, "random", 60)
    assert all(1e-6 <= values["optim.lr"] <= 1 for values in found)
    assert 1e-4 < median(values["optim.lr"] for values in found) < 1e-2
    assert {repr(values["depth"]) for values in found} == {"1", "2", "3"}
    assert found[:3] == run_search(space, "random", 3) != run_search(space, "random", 3, seed=1)


@pytest.mark.parametrize("sign", [1, -1])
def test_optuna_closes_in_on_the_best_value(sign):
    def distance(values):
        return abs(log10(values["optim.lr"]) + 5)

    found = run_search(RATES, "optuna", 30, lambda values: -sign * distance(values), sign=sign)
    assert median(map(distance, found[15:])) < 1  # 2 for random values


@pytest.mark.parametrize(("metric", "weak", "strong"), [("auc", 0.6, 0.95), ("mae", 0.95, 0.6)])
def test_cut_offs_come_from_the_ledger_and_a_passed_cut_is_not_faced_again(metric, weak, strong):
    lucky = Trial(1, {}, probes=[Probe(1, 10, weak)])
    ledger = Ledger({}, metric, [lucky, Trial(2, {}, "finished", [Probe(1, 10, 0.8), Probe(3, 30, 0.8)])])
    halving = Halving(SweepConfig(target="a"), ledger)
    assert halving.stops(Trial(3, {}), Probe(1, 10, weak))
    assert not halving.stops(Trial(4, {}), Probe(1, 10, strong))
    assert not halving.stops(lucky, Probe(1, 10, weak))
    assert halving.stops(lucky, Probe(3, 30, weak))
    assert not Halving(SweepConfig(target="a", asha=False), ledger).stops(Trial(3, {}), Probe(1, 10, weak))


def test_a_rank_sees_the_gpus_of_its_trial_on_its_node_and_takes_its_own():
    seats = [Seat("a", 1, ["5"]), Seat("a", 2, ["3"]), Seat("b", 3, ["0"])]
    found = [variables(seats, rank) for rank in range(3)]
    assert [each["CUDA_VISIBLE_DEVICES"] for each in found] == ["5,3", "5,3", "0"]
    assert [(each["LOCAL_RANK"], each["LOCAL_WORLD_SIZE"]) for each in found] == [
        *zip("010", "221", strict=True)
    ]
    assert {(each["MASTER_ADDR"], each["MASTER_PORT"]) for each in found} == {("a", "1")}
    assert variables([Seat("a", 1, [])], 0)["CUDA_VISIBLE_DEVICES"] == ""


def test_a_number_is_scored_by_its_mean_error(tmp_path):
    clips = [clip // 4 + np.uint8(180 * (number % 2)) for number, clip in enumerate(noise_clips(32))]
    labels = {"level": [float(clip.mean()) for clip in clips]}
    write_dataset(tmp_path, clips, splits=["train"] * 24 + ["val"] * 8, labels=labels)
    config = load_config(SMALL_EDMAE[0], job("run", tmp_path)[1:])
    probe = ValidationProbe(SweepConfig(target="level"), config)
    assert probe.metric == "mae"
    assert probe.score(config.build_method(), torch.device("cpu")) < 20  # guessing the mean gives 90


def test_results_rank_by_progress_then_score_and_keep_text_as_text(tmp_path):
    odd = "=cmd() <b>$x^$"
    definition = load_definition("edmae-tiny", [*GIVEN, f"space.data.where=['{odd}', b]"])
    fates = [("stopped", 1, 0.1), ("finished", 4, 6.0), ("finished", 4, 5.0), ("failed", 3, 0.2)]
    values = {"method.mask_ratio": "0.5", "data.where": odd}
    trials = [
        Trial(
            number,
            values | {"optim.lr": ["2.0e-3", "5.0e-4"][number % 2]},
            state,
            [Probe(probe, 30 * probe, score)],
        )
        for number, (state, probe, score) in enumerate(fates, 1)
    ]
    ledger, folder = Ledger({}, "mae", trials), Location(tmp_path)
    ledger.write(folder)
    assert find_ledger(folder) == ledger
    write_results(folder, definition, ledger)
    rows = list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))
    assert [row["trial"] for row in rows] == ["003", "002", "001", "004"]
    assert rows[0]["data.where"] == f"'{odd}"
    assert "<b>" not in (tmp_path / "report.html").read_text()
    best = load_config(str(tmp_path / "best.yaml"))
    assert (best.optim.lr, best.data.where, best.run.dir) == (5e-4, odd, str(tmp_path / "best"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.target=null", "sweep.target"),
        ("sweep.target=ads", "asd"),
        ("sweep.trails=3", "Did you mean sweep.trials"),
        ("sweep.metric=mae", "Use auc or top1"),
        ("space.optim.rl=[1, 2]", "Did you mean optim.lr"),
        ("space.optim.lr={min: 1e-4, max: 1e-2}", "A grid needs a list"),
        ("space.optim.lr={min: 0, max: 1, log: true}", "above 0"),
        ("space.optim.lr=[]", "nothing to choose"),
        ("space=null", "no keys under"),
        ("optim.lr=1", "both set and searched"),
        ("base=null", "no config to start from"),
        ("train.global_batch=7", "cannot be shared by 1 rank"),
        ("space.train.preferred_micro_batch=[2, 4]", "Search train.micro_batch"),
        ("data.path=absent", "absent"),
        ("run.dir=.", "holds best.yaml"),
    ],
)
def test_a_mistake_is_named_before_ray_starts(cli, small_data, override, message, monkeypatch):
    monkeypatch.setattr("echo_pretrain.cluster.sweep.driver.ray_session", None)
    Path("best.yaml").touch()
    status, _, err = cli("sweep", "edmae-tiny", *GIVEN, f"data.path={small_data}", override)
    assert (status, message in err) == (2, True), err
    assert [path.name for path in Path().iterdir()] == ["best.yaml"]
