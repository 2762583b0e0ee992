"""Evaluation on a device with Triton, which here is its interpreter."""

import pytest
import torch
from densenet_cases import build_densenet

from echo_pretrain.engine import inference
from echo_pretrain.kernels.densenet import encoder


def raise_compiler_error(stages):
    raise RuntimeError("out of shared memory")


@pytest.mark.parametrize(
    ("fault", "call_count", "message"),
    [
        (list, 3, ""),
        (lambda stages: [2 * stages[-1]], 1, "relative error is 1 "),
        (raise_compiler_error, 1, "shared memory"),
    ],
    ids=["correct", "wrong", "failing"],
)
def test_kernels_are_checked_once_and_used_only_if_correct(monkeypatch, caplog, fault, call_count, message):
    calls = []
    encode_frames = encoder.encode_frames
    monkeypatch.setattr(inference, "is_triton_available", lambda device: True)
    monkeypatch.setattr(
        encoder, "encode_frames", lambda *inputs: calls.append(1) or fault(encode_frames(*inputs))
    )
    network = build_densenet(16, (1,), 1).eval()
    for pixels in torch.rand(2, 3, 1, 8, 8):
        actual = inference.run_inference(network, "fp32", pixels)
        torch.testing.assert_close(actual, network.net.forward_features(pixels))
    assert len(calls) == call_count
    assert message in caplog.text
    assert bool(caplog.text) == bool(message)
