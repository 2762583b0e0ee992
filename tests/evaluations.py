"""Run the downstream commands in this process, as a user types them, and read what they write."""

import csv
import json

from echo_pretrain.cli import app

QUICK = ["train.steps=6", "train.checkpoint_every=2", "optim.warmup=0", "train.precision=fp32"]


def command(*words):
    app([str(word) for word in words], exit_on_error=False)


def evaluate(kind, run, data, target, out, *more):
    command(kind, run, data, "--target", target, "--out", out, *more)
    return json.loads((out / "metrics.json").read_text())


def predictions(out):
    with (out / "predictions.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
