"""The bytes depend on the files and the key: not on workers, storage, kills or bad files."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pytest
from echo_files import save, write_archive
from s3_server import s3  # noqa: F401

import shards
from shards import Rejected, UserError
from shards.verification import find_damage
from shards.workers import ProcessPool, Worker

KEY = "a key for tests, and for nothing else"

# Runs the job in a fork that dies as it is about to make its Nth change to any file, for N = 1, 2, ...
KILLER = """
import itertools, os, shutil, signal, sys
import shards, shards.codecs, shards.job, shards.preparation, shards.sources.dicom, shards.workers, pyarrow

pyarrow.array([0])
shards.workers.Worker.map = lambda self, function, items: map(function, items)
src, start, out = sys.argv[1:]

def survives(changes, folder):
    if pid := os.fork():
        status = os.waitpid(pid, 0)[1]
        assert status in (0, signal.SIGKILL)
        return status == 0
    left = itertools.count(changes, -1)
    def watch(event, _):
        if event in ("os.rename", "os.remove", "os.chmod") and next(left) == 0:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(watch)
    shards.shard(src, f"{folder}/data", size=16)
    os._exit(0)

for changes in itertools.count():
    folder = shutil.copytree(start, f"{out}/{changes}")
    if survives(changes, folder):
        break
    assert survives(-1, folder)
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def keyed(folder):
    save(folder / "data.private/key", KEY)
    return folder / "data"


@pytest.fixture(scope="module")
def src(tmp_path_factory):
    return write_archive(tmp_path_factory.mktemp("src"), patients=5)


@pytest.fixture(scope="module")
def expected(src, tmp_path_factory):
    out = keyed(tmp_path_factory.mktemp("one"))
    shards.shard(src, out, size=16, workers=1)
    return contents(out)


def test_two_workers_give_the_same_bytes(src, expected, tmp_path):
    shards.shard(src, keyed(tmp_path), size=16, workers=2)
    assert contents(tmp_path / "data") == expected


def test_ray_gives_the_same_bytes(src, expected, tmp_path):
    command = [sys.executable, "-m", "echo_pretrain", "shard", src, keyed(tmp_path), "--size", "16"]
    subprocess.run([*command, "--ray", "local", "--workers", "2"], check=True, timeout=240)
    assert contents(tmp_path / "data") == expected


@pytest.mark.parametrize("appending", [False, True])
def test_a_kill_at_any_write_is_finished_by_the_same_call(src, tmp_path, inline, appending):
    out = keyed(tmp_path / "start")
    if appending:
        shards.shard(write_archive(tmp_path / "part", patients=4), out, size=16)
    subprocess.run([sys.executable, "-c", KILLER, src, tmp_path / "start", tmp_path / "runs"], check=True)
    shards.shard(src, out, size=16)
    runs = list((tmp_path / "runs").iterdir())
    assert len(runs) > 20
    for run in runs:
        assert contents(run / "data") == contents(out), run
        assert sorted(contents(run / "data.private")) == sorted(contents(out.with_suffix(".private"))), run


def test_finished_shards_stand_even_if_files_arrive_before_the_rerun(src, tmp_path, inline, monkeypatch):
    src, out = shutil.copytree(src, tmp_path / "src"), keyed(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("shards.job.join", Mock(side_effect=KeyboardInterrupt))
        shards.shard(src, out, size=16)
    with pytest.raises(UserError, match="is unfinished"):
        shards.Dataset(out)
    built = {path: path.stat().st_ino for path in out.glob("*.tar")}
    write_archive(src, patients=9)
    assert shards.shard(src, out, size=16).clips == 18
    assert len(built) > 1
    assert built == {path: path.stat().st_ino for path in built}
    assert find_damage(shards.Dataset(out)) == []


def test_s3_to_s3_gives_the_same_bytes_and_can_be_added_to(src, expected, tmp_path, s3):  # noqa: F811
    source, out = s3.url(), s3.url()
    s3.fs.put(f"{src}/", source, recursive=True)
    private = keyed(tmp_path).with_suffix(".private")
    shards.shard(source, out, size=16, workers=2, private=private)
    assert {name.rpartition("/")[2]: s3.fs.cat_file(name) for name in s3.fs.find(out)} == expected
    s3.fs.pipe_file(f"{source}/labels.csv", b"patient,ef\n7,50\n")
    summary = shards.shard(source, out, f"{source}/labels.csv", "ef", workers=1, private=private)
    data = shards.Dataset(out)
    assert (summary.stored, data.revision, len(data.select("ef == 50"))) == (0, 2, 2)
    assert find_damage(data) == []
    assert data.frames(0).shape == (4, 16, 16, 1)


def test_a_zip_is_a_source_like_any_other(src, expected, tmp_path, inline):
    shards.shard(f"zip://::{shutil.make_archive(tmp_path / 'src', 'zip', src)}", keyed(tmp_path), size=16)
    assert contents(tmp_path / "data") == expected


def test_a_crash_or_a_hang_costs_one_file(tmp_path):
    mark = repr(str(tmp_path / "mark"))
    flaky = f"import os; os.path.exists({mark}) or (os.mkdir({mark}), os._exit(1))"
    files = ["1", "import os; os.kill(os.getpid(), 9)", "2", "sum(range(10**14))", flaky, "3"]
    worker = Worker(timeout=2)
    try:
        outcomes = list(worker.map(exec, files))
    finally:
        worker.close()
    reasons = [outcome.reason if isinstance(outcome, Rejected) else outcome for outcome in outcomes]
    assert reasons == [None, "decoder crashed", None, "decoder hung", None, None]


def test_a_pool_keeps_the_order_and_runs_only_so_far_ahead():
    taken = []
    items = (taken.append(n) or f"__import__('time').sleep({0.2 * (n == 0)}) or {n}" for n in range(9))
    with closing(ProcessPool(2, 60, lambda _: None)) as pool:
        seen = [(outcome, len(taken)) for outcome in pool.in_order(eval, items, ahead=3)]
    assert seen == [(n, min(n + 4, 9)) for n in range(9)]


def test_workers_end_when_their_parent_is_killed():
    code = (
        "import os, signal; from shards.workers import Worker; "
        "print(*Worker().map(eval, ['__import__(\"os\").getpid()']), flush=True); os.kill(os.getpid(), 9)"
    )
    child = int(subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE).stdout)
    for _ in range(600):
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(child)], capture_output=True, text=True).stdout
        if not state or state.startswith("Z"):
            return
        time.sleep(0.05)
    os.kill(child, signal.SIGKILL)
    pytest.fail("the worker outlived its parent")
