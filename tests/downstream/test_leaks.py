import json
import shutil

import numpy as np
import pytest
from evaluations import QUICK, evaluate
from jobs import job, train
from tiny_data import noise_clips, write_dataset

from shards import UserError

SPLITS = ["train"] * 6 + ["val"] * 3 + ["test"] * 3
LABELS = {"y": [0, 1] * 6}
OLD, NEW = noise_clips(12, frames=1), noise_clips(12, frames=1, seed=1)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on patients p0, p2 and p4."""
    folder = tmp_path_factory.mktemp("leaks")
    write_dataset(folder / "data", OLD, splits=SPLITS, patients=[f"p{n}" for n in range(12)], labels=LABELS)
    train(job(folder / "run", folder / "data", "data.where=y == 0"))
    return folder / "run"


def other_data(folder, last_clip=NEW[-1], last_patient="q", key=None):
    patients = [*(f"q{n}" for n in range(11)), last_patient]
    write_dataset(folder / "data", [*NEW[:-1], last_clip], splits=SPLITS, patients=patients, labels=LABELS)
    if key:
        manifest = folder / "data" / "manifest-00001.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"key_id": key}))
    return folder / "data"


@pytest.mark.parametrize("leak", [{"last_patient": "p2"}, {"last_clip": OLD[4], "key": "another"}])
def test_a_pretrained_patient_or_clip_is_refused(run, tmp_path, leak, capsys):
    data = other_data(tmp_path, **leak)
    with pytest.raises(UserError, match="trained on 1 of the test patients"):
        evaluate("probe", run, data, "y", tmp_path / "out")
    with pytest.raises(SystemExit, match="2"):
        evaluate("finetune", run, data, "y", tmp_path / "out", *QUICK)
    assert "trained on 1 of the test patients" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("patient", ["p1", "p10"], ids=["filtered out", "held out"])
def test_a_patient_that_pretraining_never_read_is_no_leak(run, tmp_path, patient):
    result = evaluate("probe", run, other_data(tmp_path, last_patient=patient), "y", tmp_path / "out")
    assert result["probe"]["leaks"] == "The encoder was trained on no test patient."


def test_it_says_when_it_cannot_tell(run, tmp_path, caplog):
    keyed = other_data(tmp_path / "keyed", last_patient="p2", key="another")
    assert "different private keys" in evaluate("probe", run, keyed, "y", tmp_path / "a")["probe"]["leaks"]
    alone, data = shutil.copy(run / "encoder.safetensors", tmp_path), other_data(tmp_path, last_patient="p2")
    evaluate("probe", alone, data, "y", tmp_path / "b")
    assert "name it with --pretrained-on" in caplog.text
    with pytest.raises(UserError, match="test patients"):
        evaluate("probe", alone, data, "y", tmp_path / "c", "--pretrained-on", run.parent / "data")


def test_a_fine_tuned_encoder_remembers_both_its_data_sets(run, tmp_path):
    evaluate("finetune", run, other_data(tmp_path), "y", tmp_path / "tuned", *QUICK)
    patients = [*np.arange(10).astype(str), "p0", "q0"]
    write_dataset(
        tmp_path / "third", noise_clips(12, 1, seed=2), splits=SPLITS, patients=patients, labels=LABELS
    )
    with pytest.raises(UserError, match="trained on 2 of the test patients"):
        evaluate("probe", tmp_path / "tuned", tmp_path / "third", "y", tmp_path / "out")


def test_a_run_answers_for_the_one_that_it_continued(run, tmp_path):
    data = other_data(tmp_path, last_patient="p2")
    train(job(tmp_path / "run", data, f"run.init_from={run}"))
    with pytest.raises(UserError, match="trained on 1 of the test patients"):
        evaluate("probe", tmp_path / "run", data, "y", tmp_path / "out")
    alone = shutil.copy(tmp_path / "run" / "encoder.safetensors", tmp_path)
    assert "began from another run" in evaluate("probe", alone, data, "y", tmp_path / "out")["probe"]["leaks"]
