"""The study's tables and plot, from the evaluations that it has left in its folder."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from echo_pretrain.downstream import cases
from echo_pretrain.downstream.comparison import tested_cases
from echo_pretrain.downstream.metrics import Interval, Scorer, Scores, difference, intervals
from echo_pretrain.engine.metrics_log import read_metrics
from shards.location import Location

ENCODERS = {"ours": "`edmae-small`", "untrained": "Untrained", "resnet": "ImageNet ResNet-50"}
STARTS = {"ours": "`edmae-small`", "untrained": "Untrained"}
COLOURS = {"ours": "#1f77b4", "untrained": "#7f7f7f", "resnet": "#ff7f0e"}
PROBED, SEGMENTED, DRAWS = (10, 35, None), (10, None), 3  # None: all training patients
STRUCTURES = {"dice_1": "Ventricle", "dice_2": "Myocardium", "dice_3": "Atrium", "dice": "Mean"}


def probe_name(encoder: str, patients: int | None, draw: int) -> str:
    return f"probe-{encoder}-{patients or 'all'}-{draw}"


class Results:
    def __init__(self, out: Path) -> None:
        self.out = out
        self.patients = tested_cases(str(out / "masks-ours-all"))[0]["patient"].to_numpy()

    def errors(self, encoder: str, patients: int | None) -> Scorer:
        """In %, averaged over the draws."""
        scorers = [
            self._scorer(folder)
            for folder in sorted(self.out.glob(probe_name(encoder, patients, 0)[:-1] + "*"))
        ]

        def scorer(weights: np.ndarray) -> Scores:
            draws = [score(weights) for score in scorers]
            errors = {
                name: 100 - 100 * np.mean([d[f"top1_{name}"] for d in draws], 0) for name in ("view", "phase")
            }
            return errors | {"sum": errors["view"] + errors["phase"]}

        return scorer

    def masks(self, start: str, patients: int | None) -> Scorer:
        return self._scorer(self.out / f"masks-{start}-{patients or 'all'}")

    def __call__(self, scorer: Scorer) -> dict[str, Interval]:
        return intervals(scorer, self.patients)

    def _scorer(self, folder: Path) -> Scorer:
        table, labels = tested_cases(str(folder))
        if (table["patient"].to_numpy() != self.patients).any():
            raise ValueError("Every test image needs a view, a phase and a mask.")
        return cases.scorer(table, labels)


def write_report(out: Path, seconds: dict[str, float]) -> str:
    results = Results(out)
    probing = sum(taken for name, taken in seconds.items() if name.startswith("probe"))
    minutes = {name: taken for name, taken in seconds.items() if not name.startswith("probe")} | {
        "probes": probing
    }
    timing = ", ".join(
        f"{name} {taken / 60:.1f}" for name, taken in (minutes | {"in all": sum(seconds.values())}).items()
    )
    text = "\n".join([*_probe_table(results), "", *_mask_table(results), "", f"Minutes: {timing}.", ""])
    (out / "study.md").write_text(text, encoding="utf-8")
    _plot(results).savefig(out / "study.png", dpi=110, metadata={"Software": None})
    return text


def _probe_table(results: Results) -> Iterator[str]:
    yield (
        "| Patients | Encoder | View error | Phase error | Sum | Ours as a share of it |\n" + "|---" * 6 + "|"
    )
    for patients in PROBED:
        for encoder, title in ENCODERS.items():
            ours, theirs = results.errors("ours", patients), results.errors(encoder, patients)
            found = results(theirs)
            share = "" if encoder == "ours" else _cell(results(_ratio(ours, theirs))["sum"], ".2f")
            means = f"{found['view']['value']:.1f} | {found['phase']['value']:.1f}"
            yield f"| {patients or 'All'} | {title} | {means} | {_cell(found['sum'], '.1f')} | {share} |"


def _mask_table(results: Results) -> Iterator[str]:
    yield f"| Patients | Start | {' | '.join(STRUCTURES.values())} |\n" + "|---" * 6 + "|"
    for patients in SEGMENTED:
        scorers = {title: results.masks(start, patients) for start, title in STARTS.items()}
        for title, scorer in (scorers | {"Gain": difference(*scorers.values())}).items():
            found, style = results(scorer), "+.3f" if title == "Gain" else ".3f"
            cells = " | ".join(_cell(found[name], style) for name in STRUCTURES)
            yield f"| {patients or 'All'} | {title} | {cells} |"


def _ratio(ours: Scorer, theirs: Scorer) -> Scorer:
    return lambda weights: {"sum": ours(weights)["sum"] / theirs(weights)["sum"]}


def _cell(score: Interval, style: str) -> str:
    return "{value:{0}} ({low:{0}} to {high:{0}})".format(style, **score)


def _plot(results: Results) -> Figure:
    figure = Figure((10, 6.4), layout="constrained")
    (probes, masks), (pretraining, tuning) = figure.subplots(2, 2)
    for place, encoder in enumerate(ENCODERS):
        _points(probes, place, encoder, PROBED, [results(results.errors(encoder, n))["sum"] for n in PROBED])
    probes.set(title="Linear probe", ylabel="view error + phase error, %", ylim=(0, None))
    for place, start in enumerate(STARTS):
        _points(
            masks, place, start, SEGMENTED, [results(results.masks(start, n))["dice_1"] for n in SEGMENTED]
        )
        for patients, style in zip(SEGMENTED, ("--", "-"), strict=True):
            name = f"{STARTS[start].strip('`')}, {patients or 'all'} patients"
            _curve(
                tuning,
                results.out / f"masks-{start}-{patients or 'all'}",
                "val_error",
                style,
                COLOURS[start],
                name,
            )
    masks.set(title="Fine-tuned segmentation", ylabel="ventricle Dice")
    _curve(pretraining, results.out / "run", "loss", "-", COLOURS["ours"], "edmae-small")
    pretraining.set(title="Pretraining", xlabel="step", ylabel="training loss")
    tuning.set(title="Fine-tuning", xlabel="step", ylabel="1 - mean Dice, on validation")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    return figure


def _points(
    axes: Axes, place: int, encoder: str, counts: tuple[int | None, ...], scores: list[Interval]
) -> None:
    value, low, high = (np.array([score[name] for score in scores]) for name in ("value", "low", "high"))
    across, name = np.arange(len(scores)) + 0.06 * (place - 1), ENCODERS[encoder].strip("`")
    axes.errorbar(
        across, value, [value - low, high - value], marker="o", color=COLOURS[encoder], label=name, capsize=2
    )
    axes.set_xticks(range(len(counts)), [str(count or "all") for count in counts])
    axes.set_xlabel("labelled patients")


def _curve(axes: Axes, run: Path, name: str, style: str, colour: str, label: str) -> None:
    points = np.array([(line["step"], line[name]) for line in read_metrics(Location(run)) if name in line])
    axes.plot(points[:, 0], points[:, 1], style, color=colour, label=label, linewidth=1.2)
