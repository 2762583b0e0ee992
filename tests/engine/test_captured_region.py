"""A CUDA graph replays fixed operators on fixed addresses. This records each region that a GPU would capture.

Triton launches are recorded and not run, so the values are meaningless; tests/kernels checks those.
"""

from textwrap import indent

import pytest
import torch
from evaluations import QUICK, evaluate
from jobs import SMALL_EDMAE, job, train
from manual import blocks
from small_cardiacnet import SMALL_CARDIACNET
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import InterpretedFunction

from echo_pretrain.engine import cuda_graph, step_runner, trainer
from echo_pretrain.engine.compiling import StepPlan

EDMAE = [*SMALL_EDMAE, "method.growth=16", "method.masking=block", "method.standardise=frame"]
METHODS = {
    "edmae": EDMAE,
    "cardiacnet-fast": SMALL_CARDIACNET,
    "cardiacnet-paper": [*SMALL_CARDIACNET, "method.design=paper"],
}
THREE_STEPS = ["train.steps=3", "train.global_batch=4", "train.micro_batch=4"]
# `lift_fresh` wraps a tensor made from host data. The others read values on the host.
HOST_OPERATORS = {
    "lift_fresh",
    "_local_scalar_dense",
    "nonzero",
    "masked_select",
    "bincount",
    "_unique2",
    "equal",
}
# In deterministic mode, a GPU sorts for these.
SCATTER_OPERATORS = {"index_put", "index_put_", "_index_put_impl_", "index_add", "index_add_", "index_copy"}
SCATTER_OPERATORS |= {"scatter", "scatter_", "scatter_add", "scatter_add_", "upsample_bilinear2d_backward"}


class OperatorTrace(TorchDispatchMode):
    """Each operator with its shapes and scalars, and the address of each tensor that it did not produce."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.external_tensors = []  # kept alive, so that a fresh tensor cannot take an earlier one's address
        self._produced = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        inputs = _flatten([args, list((kwargs or {}).items())])
        self.record(operator.overloadpacket.__name__, inputs)
        outputs = operator(*args, **kwargs or {})
        aliased = _map_storages(inputs)
        self._produced |= {
            key: value for key, value in _map_storages(_flatten(outputs)).items() if key not in aliased
        }
        return outputs

    def record(self, name, inputs):
        self.calls.append((name, list(map(self._describe, inputs))))

    def _describe(self, value):
        if not isinstance(value, torch.Tensor):
            return repr(value)
        assert not value.is_meta, "a tensor was made without a device, so on the host"
        if value.untyped_storage().data_ptr() in self._produced:
            return value.dtype, value.shape
        self.external_tensors.append(value)
        return value.dtype, value.shape, value.data_ptr()


def _flatten(value):
    return [leaf for item in value for leaf in _flatten(item)] if isinstance(value, list | tuple) else [value]


def _map_storages(values):
    return {value.untyped_storage().data_ptr(): value for value in values if isinstance(value, torch.Tensor)}


@pytest.fixture
def traces(monkeypatch):
    """Of every run of the captured region."""
    traces = []
    active = []
    initialize = cuda_graph.CapturedStep.__init__

    def initialize_with_tracing(self, run_step, example):
        def run_traced(batch):
            with torch.device("meta"), OperatorTrace() as trace:
                active.append(trace)
                result = run_step(batch)
            traces.append(active.pop())
            return result

        initialize(self, run_traced, example)

    def record_launch(kernel, *arguments, **options):
        for trace in active:
            trace.record(f"triton.{kernel.__name__}", _flatten([arguments, list(options.items())]))

    monkeypatch.setattr(cuda_graph.CapturedStep, "__init__", initialize_with_tracing)
    monkeypatch.setattr(InterpretedFunction, "run", record_launch)
    monkeypatch.setattr(trainer, "choose_step_plan", lambda *_: StepPlan(triton=True, graph=True))
    for check in ("check_kernels", "check_outputs"):
        monkeypatch.setattr(step_runner, check, lambda *_: None)
    return traces


def assert_capturable(traces, replay_count, uses_triton=True):
    assert len(traces) == 2 + replay_count  # after the capture and its check
    first, *others = (trace.calls for trace in traces[1:])  # the first run may fill caches, as a warm-up does
    assert all(calls == first for calls in others)
    names = {name for name, _ in first}
    assert any(name.startswith("triton.") for name in names) == uses_triton
    assert names & (HOST_OPERATORS | SCATTER_OPERATORS) == set()


@pytest.mark.parametrize("method", METHODS)
def test_pretraining_replays_the_same_operators(small_data, tmp_path, traces, method):
    train(job(tmp_path, small_data, *THREE_STEPS, base=METHODS[method]))
    assert_capturable(traces, replay_count=3)


@pytest.mark.parametrize("target", ["mask", "ef,view"])
def test_fine_tuning_replays_the_same_operators(labeled_run, tmp_path, traces, target):
    evaluate("finetune", *labeled_run, target, tmp_path, *QUICK, *THREE_STEPS, "optim.lr=1e-9")
    assert_capturable(traces, replay_count=3)


def test_the_manuals_method_can_be_captured(small_data, tmp_path, traces, monkeypatch):
    (module,), (hooks,), (config,) = (
        blocks("docs/new-method.md", language=name) for name in ("python", "py", "yaml")
    )
    (tmp_path / "captured_denoise.py").write_text(module + indent(hooks, "    "))
    (tmp_path / "denoise.yaml").write_text(config)
    monkeypatch.syspath_prepend(tmp_path)
    base = [str(tmp_path / "denoise.yaml"), "method.name=captured_denoise:Denoise", "train.steps=2"]
    train(job(tmp_path / "run", small_data, base=base))
    assert_capturable(traces, replay_count=4, uses_triton=False)


def test_the_trace_detects_host_values_and_fresh_inputs():
    def trace_calls(weight):
        with OperatorTrace() as trace:
            float((weight * torch.tensor([2.0])).sum())
        return trace

    first, second = trace_calls(torch.ones(1)), trace_calls(torch.ones(1))
    assert {name for name, _ in first.calls} >= {"lift_fresh", "_local_scalar_dense"}
    assert first.calls != second.calls
