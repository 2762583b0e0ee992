"""`train.compile=auto` on a device with Triton, which here is its interpreter."""

import logging

import pytest
import torch
from jobs import SMALL_EDMAE, STEADY, assert_same_state, job, train
from toy_method import TOY

from echo_pretrain.engine import compiling
from echo_pretrain.engine.compiling import StepPlan, choose_step_plan
from echo_pretrain.engine.config import load_config
from echo_pretrain.kernels.densenet import block, encoder
from shards.errors import UserError

SUPPORTED_EDMAE = [
    *(*SMALL_EDMAE, STEADY, "method.growth=16", "method.blocks=[1]", "data.size=16", "method.alignment=0"),
    *("train.steps=2", "train.global_batch=2"),
]


@pytest.fixture
def triton_device(monkeypatch):
    monkeypatch.setattr(compiling, "is_triton_available", lambda device: True)


@pytest.mark.parametrize(
    ("base", "overrides", "device", "expected"),
    [
        (SMALL_EDMAE, [], "cuda", StepPlan(True, None, True)),
        (SMALL_EDMAE, [], "cpu", StepPlan()),
        (SMALL_EDMAE, ["zero.stage=3"], "cuda", StepPlan(True)),
        (SMALL_EDMAE, ["train.compile=eager"], "cuda", StepPlan()),
        (SMALL_EDMAE, ["train.compile=kernels"], "cuda", StepPlan(True, "default")),
        (SMALL_EDMAE, ["train.compile=graphs"], "cuda", StepPlan(True, "default", True)),
        (TOY, [], "cuda", StepPlan(True)),
        (TOY, ["train.compile=graphs"], "cuda", StepPlan(True, "reduce-overhead")),
    ],
)
def test_each_setting_has_its_documented_plan(monkeypatch, base, overrides, device, expected):
    monkeypatch.setattr(compiling, "is_triton_available", lambda device: device.type == "cuda")
    name, *arguments = job("unused", "unused", *overrides, base=base)
    config = load_config(name, arguments)
    assert choose_step_plan(config, config.build_method(), torch.device(device)) == expected


@pytest.mark.parametrize("stage", [1, 3])
def test_a_job_on_the_kernels_matches_the_reference(small_data, tmp_path, triton_device, caplog, stage):
    base = [*SUPPORTED_EDMAE, f"zero.stage={stage}"]
    with caplog.at_level(logging.INFO):
        train(job(tmp_path / "auto", small_data, base=base))
    assert "Training with Triton kernels." in caplog.text
    train(job(tmp_path / "eager", small_data, "train.compile=eager", base=base))
    assert_same_state(tmp_path / "auto", tmp_path / "eager", 1e-4)


def test_a_compiler_error_continues_on_the_reference_path(
    small_data, tmp_path, triton_device, monkeypatch, caplog
):
    def fail(*arguments):
        raise RuntimeError("out of shared memory")

    monkeypatch.setattr(encoder, "run_stem", fail)
    train(job(tmp_path / "auto", small_data, base=SUPPORTED_EDMAE))
    assert "continues on the slower reference path" in caplog.text
    assert "out of shared memory" in caplog.text
    train(job(tmp_path / "eager", small_data, "train.compile=eager", base=SUPPORTED_EDMAE))
    assert_same_state(tmp_path / "auto", tmp_path / "eager")


def test_a_wrong_gradient_stops_the_job(small_data, tmp_path, triton_device, monkeypatch):
    backward = block.run_conv1x1_backward
    monkeypatch.setattr(
        block, "run_conv1x1_backward", lambda *inputs: [2 * part for part in backward(*inputs)]
    )
    with pytest.raises(
        UserError, match="Triton kernels in fp32: the relative error of the gradients of online"
    ):
        train(job(tmp_path, small_data, base=SUPPORTED_EDMAE))
