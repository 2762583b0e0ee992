"""`train.compile` changes no result. Inductor itself takes minutes, so `make gpu-check` runs that."""

from functools import partial

import pytest
import torch
from jobs import STEADY, assert_same_state, job, train

from echo_pretrain.engine.config import load_config
from shards.errors import UserError


@pytest.fixture
def traced_graphs(monkeypatch):
    """Traces as Inductor would, forward and backward."""
    trace = partial(torch.compile, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", lambda work, mode=None, **options: trace(work, **options))
    counts = torch._dynamo.utils.counters["stats"]
    counts.clear()
    yield lambda: counts["unique_graphs"]
    torch.compiler.reset()


def test_traced_edmae_ends_like_an_eager_run(small_data, tmp_path, traced_graphs):
    train(job(tmp_path / "traced", small_data, "train.compile=graphs", STEADY))
    assert traced_graphs() >= 2  # the heads, and the target's normalization
    train(job(tmp_path / "eager", small_data, STEADY))
    assert_same_state(tmp_path / "traced", tmp_path / "eager", 1e-6)


def test_partitioned_parameters_are_refused():
    with pytest.raises(UserError, match=r"zero\.stage to 0, 1 or 2"):
        load_config("edmae", ["data.path=x", "run.dir=y", "train.compile=kernels", "zero.stage=3"])
