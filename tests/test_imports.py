"""Imports point one way."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# From the bottom up. Each may import those before it.
LAYERS = [
    *(
        "settings",
        "upload",
        "kernels",
        "nets",
        "data",
        "methods",
        "engine",
        "report",
        "downstream",
        "cluster",
    ),
    *("launching", "demo", "cli"),
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def offenders(place, *banned):
    files = list(place.rglob("*.py")) if place.is_dir() else [place.with_suffix(".py")]
    prefixes = tuple(f"{name}." for name in banned)
    return [(file.name, name) for file in files for name in imported(file) if f"{name}.".startswith(prefixes)]


def test_every_part_has_a_layer():
    parts = [
        *ROOT.glob("echo_pretrain/[!_]*.py"),
        *(f.parent for f in ROOT.glob("echo_pretrain/*/__init__.py")),
    ]
    assert {part.stem for part in parts} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_a_layer_imports_none_above_it(layer):
    above = [f"echo_pretrain.{name}" for name in LAYERS[LAYERS.index(layer) + 1 :]]
    assert offenders(ROOT / "echo_pretrain" / layer, *above) == []


def test_shards_stands_alone():
    assert offenders(ROOT / "shards", "echo_pretrain", "torch") == []


def test_networks_know_nothing_of_configs_files_or_deepspeed():
    assert offenders(ROOT / "echo_pretrain/nets", "echo_pretrain.settings", "shards", "deepspeed") == []
