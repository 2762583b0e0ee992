"""Each label shows where it should, and nowhere else."""

import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score

from shards.phantom import VIEWS, Scan, draw_patient


@pytest.fixture(scope="module")
def patients():
    return sorted((draw_patient(3, number) for number in range(400)), key=lambda p: p.identifier)


@pytest.fixture(scope="module")
def scans(patients):
    return [Scan(patient, view) for patient in patients for view in patient.views]


def labels(scan):
    patient = scan.patient
    return [patient.ef, patient.asd, patient.dyssynchrony, *(scan.view == view for view in VIEWS)]


def strongest_correlation(clues, scans):
    clues = np.array(clues, float)
    correlations = spearmanr(clues, np.array([labels(scan) for scan in scans], float)).statistic
    return np.abs(correlations[: clues.shape[1], clues.shape[1] :]).max()


def test_no_label_follows_from_length_timing_gain_or_file_order(scans):
    clues = [
        (place, place % len(VIEWS), s.patient.number, len(s.phases), s.fps, s.heart_rate, s.brightness)
        for place, s in enumerate(scans)
    ]
    assert strongest_correlation(clues, scans) < 0.13  # 2.6 standard errors for 400 patients


def test_the_pixels_have_the_drawn_brightness_whatever_the_labels(scans):
    for scan in scans[:18]:
        frames = scan.frames()
        sector = frames.max(axis=0) > 0
        assert frames[:, sector].mean() == pytest.approx(scan.brightness, rel=0.03)


def test_gaps_span_a_tenth_to_three_tenths_of_the_septum_at_varying_places(patients):
    assert all((patient.heart.gap is not None) == patient.asd for patient in patients)
    start, stop = np.array([patient.heart.gap for patient in patients if patient.asd]).T
    assert 0.1 <= (stop - start).min() < 0.11 and 0.29 < (stop - start).max() <= 0.3
    assert np.ptp(start + stop) / 2 > 0.5


@pytest.mark.parametrize("view", VIEWS)
def test_every_view_shows_the_gap_and_nothing_else_changes(view):
    patient = next(p for number in range(4) if (p := draw_patient(0, number)).asd)
    scan = Scan(patient, view)
    with_gap, gap, near = scan.frames().astype(int), scan.defect() > 0, scan.defect(margin_cm=0.8) > 0
    patient.heart.gap = None
    closed = scan.frames().astype(int)
    assert closed[gap].mean() > 1.7 * with_gap[gap].mean()
    assert np.abs(closed - with_gap)[~near].mean() < 0.5


def test_dyssynchrony_shows_in_motion_but_not_in_one_frame(patients):
    random = np.random.default_rng(0)
    beat = np.linspace(0, 1, 40, endpoint=False)
    single_frames, delays = [], []
    for patient in patients:
        cavity = patient.heart.move(patient.heart.left_ventricle(), beat)
        septal, lateral = cavity[:, 8], cavity[:, -9]
        delays.append(lateral[:, 0].argmin() - septal[:, 0].argmax())
        single_frames.append(cavity[random.integers(len(beat)), ::4].ravel())
    truth = [patient.dyssynchrony for patient in patients]
    assert roc_auc_score(truth, delays) == 1
    model = HistGradientBoostingClassifier(max_iter=30)
    assert cross_val_score(model, np.array(single_frames), truth, scoring="roc_auc").mean() < 0.58
