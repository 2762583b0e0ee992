import logging

import pytest
import yaml
from jobs import SMALL_EDMAE, job, launch, train

from echo_pretrain.cluster.outline import outline
from echo_pretrain.cluster.preflight import count_steps
from echo_pretrain.cluster.submission import portable
from echo_pretrain.cluster.sweep.definition import load_definition, shipped_sweeps
from echo_pretrain.cluster.sweep.driver import Sweep
from echo_pretrain.cluster.sweep.ledger import Trial
from echo_pretrain.downstream.finetune import FineTuning
from echo_pretrain.engine.batch_sizes import resolve_batch_sizes
from echo_pretrain.engine.config import load_config
from echo_pretrain.engine.run_record import read_record
from echo_pretrain.settings import shipped_configs
from shards.errors import UserError

PATHS = ["data.path=data", "run.dir=run"]
UNSET = ["train.global_batch=null", "train.micro_batch=null"]


def load_shipped_config(name):
    if name.startswith("finetune/"):
        return outline(FineTuning("encoder", "data", None, "out", name))
    return load_config(name, PATHS)


def get_sizes(config):
    return config.train.global_batch, config.train.micro_batch


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_config_resolves_on_1_to_64_ranks(name):
    config = load_shipped_config(name)
    preferred_global, preferred_micro = get_sizes(config)
    for rank_count in range(1, 65):
        global_batch, micro_batch = get_sizes(resolve_batch_sizes(config, rank_count))
        assert global_batch % (micro_batch * rank_count) == 0
        assert 2 <= micro_batch <= preferred_micro
        if preferred_global % (preferred_micro * rank_count) == 0:
            assert (global_batch, micro_batch) == (preferred_global, preferred_micro)
        if config.method.name == "cardiacnet":
            assert micro_batch % 2 == 0
            assert micro_batch >= max(4, 2 * (config.method.redrawn_pairs or 0))


@pytest.mark.parametrize(
    ("name", "rank_count", "expected"),
    [
        ("edmae", 4, (64, 16)),
        ("edmae", 8, (64, 8)),
        ("edmae", 3, (66, 11)),
        ("edmae", 64, (128, 2)),
        ("edmae-archive", 16, (1024, 64)),
        ("cardiacnet", 8, (32, 4)),
        ("cardiacnet-fast", 3, (126, 14)),
        ("cardiacnet-tiny", 2, (24, 12)),
        ("cardiacnet-tiny", 8, (48, 6)),
        ("finetune/default", 8, (16, 2)),
    ],
)
def test_derived_sizes_match_hand_calculation(name, rank_count, expected):
    assert get_sizes(resolve_batch_sizes(load_shipped_config(name), rank_count)) == expected


@pytest.mark.parametrize(("key", "value"), [("global_batch", 64), ("micro_batch", 16)])
def test_user_value_equal_to_the_preferred_one_is_not_adjusted(key, value, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(f"extends: edmae\ntrain: {{{key}: {value}}}")
    for source, overrides in (
        ("edmae", [f"train.{key}={value}"]),
        (str(path), []),
        (portable(str(path)), []),
    ):
        config = load_config(source, PATHS + overrides)
        assert get_sizes(resolve_batch_sizes(config, 2)) == (64, 16)
        with pytest.raises(UserError, match="cannot be shared by 8 ranks"):
            resolve_batch_sizes(config, 8)


def test_submitted_yaml_that_extends_a_shipped_config_still_derives(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("extends: edmae\noptim: {lr: 1e-4}")
    assert get_sizes(resolve_batch_sizes(load_config(portable(str(path)), PATHS), 8)) == (64, 8)


@pytest.mark.parametrize("name", shipped_sweeps())
def test_shipped_sweep_resolves_on_an_odd_rank_count(name):
    definition = load_definition(name, [*PATHS, "sweep.target=view", "sweep.ranks=7"])
    global_batch, micro_batch = get_sizes(definition.pin_batch_sizes(None).example())
    assert global_batch % (7 * micro_batch) == 0


def test_resumed_sweep_keeps_its_sizes(small_data, tmp_path):
    def open_sweep(rank_count):
        overrides = [f"data.path={small_data}", f"run.dir={tmp_path}", "sweep.target=asd"]
        return Sweep(load_definition("edmae-tiny", [*overrides, f"sweep.ranks={rank_count}"]))

    first = open_sweep(3)
    first.ledger.write(first.folder)
    section = open_sweep(1).orders(Trial(1, {}))["config"]["train"]
    assert (section["global_batch"], section["micro_batch"]) == (33, 11)
    with pytest.raises(UserError, match=r"rank counts: 1, 3\."):
        open_sweep(2)


def test_resumed_run_keeps_the_sizes_of_its_first_start(small_data, tmp_path, caplog):
    preferred = ["train.preferred_global_batch=6", "train.preferred_micro_batch=6"]
    arguments = job(tmp_path / "run", small_data, *UNSET, *preferred)
    assert launch(2, [[*arguments, "train.steps=1"]]) == [None]
    with caplog.at_level(logging.INFO, "echo_pretrain"):
        assert train([*arguments, "train.steps=2"]).finished
    assert "train.global_batch=6, train.micro_batch=3" in caplog.text
    assert [start["ranks"] for start in read_record(str(tmp_path / "run")).starts] == [2, 1]
    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["train"]
    assert (stored["global_batch"], stored["micro_batch"]) == (6, 3)
    with pytest.raises(UserError, match=r"by 3 ranks. Resume with one of these rank counts: 1, 2\."):
        count_steps(load_config(SMALL_EDMAE[0], arguments[1:]), 3)
