import base64
import html
import io
import json
import os
import re
import shutil
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from jobs import job, metrics, train
from PIL import Image, ImageColor
from s3_server import s3  # noqa: F401
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from echo_pretrain.cli import main
from echo_pretrain.engine.config import load_config
from echo_pretrain.engine.trackers import Trackers
from shards.errors import UserError

ODD_NAME = "<b>$x^$ & 'q'"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, small_data):
    """A finished run, and one that is as a live run looks: no encoder yet, and half a line written."""
    folder = tmp_path_factory.mktemp("runs")
    train(job(folder / "whole", small_data, "train.checkpoint_every=3"))
    train(job(folder / ODD_NAME, small_data, "optim.lr=0.02", "run.max_minutes=1e-9"))
    with (folder / ODD_NAME / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    return folder / "whole", folder / ODD_NAME


def tensorboard_shows(folder, name):
    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(name)]


def assert_tensorboard_agrees(folder, run):
    for name in ("loss", "alignment", "lr"):
        logged = [(line["step"], line[name]) for line in metrics(run)]
        np.testing.assert_allclose(tensorboard_shows(folder, name), logged, rtol=1e-6)


def table_rows(page):
    rows = (re.findall("<t[dh].*?>(.*?)</t[dh]>", row) for row in re.findall("<tr>(.*?)</tr>", page))
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in rows]


def test_a_comparison_shows_finished_and_live_runs(runs, tmp_path):
    main(["report", *map(str, runs), "--out", str(tmp_path / "new" / "page.html")])
    page = (tmp_path / "new" / "page.html").read_text()
    rows = table_rows(page)
    assert rows[1][:5] == ["whole", "edmae", "5 of 5", "finished", f"{metrics(runs[0])[-1]['loss']:.4g}"]
    assert rows[2][:3] == [ODD_NAME, "edmae", "1 of 5"]
    assert ["optim.lr", "0.001", "0.02"] in rows
    assert "data.size" not in page
    assert "<b>" not in page
    sources = re.findall('(?:src|href)="(.*?)"', page)
    assert all(source.startswith("data:") for source in sources)
    drawn = Image.open(io.BytesIO(base64.b64decode(sources[0].partition(",")[2]))).convert("RGB")
    legend = {ImageColor.getrgb(colour) for colour in re.findall(r'background: (#\w+)"', page)}
    assert len(legend) == 2
    assert legend <= {colour for _, colour in drawn.getcolors(1 << 24)}


def test_runs_of_the_same_name_are_told_apart(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a/run", "b/run"):
        shutil.copytree(runs[0], name)
    main(["report", "a/run", "b/run", "a/run/"])
    assert [row[0] for row in table_rows((tmp_path / "comparison.html").read_text())[1:]] == [
        "a/run",
        "b/run",
    ]


def test_one_run_gets_its_own_page_and_a_wrong_folder_is_named(runs, tmp_path, capsys):
    main(["report", str(runs[1])])
    assert "step 1 of 5" in (runs[1] / "report.html").read_text()
    with pytest.raises(SystemExit, match="2"):
        main(["report", str(runs[0]), str(tmp_path)])
    assert f"There is no run at {tmp_path}" in capsys.readouterr().err


def test_tensorboard_shows_each_step_once_after_a_crash(runs, small_data, tmp_path):
    run = shutil.copytree(runs[0], tmp_path / "run")
    for lost in (run / "encoder.safetensors", *run.glob("checkpoints/000000005.*")):
        lost.unlink()
    train(job(run, small_data))
    assert len(list((run / "tensorboard").iterdir())) == 2
    assert_tensorboard_agrees(run / "tensorboard", run)


def test_tensorboard_logs_reach_an_object_store(s3, small_data, tmp_path):  # noqa: F811
    run = s3.url()
    train(job(run, small_data, "train.steps=2"))
    s3.fs.get(f"{run}/tensorboard", str(tmp_path / "copy"), recursive=True)
    assert_tensorboard_agrees(tmp_path / "copy", run)


def test_a_tracker_that_cannot_write_only_warns(small_data, tmp_path):
    (tmp_path / "tensorboard").touch()
    with patch("echo_pretrain.engine.trackers.log") as log:
        assert train(job(tmp_path, small_data, "train.steps=1")).finished
    log.warning.assert_called_once()


def config_with(run, *overrides):
    name, *rest = job(run, "/secret-place/data", *overrides)
    return load_config(name, rest)


@pytest.mark.parametrize("overrides", [[], ["logging.wandb=false"], ["logging.wandb=None"]])
def test_wandb_is_off_unless_a_project_is_named(overrides, tmp_path):
    assert config_with(tmp_path, *overrides).logging.wandb is None


def test_a_missing_wandb_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        Trackers(config_with(tmp_path, "logging.wandb=echo"), 0)


def test_wandb_gets_the_numbers_under_one_id_and_no_path(tmp_path):
    # In a process of its own, as wandb keeps a helper process until its parent ends.
    script = """if True:
        import json, sys
        from echo_pretrain.engine.config import config_from
        from echo_pretrain.engine.trackers import Trackers
        with Trackers(config_from(json.loads(sys.argv[1])), 7) as trackers:
            trackers.log({"step": 8, "loss": 0.123456})
    """
    (tmp_path / "wandb-id").write_text("first0start")
    config = json.dumps(config_with(tmp_path, "logging.wandb=echo").shareable())
    offline = os.environ | {"WANDB_MODE": "offline", "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script, config], env=offline, check=True)
    (recorded,) = tmp_path.glob("wandb/offline-run-*/run-first0start.wandb")
    assert b"0.123456" in recorded.read_bytes()
    assert b"mask_ratio" in recorded.read_bytes()
    assert b"secret-place" not in recorded.read_bytes()
