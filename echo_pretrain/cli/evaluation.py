"""`probe`, `finetune` and `compare`."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from echo_pretrain.cli.inference import Decoder
from echo_pretrain.cli.pretrain import as_job, stopped

if TYPE_CHECKING:
    from echo_pretrain.downstream.finetune import FineTuning
    from echo_pretrain.engine.ranks import Ranks
    from echo_pretrain.engine.stopping import StopRequests

DEFAULT_FINE_TUNING = "finetune/default"
HEADLINES = ("top1", "auc", "f1", "mae", "rmse", "r2", "dice", "hausdorff")


@Parameter(name="*")
@dataclass(kw_only=True)
class Asked:
    """
    Args:
        target: A label column, or several with commas between. `finetune` also takes `mask`.
        classes: Values or rules that make classes of the column, such as '>=55,<=50'. `all` makes each value
            a class, and `none` a number.
        level: What one prediction is about.
        where: Use only the clips that pass this filter, such as `view == A4C`.
        patients: Train on this many of the training patients.
        fraction: Train on this share of them.
        random_init: Start from an untrained encoder of the same design, as a baseline.
        weights: A safetensors file for the model that RUN names as timm:NAME.
        seed: Of the untrained weights, the patients drawn and the folds.
        pretrained_on: Where the encoder's training data is now, to check for leaks.
    """

    target: str
    classes: str | None = None
    level: Literal["frame", "clip", "study"] = "clip"
    where: str | None = None
    patients: int | None = None
    fraction: float | None = None
    random_init: bool = False
    weights: str | None = None
    seed: int = 0
    pretrained_on: Annotated[tuple[str, ...], Parameter(show_default=False)] = ()

    def question(self) -> dict[str, Any]:
        options = {field.name: getattr(self, field.name) for field in fields(Asked)}
        del options["pretrained_on"]
        return {"rules": options.pop("classes"), **options}

    def flags(self) -> Iterator[str]:
        """As they are typed."""
        for field in fields(Asked):
            flag, given = f"--{field.name.replace('_', '-')}", getattr(self, field.name)
            for value in given if isinstance(given, tuple) else [given] * (given != field.default):
                yield flag if value is True else f"{flag}={value}"


def probe(
    run: str,
    data: str,
    /,
    *,
    out: str,
    asked: Asked,
    head: Literal["linear", "knn", "attentive"] = "linear",
    pooling: Literal["mean", "max", "grid", "motion", "flat"] | None = None,
    folds: int | None = None,
    precision: Literal["fp32", "bf16"] = "fp32",
    cache: Path | None = None,
    decoder: Decoder = "auto",
) -> None:
    """Fit a head on a frozen encoder, choose it on validation, and score it on the test split.

    Example: `echo-pretrain probe runs/first data --target view --out probes/view`

    Args:
        run: A run folder, an encoder.safetensors file, or timm:NAME.
        data: A data set that `shard` wrote.
        out: The folder for the scores, the page and the model.
        head: What reads the features.
        pooling: Use this one, where validation would choose.
        folds: Cross-validate by patient, in place of the data set's splits.
        precision: Of the encoder. bf16 is faster where it is native.
        cache: Where features are kept; by default, in the temporary folder.
        decoder: As `data.decoder`. auto is DALI where it is installed.
    """
    from echo_pretrain.data.decode import use_decoder
    from echo_pretrain.downstream.probe import ProbeQuestion
    from echo_pretrain.downstream.probe import probe as run_probe
    from echo_pretrain.settings import validate

    own = {
        "run": run,
        "data": data,
        "head": head,
        "only_pooling": pooling,
        "folds": folds,
        "precision": precision,
    }
    question = validate(ProbeQuestion, asked.question() | own)
    with use_decoder(decoder):
        _show(run_probe(question, out, cache, asked.pretrained_on), "probe", out)


def finetune(
    run: str, data: str, /, *overrides: str, out: str, asked: Asked, config: str = DEFAULT_FINE_TUNING
) -> None:
    """Train the whole encoder on labels or masks, and score its best checkpoint on the test split.

    Example: `echo-pretrain finetune runs/first data --target mask --out models/lv train.steps=3000`

    It resumes like `pretrain`, has the same exit statuses, and runs under the same launchers.

    Args:
        run: A run folder, an encoder.safetensors file, or timm:NAME.
        data: A data set that `shard` wrote.
        overrides: Changes to the config, each as key=value.
        out: The run folder, which also gets the scores, the page and the model.
        config: A YAML file, or a shipped config.
    """

    def work(ranks: "Ranks", requests: "StopRequests") -> int:
        with ranks.together():
            tuning = fine_tuning(run, data, asked, out, config, overrides)
        result = tuning(ranks, requests)
        if not isinstance(result, dict):
            return stopped(*result)
        if ranks.leads:
            _show(result, "finetune", out)
        return 0

    as_job(work)


def fine_tuning(
    run: str, data: str, asked: Asked, out: str, config: str, overrides: Sequence[str]
) -> "FineTuning":
    from echo_pretrain.downstream.finetune import FineTuning
    from echo_pretrain.downstream.targets import Question
    from echo_pretrain.settings import validate

    question = validate(Question, asked.question())
    return FineTuning(run, data, question, out, config, overrides, asked.pretrained_on)


def compare(first: str, second: str, /, *, as_json: Annotated[bool, Parameter("--json")] = False) -> None:
    """Compare two evaluations on the same test patients, with paired 95% intervals.

    Example: `echo-pretrain compare probes/view probes/view-untrained`

    Args:
        first: The --out of a `probe` or a `finetune`.
        second: Another.
        as_json: Print every score, for each class too, as JSON.
    """
    from echo_pretrain.downstream.comparison import compare as paired
    from echo_pretrain.downstream.comparison import read_revision

    found, labels = paired(first, second)
    revisions = {"first": read_revision(first), "second": read_revision(second)}
    if as_json:
        print(json.dumps({**found, "revisions": revisions}, indent=1))
        return
    print(f"{'':<16}{'first':>8}{'second':>8}   first less second")
    for name in _headlines(found["difference"], labels):
        ours, theirs = (found[which][name]["value"] for which in ("first", "second"))
        print(f"{name:<16}{ours:8.3f}{theirs:8.3f}   {_interval(found['difference'][name], '+')}")
    print(f"{'data revision':<16}" + "".join(f"{revision or '?':>8}" for revision in revisions.values()))


def _show(result: dict[str, Any], kind: str, out: str) -> None:
    from shards.location import Location

    print(
        "{target} on the test patients of data revision {revision}, with 95% intervals:".format_map(
            result[kind]
        )
    )
    for name in _headlines(result["test"], result[kind]["labels"]):
        print(f"  {name} {_interval(result['test'][name])}")
    print(f"Open {Location(out) / 'index.html'}. Every score is in metrics.json beside it.")


def _headlines(scores: dict[str, Any], labels: list[dict[str, Any]]) -> list[str]:
    names = [name + label["suffix"] for label in labels for name in HEADLINES]
    if "dice" in scores:
        names = ["dice", *(f"dice_{value}" for value in labels[0]["classes"]), "hausdorff"]
    return [name for name in names if name in scores]


def _interval(score: dict[str, float], sign: str = "") -> str:
    return "{value:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})".format(sign=sign, **score)
