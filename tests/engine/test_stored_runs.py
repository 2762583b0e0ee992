"""Runs on the phantom, stored in format 1. Never make them again: later versions must open them."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from jobs import train

from echo_pretrain import load_encoder
from echo_pretrain.engine.run_record import load_method
from shards.errors import UserError

FORMAT_1 = Path(__file__).parent / "format-1"
DATA = Path(__file__).parents[1] / "shards" / "format-1" / "jpeg"
CLIP = torch.linspace(0, 1, 4 * 16 * 16).view(1, 1, 4, 16, 16)


@pytest.mark.parametrize(("name", "pixels"), [("edmae", CLIP[:, :, 0]), ("cardiacnet", CLIP)])
def test_the_encoder_and_the_checkpoint_open_whole(name, pixels):
    encoder = load_encoder(FORMAT_1 / name)
    expected = safetensors.torch.load_file(FORMAT_1 / "expected.safetensors")[name]
    torch.testing.assert_close(encoder(pixels), expected, atol=1e-4, rtol=1e-4)
    method, _, step = load_method(str(FORMAT_1 / name))
    assert step == 2
    torch.testing.assert_close(list(method.encoder().parameters()), list(encoder.parameters()))


def test_the_run_goes_on(tmp_path):
    run = shutil.copytree(FORMAT_1 / "edmae", tmp_path / "run")
    config = json.dumps(json.loads((run / "run.json").read_text())["config"])
    assert train([config, f"data.path={DATA}", f"run.dir={run}", "train.steps=3"]).finished
    assert [start["step"] for start in json.loads((run / "run.json").read_text())["starts"]] == [0, 2]


@pytest.mark.parametrize("file", ["run.json", "checkpoints/000000002.json"])
def test_a_later_format_is_refused(tmp_path, file):
    record = shutil.copytree(FORMAT_1 / "edmae", tmp_path / "run") / file
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="Upgrade"):
        load_method(str(tmp_path / "run"))
