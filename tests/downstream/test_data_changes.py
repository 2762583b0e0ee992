"""Runs and results when their data set leaks, is relabeled or loses a patient."""

import json
import shutil

import pyarrow.parquet as pq
import pytest
from evaluations import QUICK, command, evaluate, predictions
from jobs import job, metrics, train
from stored_data import copy_leaky_format_1, read_rows, save_clip, save_table

import shards
from echo_pretrain.downstream import embed, predict, probe
from shards import UserError

SPLITS = ["train"] * 8 + ["val"] * 2 + ["test"] * 4
QUICKEST = [*QUICK, "train.steps=2"]


def shard_patients(directory, name, splits, size=32, **options):
    """Patient `Pn` has the one file `n`, and `y` alternates."""
    rows = [(n, split, n % 2, 40 + 1.5 * n) for n, split in enumerate(splits)]
    table = save_table(directory / "labels.csv", "file,split,y,ef", rows)
    shards.shard(directory / "archive", directory / name, table, "y,ef", size=size, workers=1, **options)
    return directory / name


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    for n in range(len(SPLITS)):
        save_clip(directory / f"archive/{n}", n, f"P{n}")
    train(job(directory / "run", shard_patients(directory, "data", SPLITS), "train.steps=1"))
    return directory


@pytest.fixture
def data(original, tmp_path):
    for name in ("archive", "data", "data.private"):
        shutil.copytree(original / name, tmp_path / name)
    return tmp_path / "data"


def test_pretrained_patients_under_another_key_and_size_are_refused(original, data, tmp_path):
    other = shard_patients(tmp_path, "other", SPLITS[::-1], size=48)
    with pytest.raises(UserError, match="trained on 4 of the test patients"):
        evaluate("probe", original / "run", other, "y", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_new_clip_under_another_spelling_of_a_pretrained_id_is_refused(original, data, tmp_path):
    save_clip(tmp_path / "archive/13", 99, "p-003")
    (tmp_path / "archive/3").unlink()
    other = shard_patients(tmp_path, "other", SPLITS, private=tmp_path / "data.private")
    with pytest.raises(UserError, match="trained on 1 of the test patients"):
        evaluate("probe", original / "run", other, "y", tmp_path / "out")


def test_format_1_leaks_are_left_out_or_refused(tmp_path):
    data = copy_leaky_format_1(tmp_path)
    train(job(tmp_path / "run", data, "train.steps=1"))
    result = evaluate("probe", tmp_path / "run", data, "y", tmp_path / "out")
    assert "2 people who are also in another split are left out" in result["probe"]["leaks"]
    tested = {row["key"] for row in predictions(tmp_path / "out") if row["split"] == "test"}
    assert tested == {read_rows(data)[name]["key"] for name in ("6.png", "7.png")}
    rows = [
        (f"{n}.png", n, split, n % 2) for n, split in enumerate(["val"] * 2 + ["test"] * 2 + ["train"] * 4)
    ]
    table = save_table(tmp_path / "t.csv", "file,patient,split,y", rows)
    shards.shard(tmp_path / "archive/first", tmp_path / "other", table, "y", size=48, workers=1)
    with pytest.raises(UserError, match="trained on 2 of the test patients"):
        evaluate("probe", tmp_path / "run", tmp_path / "other", "y", tmp_path / "refused")


def test_predictions_label_the_data_and_every_result_names_its_revision(original, data, tmp_path):
    run = original / "run"
    evaluate("probe", run, data, "y", tmp_path / "probe", "--level=frame")
    command("predict", tmp_path / "probe", data, "--out", tmp_path / "predicted")
    command("label", data, "--labels", tmp_path / "predicted/predictions.csv", "--columns", "view=prediction")
    dataset = shards.Dataset(data)
    expected_keys = {row["key"] for row in predictions(tmp_path / "predicted") if row["prediction"] == "1"}
    assert set(dataset.column("key").take(dataset.select("view == 1")).to_pylist()) == expected_keys
    assert dataset.column("view").null_count == 0
    command("predict", tmp_path / "probe", data, "--out", tmp_path / "predicted")
    command("embed", run, data, "--out", tmp_path / "features.parquet")
    records = [
        evaluate("probe", run, data, "y", tmp_path / "probe", "--level=frame")["probe"],
        json.loads((tmp_path / "predicted/predict.json").read_text()),
        json.loads(pq.read_schema(tmp_path / "features.parquet").metadata[embed.KEY]),
    ]
    assert [(record["revision"], record["fingerprint"]) for record in records] == [
        (2, dataset.fingerprint)
    ] * 3
    assert "data revision 2" in (tmp_path / "probe/index.html").read_text()


def test_finetune_is_refused_only_after_its_own_labels_change(original, data, tmp_path, capsys):
    arguments = ("finetune", original / "run", data, "y", tmp_path / "tuned", *QUICKEST)
    evaluate(*arguments)
    table = save_table(tmp_path / "t.csv", "key,y,ef", [(read_rows(data)["12"]["key"], 1, 20)])
    shards.label(data, table, "ef")
    assert evaluate(*arguments)["finetune"]["revision"] == 1
    shards.label(data, table, "y")
    with pytest.raises(SystemExit, match="2"):
        evaluate(*arguments)
    assert "changed for 1 clips since revision 1" in capsys.readouterr().err


def test_pinned_run_resumes_without_the_removed_patient(data, tmp_path):
    run = tmp_path / "run"
    arguments = job(run, data, "train.steps=null", "train.epochs=9", "train.global_batch=4")
    train(arguments)
    pins = json.loads((run / "run.json").read_text())["pins"]
    shards.label(data, save_table(tmp_path / "t.csv", "key,ef", [(read_rows(data)["0"]["key"], 20)]), "ef")
    shards.remove(data, ["P0", "P1"])
    assert train(arguments).step == 18
    assert train([*arguments, "train.epochs=14"]).step == 21
    record = json.loads((run / "run.json").read_text())
    (removal,) = record["starts"][-1]["removals"]
    assert (removal["removed_clips"], removal["fingerprint"]) == (2, shards.Dataset(data, 1).fingerprint)
    assert record["pins"] == pins
    assert [line["step"] for line in metrics(run)] == list(range(1, 22))
    other = shard_patients(tmp_path, "other", ["test"] * 2 + ["train"] * 10 + ["val"] * 2)
    with pytest.raises(UserError, match="trained on 2 of the test patients"):
        evaluate("probe", run, other, "y", tmp_path / "out")


def test_finetune_resumes_without_the_removed_patient(original, data, tmp_path):
    arguments = ("finetune", original / "run", data, "ef", tmp_path / "tuned", *QUICKEST)
    evaluate(*arguments)
    shards.remove(data, ["P0", "P13"])
    result = evaluate(*arguments, "train.steps=4")["finetune"]
    assert result["clips"] == {"train": 7, "val": 2, "test": 3}


def test_remove_lists_what_was_trained_on_the_patient(data, tmp_path, capsys):
    runs = tmp_path / "runs"
    train(job(runs / "all", data, "train.steps=1"))
    train(job(runs / "odd", data, "train.steps=1", "data.where=y == 1"))
    train(
        job(runs / "continued", data, "train.steps=1", "data.where=y == 1", f"run.init_from={runs / 'all'}")
    )
    evaluate("probe", runs / "odd", data, "ef", runs / "head")
    evaluate("probe", runs / "continued", data, "ef", runs / "inherits", "--where", "y == 1")
    evaluate(
        "finetune",
        runs / "all",
        data,
        "ef",
        runs / "scratch",
        *QUICKEST,
        "--where",
        "y == 1",
        "--random-init",
    )
    shutil.copy(runs / "all/encoder.safetensors", runs / "copy.safetensors")

    def list_runs(patient, *options):
        capsys.readouterr()
        command("remove", data, "--patient", patient, "--runs", runs, *options)
        listed = {}
        for line in capsys.readouterr().out.splitlines()[1:-1]:
            if line.startswith(" "):
                listed[next(reversed(listed))].add(line.split()[0].rpartition("/")[2])
            else:
                listed[line] = set()
        return listed

    trained = {"all", "continued", "head", "inherits", "copy.safetensors"}
    assert list(list_runs("P12", "--dry-run").values()) == [{"head"}]
    with pytest.raises(UserError, match="no run or model"):
        command("remove", data, "--patient", "P2", "--runs", tmp_path / "typo")
    assert list_runs("P2") == {"Trained on them:": trained}
    assert list_runs("P2")["Trained on them:"] >= trained


@pytest.mark.parametrize(
    ("name", "module", "step"),
    [
        ("probe", probe, "cached_features"),
        ("predict", predict, "open_clips"),
        ("embed", embed, "ready_encoder"),
    ],
)
def test_second_writer_of_one_output_is_refused(original, data, tmp_path, monkeypatch, name, module, step):
    monkeypatch.setattr("shards.lease.BEAT_SECONDS", 0.05)
    model = original / "run"
    if name == "predict":
        evaluate("probe", model, data, "y", model := tmp_path / "model")
    arguments = [name, model, data, "--out", tmp_path / "out", *["--target=y"] * (name == "probe")]
    function = getattr(module, step)
    refusals = []

    def start_second_command(*args):
        monkeypatch.setattr(module, step, function)
        with pytest.raises(UserError, match="Another process is writing") as refusal:
            command(*arguments, "--where", "ef > 41")
        refusals.append(refusal)
        return function(*args)

    monkeypatch.setattr(module, step, start_second_command)
    command(*arguments)
    assert len(refusals) == 1
    assert not list(tmp_path.rglob("*lease*"))


def test_embed_deletes_only_its_own_partial_file(original, data, tmp_path):
    directory = tmp_path / "features"
    directory.mkdir()
    for name in ("a.parquet.0123abcd.partial", "b.parquet.0123abcd.partial"):
        (directory / name).write_bytes(b"PAR1")
    command("embed", original / "run", data, "--out", directory / "a.parquet")
    assert {path.name for path in directory.iterdir()} == {"a.parquet", "b.parquet.0123abcd.partial"}
