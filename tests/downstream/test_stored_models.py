"""Models trained on the phantom, in format 1. Never make them again: later versions must open them."""

from pathlib import Path

import numpy as np
import pytest
import torch

from echo_pretrain.downstream.models import load_model
from echo_pretrain.engine import weights_file
from echo_pretrain.engine.run_record import load_method
from shards import Dataset, UserError

TESTS, CPU = Path(__file__).parents[1], torch.device("cpu")
FORMAT_1 = TESTS / "downstream" / "format-1"


@pytest.mark.parametrize("name", ["linear", "knn", "attentive", "mask"])
def test_a_stored_model_predicts_as_it_did(name):
    data, (model, _) = (
        Dataset(TESTS / "shards" / "format-1" / "jpeg"),
        load_model(str(FORMAT_1 / f"{name}.safetensors"), CPU),
    )
    if name == "mask":
        found = next(model.probabilities(data, [(0, 1, None)], "fp32"))[-1]
    else:
        found = np.hstack(model.outputs(model.features(data, np.arange(3), "fp32")))
    assert found == pytest.approx(np.load(FORMAT_1 / "expected.npz")[name], abs=0.02)


def test_a_stored_fine_tuning_opens_at_the_weights_of_its_model():
    method, _, step = load_method(str(TESTS / "engine" / "format-2" / "finetune"))
    model, _ = load_model(str(FORMAT_1 / "mask.safetensors"), CPU)
    assert step == 2
    torch.testing.assert_close(list(method.parameters()), list(model.parameters()))


@pytest.mark.parametrize(
    ("facts", "message"), [({"format": 99}, "Upgrade"), ({"format": 1}, "is not a model")]
)
def test_a_later_format_or_another_file_is_refused(tmp_path, facts, message):
    (tmp_path / "model.safetensors").write_bytes(weights_file.to_bytes({}, facts))
    with pytest.raises(UserError, match=message):
        load_model(str(tmp_path), CPU)
