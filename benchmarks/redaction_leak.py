"""`python -m benchmarks.redaction_leak text|calipers`: can a model read a random label off the black patches?

Phantom stills get a random label, and only the positives are annotated. An untrained encoder is then probed
and fine-tuned, as the commands do it and, for comparison, without borrowed redaction masks.
"""

import json
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Literal
from unittest import mock

import cv2
import cyclopts
import numpy as np

from echo_pretrain.cli import app
from shards import Dataset
from shards.phantom import VIEWS, Scan, draw_patient

SPLIT_SIZES = {"train": 240, "val": 60, "test": 240}
SCAN_COUNT = 36
SIZE = (560, 420)


def draw_annotation(rng: np.random.Generator, rgb: np.ndarray, kind: str) -> None:
    color = [(255, 255, 255), (255, 255, 0), (80, 255, 120)][rng.integers(3)]
    start, end = rng.integers((190, 170), (360, 320), (2, 2))
    if kind == "text":
        words = f"LVIDd {rng.uniform(3, 7):.1f} cm"
        cv2.putText(
            rgb, words, (start - (50, 0)).tolist(), cv2.FONT_HERSHEY_SIMPLEX, 0.5, color, 1, cv2.LINE_AA
        )
        return
    for point in np.linspace(start, end, int(np.hypot(*(end - start)) / 7) + 2).astype(int):
        cv2.rectangle(rgb, point.tolist(), (point + 1).tolist(), color, cv2.FILLED)
    for point in (start, end):
        cv2.drawMarker(rgb, point.tolist(), color, cv2.MARKER_CROSS, 13)


def write_archive(directory: Path, kind: str, seed: int) -> None:
    rng = np.random.default_rng(seed)
    splits = [split for split, count in SPLIT_SIZES.items() for _ in range(count)]
    cines = [
        Scan(draw_patient(seed, index), VIEWS[index % len(VIEWS)]).frames() for index in range(SCAN_COUNT)
    ]
    lines = ["file,patient,split,annotated"]
    directory.mkdir()
    for index, split in enumerate(splits):
        rgb = cv2.cvtColor(
            cv2.resize(cines[index % SCAN_COUNT][index // SCAN_COUNT * 3], SIZE), cv2.COLOR_GRAY2RGB
        )
        if label := int(rng.integers(2)):
            draw_annotation(rng, rgb, kind)
        cv2.imwrite(str(directory / f"{index}.png"), rgb)
        lines.append(f"{index}.png,P{index},{split},{label}")
    (directory / "labels.csv").write_text("\n".join(lines))


def run_command(*words: object) -> None:
    app(list(map(str, words)), exit_on_error=False)


def measure_leak(kind: Literal["text", "calipers"], seed: int = 0, steps: int = 300) -> None:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        archive, data, run = (root / part for part in ("archive", "data", "run"))
        write_archive(archive, kind, seed)
        run_command(
            "shard",
            archive,
            data,
            "--labels",
            archive / "labels.csv",
            "--columns",
            "annotated",
            "--workers",
            1,
        )
        run_command("pretrain", "edmae-tiny", f"data.path={data}", f"run.dir={run}", "train.steps=1")
        table = Dataset(data).table
        is_redacted = table["redacted_fraction"].to_numpy() > 0
        results = [
            f"redacted, by label: {[is_redacted[table['annotated'].to_numpy() == v].mean() for v in (0, 1)]}"
        ]
        for is_balanced in (True, False):
            disabled = mock.patch(
                "echo_pretrain.downstream.redaction.group_by_label", lambda _, x: np.zeros(len(x), int)
            )
            for command, overrides in (
                ("probe", []),
                ("finetune", [f"train.steps={steps}", "optim.lr=5e-3"]),
            ):
                output = root / f"{command}-{is_balanced}"
                with nullcontext() if is_balanced else disabled:
                    run_command(
                        command,
                        run,
                        data,
                        "--target",
                        "annotated",
                        "--random-init",
                        "--out",
                        output,
                        *overrides,
                    )
                auc = json.loads((output / "metrics.json").read_text())["test"]["auc"]
                results.append(
                    f"{kind}, {command}, {'default' if is_balanced else 'own masks only'}: AUC {auc}"
                )
    print(*results, sep="\n")


if __name__ == "__main__":
    cyclopts.run(measure_leak)
