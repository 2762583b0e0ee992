import re

import onnx.reference
import pytest
import torch
from evaluations import command
from jobs import job, train
from small_cardiacnet import SMALL_CARDIACNET

from echo_pretrain import load_encoder


def from_the_card(out, library, pixels, monkeypatch):
    """Runs the card's own lines."""
    monkeypatch.chdir(out)
    code = re.search(rf"With {library}:\s+```python(.*?)```", (out / "README.md").read_text(), re.S)[1]
    assert "echo_pretrain" not in code
    exec(code, found := {"pixels": pixels})
    return found["features"]


@pytest.mark.parametrize(
    ("words", "libraries"),
    [([], ["timm", "torchvision"]), (["method.encoder=test_resnet", "data.channels=3"], ["timm"])],
)
def test_an_export_gives_the_same_features_without_this_package(
    folder, tmp_path, monkeypatch, words, libraries
):
    train(job(tmp_path / "run", folder / "data", "train.steps=2", *words))
    command("export", tmp_path / "run", "--out", tmp_path / "out")
    encoder = load_encoder(tmp_path / "run")
    pixels = torch.rand(3, encoder.inputs.channels, 32, 32)
    for library in libraries:
        found = from_the_card(tmp_path / "out", library, pixels, monkeypatch)
        torch.testing.assert_close(found, encoder(pixels), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("design", ["edmae", "fast", "paper"])
def test_onnx_gives_the_same_features_for_any_batch_and_names_no_path(folder, tmp_path_factory, design):
    run, tmp_path, pixels = folder / "run", tmp_path_factory.mktemp("out"), torch.rand(3, 1, 32, 32)
    if design != "edmae":
        run, pixels = tmp_path_factory.mktemp("run"), torch.rand(1, 1, 4, 16, 16)
        words = ["data.domain=bright", "train.steps=1", f"method.design={design}"]
        train(job(run, folder / "data", *words, base=SMALL_CARDIACNET))
    command("export", run, "--out", tmp_path)
    (found,) = onnx.reference.ReferenceEvaluator(str(tmp_path / "encoder.onnx")).run(
        None, {"pixels": pixels.numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(found), load_encoder(tmp_path)(pixels), atol=1e-3, rtol=1e-3)
    for file in tmp_path.iterdir():
        assert b".py" not in file.read_bytes(), file.name
