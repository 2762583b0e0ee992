"""What would make a GPU's host wait is counted here on the CPU."""

import traceback
from collections import Counter

import pytest
import torch
from jobs import SMALL_EDMAE, job, train
from small_cardiacnet import SMALL_CARDIACNET
from torch.overrides import TorchFunctionMode

from echo_pretrain.engine import loop

READS = {"item", "tolist", "numpy", "cpu", "__bool__", "__int__", "__float__", "__index__"}
SIZED_BY_VALUES = {"nonzero", "unique", "bincount", "masked_select"}


class Waits(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.places = Counter()

    def note(self, *_):
        self.places[traceback.extract_stack(limit=3)[0].name] += 1

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in READS | SIZED_BY_VALUES:
            self.note()
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("base", [SMALL_EDMAE, SMALL_CARDIACNET], ids=["edmae", "cardiacnet"])
def test_a_step_reads_from_the_device_once(small_data, tmp_path, monkeypatch, base, stage):
    from deepspeed import get_accelerator

    waits, record = Waits(), loop.Loop._record

    def watch_steps_three_and_four(self, *arguments):
        if self.progress.step == 4:
            waits.__exit__(None, None, None)
            watched.append(dict(waits.places))
        record(self, *arguments)
        if self.progress.step == 2:
            monkeypatch.setattr(get_accelerator(), "synchronize", lambda *_: waits.note())
            waits.__enter__()

    watched = []
    monkeypatch.setattr(loop.Loop, "_record", watch_steps_three_and_four)
    train(job(tmp_path, small_data, f"zero.stage={stage}", "train.steps=5", "train.log_every=9", base=base))
    assert watched == [{"_read_totals": 2}]


def test_the_counter_sees_each_kind_of_read():
    with Waits() as waits:
        values = torch.arange(3)
        assert values.sum() and int(values[1]) and len(values.bincount())
    assert waits.places.total() == 3
