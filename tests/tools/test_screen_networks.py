from pathlib import Path

import cv2
import matplotlib
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from shards.sector.layout import Content
from shards.sector.network import shuffle_pixels
from tools.screen_networks import echoes, lettering, patches, screens
from tools.screen_networks.__main__ import RECIPES, train_and_export

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def use_small_pools(monkeypatch):
    """The training fonts need not be installed."""
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    monkeypatch.setattr(lettering, "find_font_families", lambda held_out: [[font]])
    monkeypatch.setattr(patches, "POOL_USES", 2)
    monkeypatch.setattr(echoes, "PHANTOM_COUNT", 1)


@pytest.mark.parametrize(("name", "shape"), [("overlays", (6, 36, 52)), ("layout", (5, 192, 256))])
def test_training_repeats_and_opencv_runs_the_export_as_torch_does(tmp_path, monkeypatch, name, shape):
    monkeypatch.setitem(RECIPES, name, (*RECIPES[name][:3], 2))
    for file in ("a.onnx", "b.onnx"):
        train_and_export(name, tmp_path / file, steps=2)
    exported = (tmp_path / "a.onnx").read_bytes()
    assert exported == (tmp_path / "b.onnx").read_bytes()
    assert b"networks.py" not in exported
    network = RECIPES[name][0]().eval()
    network.load_state_dict(load_file(tmp_path / "a.safetensors"))
    planes = torch.randn(1, *shape)
    expected = network(planes).detach().numpy()
    loaded = cv2.dnn.readNetFromONNX(str(tmp_path / "a.onnx"))
    loaded.setInput(planes.numpy())
    assert abs(loaded.forward() - expected).max() < 0.02 * expected.std()


def test_pixel_shuffle_matches_torch():
    logits = torch.randn(8, 3, 5)
    assert np.array_equal(shuffle_pixels(logits.numpy()), functional.pixel_shuffle(logits, 2))


@pytest.mark.parametrize("seed", range(20))
def test_every_stroke_of_a_line_is_labeled(seed):
    rng = np.random.default_rng(seed)
    rgb = np.full((patches.HEIGHT, patches.WIDTH, 3), 90, np.uint8)
    label = np.zeros(rgb.shape[:2], np.uint8)
    patches.draw_text(rng, rgb, label, lettering.render_lines(rng), sigma=0)
    with_outline = cv2.dilate(label, np.ones((5, 5), np.uint8))
    assert with_outline[2:-2, 2:-2][(rgb != 90).any(axis=2)[2:-2, 2:-2]].all()


def test_a_screen_labels_signal_only_inside_its_panes():
    rng = np.random.default_rng(0)
    generator = screens.ScreenGenerator(uses=1)
    seen = set()
    for _ in range(25):
        screen = generator.make_screen(rng, 320, 240)
        seen.update(np.unique(screen.content).tolist())
        assert (screen.content[(screen.signal | screen.flow) > 0] > Content.PANEL).all()
    assert seen >= {Content.PANEL, Content.TISSUE, Content.M_MODE, Content.SPECTRUM}
