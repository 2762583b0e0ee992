import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler

from echo_pretrain.downstream.heads import best_head
from echo_pretrain.downstream.targets import Label

SPLITS = np.array(["train"] * 60 + ["val"] * 15 + ["test"] * 15)
NUMBER = Label(column="y")


def problem(width):
    random = np.random.default_rng(0)
    useful = (
        5 + random.normal(size=(90, 3)) @ random.normal(size=(3, width)) + random.normal(size=(90, width))
    )
    pooled = {"noise": random.normal(size=(90, 1, 5)), "useful": useful[:, None]}
    scaled = StandardScaler().fit(useful[:60]).transform(useful) / width**0.5
    return {name: values.astype(np.float32) for name, values in pooled.items()}, scaled, useful[:, :9].sum(1)


@pytest.mark.parametrize("width", [10, 200])
def test_a_number_gets_plain_ridge_on_the_best_pooling(width):
    pooled, scaled, values = problem(width)
    head = best_head("linear", pooled, NUMBER, values, SPLITS)
    expected = Ridge(head.settings["penalty"] * 60).fit(scaled[:60], values[:60]).predict(scaled)
    assert head(pooled, NUMBER)[:, 0] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(("width", "present"), [(10, [0, 1]), (200, [0, 2]), (200, [0, 1, 2])])
@pytest.mark.parametrize("kind", ["linear", "knn"])
def test_classes_get_scikit_learns_probabilities_even_if_training_lacks_one(kind, width, present):
    pooled, scaled, numbers = problem(width)
    values = np.array(present)[numbers.argsort().argsort() * len(present) // 90]
    label = Label(column="y", classes=("a", "b", "c"))
    head = best_head(kind, pooled, label, values * 1.0, SPLITS)
    if kind == "linear":
        plain = LogisticRegression(C=1 / head.settings["penalty"] / 60, tol=1e-8, max_iter=5000)
    else:
        plain = KNeighborsClassifier(head.settings["neighbours"], weights="distance", metric="cosine")
    expected = plain.fit(scaled[:60], values[:60]).predict_proba(scaled[60:])
    assert head(pooled, label)[60:, present] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("kind", ["linear", "knn", "attentive"])
def test_no_head_reads_the_test_split(kind):
    pooled, _, values = problem(10)
    spoiled = {name: np.where((SPLITS == "test")[:, None, None], np.nan, x) for name, x in pooled.items()}
    blind = best_head(kind, spoiled, NUMBER, np.where(SPLITS == "test", 1e9, values), SPLITS)
    assert (blind(pooled, NUMBER) == best_head(kind, pooled, NUMBER, values, SPLITS)(pooled, NUMBER)).all()


def test_attention_finds_the_one_token_that_matters_wherever_it_is():
    random = np.random.default_rng(0)
    tokens, values = random.normal(size=(600, 13, 4)).astype(np.float32), random.integers(2, size=600)
    tokens[np.arange(600), random.integers(12, size=600), :2] = np.c_[np.full(600, 5), 2 * values - 1]
    tokens[:, -1] = np.nan
    label, splits = (
        Label(column="y", classes=("0", "1")),
        np.repeat(["train", "val", "test"], [400, 100, 100]),
    )
    head = best_head("attentive", {"clips": tokens}, label, values * 1.0, splits)
    assert (head({"clips": tokens}, label).argmax(1) == values)[500:].mean() > 0.95  # their mean gives 0.6
