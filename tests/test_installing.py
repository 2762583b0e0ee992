"""What a wheel holds, and what a machine without torch can do."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions

import pytest
from echo_files import write_archive
from manual import ROOT
from test_imports import imported

PACKAGES = ("echo_pretrain", "shards")
SHARDS = "shards/__init__.py"
HIDING = """
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *more: None if name in {} else find(name, *more)
"""


def required(*lists):
    """The modules that these requirements files bring."""
    text = "".join((ROOT / "requirements" / f"{name}.txt").read_text() for name in lists)
    wanted = set(re.findall(r"^\w[\w-]*", text.lower().replace("_", "-"), re.MULTILINE))
    return {
        module
        for module, names in packages_distributions().items()
        if wanted & {name.lower().replace("_", "-") for name in names}
    }


@pytest.mark.parametrize(
    ("package", "lists", "optional"),
    [
        ("shards", ["shards"], []),
        ("echo_pretrain", ["shards", "training", "cluster"], ["nvidia", "triton", "wandb"]),
    ],
)
def test_every_library_that_is_imported_is_required(package, lists, optional):
    used = {name.partition(".")[0] for path in (ROOT / package).rglob("*.py") for name in imported(path)}
    assert used - required(*lists) - sys.stdlib_module_names - {*PACKAGES, *optional} == set()


def test_a_wheel_holds_every_file_and_works_beside_a_folder_named_shards(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    for name in (*PACKAGES, "configs", "requirements"):
        shutil.copytree(ROOT / name, source / name, True, shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    expected = {
        os.path.relpath(f"{folder}/{name}", source)
        for package in PACKAGES
        for folder, _, names in os.walk(source / package, followlinks=True)
        for name in names
    }
    build = [sys.executable, "-c", "from setuptools.build_meta import build_wheel; build_wheel('.')"]
    subprocess.run(build, cwd=source, capture_output=True, check=True)
    with zipfile.ZipFile(*source.glob("*.whl")) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected
        wheel.extractall(site)

    (work / "shards").mkdir(parents=True)
    code = "import shards, echo_pretrain.settings as s; print(shards.__file__, s.shipped_configs()['edmae'])"

    def places(path):
        environment = os.environ | {"PYTHONPATH": path}
        return subprocess.check_output([sys.executable, "-c", code], cwd=work, env=environment).split()

    assert places(str(site)) == [bytes(site / name) for name in (SHARDS, "echo_pretrain/configs/edmae.yaml")]
    assert places("")[0].endswith(SHARDS.encode())  # however the tests' own copy is installed


def test_without_torch_data_is_prepared_and_training_says_what_is_missing(tmp_path):
    absent = sorted(required("training", "cluster") - required("shards"))
    (tmp_path / "sitecustomize.py").write_text(HIDING.format(absent))
    write_archive(tmp_path / "archive")

    def run(*words):
        command = [sys.executable, "-m", "echo_pretrain", *words]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert "torch" in absent
    for words in (["--help"], ["shard", "archive", "data", "--workers", "1"], ["verify", "data"]):
        status, shown = run(*words)
        assert status == 0, shown
    assert "12 clips" in shown
    for words in (["pretrain", "edmae"], ["submit", "slurm", "edmae"], ["demo"]):
        status, shown = run(*words)
        assert (status, "can only prepare data" in shown) == (2, True), shown
