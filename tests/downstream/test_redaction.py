"""Black patches that only the positives have must not give the label away."""

import numpy as np
import pytest
from evaluations import QUICK, evaluate
from tiny_data import noise_clips, write_dataset

from echo_pretrain.downstream import redaction
from echo_pretrain.downstream.redaction import MAX_GROUPS, choose_donors, group_by_label
from echo_pretrain.downstream.targets import Label, Target

SPLITS = ["train"] * 80 + ["val"] * 20 + ["test"] * 120
TRAIN = [*QUICK, "train.steps=60", "train.checkpoint_every=60", "optim.lr=2e-2", "train.global_batch=8"]


@pytest.fixture(scope="module")
def annotated(tmp_path_factory):
    rng = np.random.default_rng(0)
    labels = np.arange(len(SPLITS)) % 2
    kept = np.ones((len(SPLITS), 32, 32), bool)
    for mask in (kept[index] for index in np.flatnonzero(labels)):
        top, left = rng.integers(4, 14, 2)
        mask[top : top + 8, left : left + 14] = False
    clips = [
        (100 + clip // 8) * mask[..., None]
        for clip, mask in zip(noise_clips(len(SPLITS), 1), kept, strict=True)
    ]
    directory = tmp_path_factory.mktemp("annotated")
    write_dataset(
        directory, clips, splits=SPLITS, labels={"abnormal": labels}, kept=list(kept), clips_per_shard=60
    )
    return directory


@pytest.mark.parametrize(("command", "overrides"), [("probe", []), ("finetune", TRAIN)])
def test_redaction_predicts_the_label_only_without_borrowed_masks(
    folder, annotated, tmp_path, monkeypatch, command, overrides
):
    def measure_auc(name):
        metrics = evaluate(
            command, folder / "run", annotated, "abnormal", tmp_path / name, "--random-init", *overrides
        )
        return metrics["test"]["auc"]["value"]

    assert abs(measure_auc("default") - 0.5) < 0.17  # three standard errors
    monkeypatch.setattr(redaction, "group_by_label", lambda target, _: np.zeros(len(target.rows), int))
    assert measure_auc("own masks only") > 0.9


@pytest.mark.parametrize("seed", range(5))
def test_each_clip_has_one_donor_from_every_group_of_its_split(seed):
    rng = np.random.default_rng(seed)
    groups = rng.choice(3, 300, p=[0.6, 0.3, 0.1])
    splits = rng.choice(["train", "test"], 300)
    donors = choose_donors(groups, splits)
    assert (groups[donors] == np.arange(3)).all()
    assert (splits[donors] == splits[:, None]).all()
    assert (donors[np.arange(300), groups] == np.arange(300)).all()


def make_target(label, values):
    rows = np.arange(len(values))
    return Target((label,), rows, np.array(values, float)[:, None], np.full(len(rows), "train"), rows)


def test_a_number_is_grouped_by_quartile():
    groups = group_by_label(make_target(Label(column="ef"), [70, 20, 35, 60, 30, 50, 55, 40]), np.zeros(8))
    assert groups.tolist() == [3, 0, 1, 3, 0, 2, 2, 1]


def test_of_many_classes_the_annotated_one_stays_apart():
    values = np.arange(100) % 10
    target = make_target(Label(column="view", classes=tuple("abcdefghij")), values)
    groups = group_by_label(target, 0.001 * values + 0.1 * (values == 4))
    assert groups.max() < MAX_GROUPS
    assert set(groups[values == 4]).isdisjoint(groups[values != 4])
