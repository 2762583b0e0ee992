from functools import partial

import numpy as np
import pytest
from scipy import ndimage, stats
from scipy.spatial import distance
from sklearn import metrics as reference

from echo_pretrain.downstream.mask_metrics import measure_frame
from echo_pretrain.downstream.metrics import class_scores, difference, intervals, number_scores


def numbers(truth, predictions):
    return partial(number_scores, truth=truth, predictions=predictions)


@pytest.mark.parametrize("count", [2, 4])
def test_class_scores_are_scikit_learns_on_any_resample_even_with_ties(count):
    random = np.random.default_rng(count)
    truth, times = random.integers(count, size=80), random.integers(3, size=(1, 80))
    votes = random.integers(1, 4, (80, count)) + np.eye(count)[truth]
    chances, names = votes / votes.sum(1, keepdims=True), "abcd"[:count]
    found = {name: value.item() for name, value in class_scores(times * 1.0, truth, chances, names).items()}
    truth, chances = truth.repeat(times[0]), chances.repeat(times[0], 0)
    called = chances.argmax(1)
    (rejections, alarms), (_, hits) = reference.multilabel_confusion_matrix(truth, called).transpose(1, 2, 0)
    each = dict(
        zip(
            ("precision", "recall", "f1"),
            reference.precision_recall_fscore_support(truth, called),
            strict=False,
        )
    )
    each["auc"] = reference.roc_auc_score(np.eye(count)[truth], chances, average=None)
    each |= {"specificity": rejections / (rejections + alarms), "accuracy": (rejections + hits) / len(truth)}
    expected = {"top1": reference.accuracy_score(truth, called)} | {
        name: x.mean() for name, x in each.items()
    }
    expected |= {f"{name}_{names[n]}": x[n] for name, x in each.items() for n in range(count)}
    assert found == pytest.approx(expected)


def test_number_scores_are_scikit_learns_on_any_resample():
    truth, predictions, times = np.random.default_rng(0).integers(40, size=(3, 50)) * 1.0
    found = number_scores(times[None], truth, predictions)
    for name, score in {
        "mae": reference.mean_absolute_error,
        "rmse": reference.root_mean_squared_error,
        "r2": reference.r2_score,
    }.items():
        assert found[name].item() == pytest.approx(score(truth, predictions, sample_weight=times))


def test_the_interval_is_scipys_over_patients_however_many_clips_each_has():
    errors = np.random.default_rng(0).random(60)
    expected = stats.bootstrap([errors], np.mean, method="percentile", rng=0).confidence_interval
    found = intervals(numbers(np.zeros(6000), errors.repeat(100)), np.arange(60).repeat(100))["mae"]
    assert (found["low"], found["high"]) == pytest.approx(expected, abs=0.01)


def test_the_paired_interval_is_scipys():
    random = np.random.default_rng(0)
    first = 10 * random.random(60)
    second = first + random.random(60)
    expected = stats.bootstrap(
        [first, second],
        lambda a, b: a.mean() - b.mean(),
        paired=True,
        method="percentile",
        rng=0,
        n_resamples=2000,
    )
    found = intervals(difference(numbers(np.zeros(60), first), numbers(np.zeros(60), second)), np.arange(60))[
        "mae"
    ]
    assert (found["low"], found["high"]) == pytest.approx(expected.confidence_interval, abs=0.01)


def test_what_one_class_leaves_undefined_is_left_out():
    scorer = partial(class_scores, truth=np.zeros(4, int), probabilities=np.full((4, 2), 0.5), classes="ab")
    assert not [
        name for name in intervals(scorer, np.arange(4)) if name.startswith(("auc", "spec")) or "_b" in name
    ]


@pytest.mark.parametrize("seed", range(3))
def test_mask_scores_are_scipys(seed):
    fields = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 3, 40, 40)), (0, 0, 3, 3))
    values, chances = np.array([0, 3, 9]), fields[0] + fields[1] / 2
    truth, predicted = values[fields[0].argmax(0)], values[chances.argmax(0)]
    found = measure_frame(truth, chances, values.tolist(), spacing=0.3)
    for place, value in ((1, 3), (2, 9)):
        one, other = truth == value, predicted == value
        outlines = [np.argwhere(region & ~ndimage.binary_erosion(region)) for region in (one, other)]
        farthest = max(distance.directed_hausdorff(*outlines[::way])[0] for way in (1, -1))
        assert found[f"dice_{value}"] == pytest.approx(1 - distance.dice(one.ravel(), other.ravel()))
        assert found[f"hausdorff_{value}"] == pytest.approx(0.3 * farthest)
        assert found[f"auc_{value}"] == pytest.approx(
            reference.roc_auc_score(one.ravel(), chances[place].ravel())
        )


def test_a_missed_structure_costs_the_most_and_unlabelled_pixels_nothing():
    truth, chances = np.zeros((30, 40), np.uint8), np.zeros((3, 30, 40))
    truth[:5], truth[20:], chances[2, 20:] = 1, 255, 1
    found = measure_frame(truth, chances, [0, 1, 2], spacing=None)
    assert (found["dice_1"], found["hausdorff_px_1"]) == (0, 50)
    assert np.isnan([found["hausdorff_1"], found["dice_2"]]).all()
