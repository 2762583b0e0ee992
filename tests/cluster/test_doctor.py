"""`doctor` and `bench`."""

import json
import shutil
import time
from pathlib import Path

import pytest
from jobs import BIN, free_port, job
from processes import Processes
from toy_method import TOY

from echo_pretrain.data.decode import DecordVideo
from echo_pretrain.data.pipeline import Pipeline


def verdicts(out):
    return {
        line[6:16].strip(): (line[:4].strip(), line[18:])
        for line in out.splitlines()
        if line[:4] in ("ok  ", "FAIL")
    }


def test_a_sound_set_up_passes_and_nothing_is_left_behind(cli, small_data):
    status, out, _ = cli("doctor", *job("runs/new", small_data, "data.decoder=torchvision"))
    found = verdicts(out)
    assert status == 0, out
    assert list(found) == ["versions", "device", "config", "jpeg", "h264", "data", "run"]
    assert found["jpeg"][1].startswith("torchvision on cpu")
    assert "32 clips" in found["data"][1]
    assert not list(Path().iterdir())
    assert list(verdicts(cli("doctor")[1])) == ["versions", "device", "jpeg", "h264"]


def test_each_fault_is_named_with_its_remedy(cli, small_data, monkeypatch):
    shutil.copytree(small_data, "data")
    next(Path("data").glob("train*.tar")).write_bytes(b"cut")
    decode = DecordVideo.__call__
    monkeypatch.setattr(DecordVideo, "__call__", lambda *arguments: decode(*arguments).flip(1))
    Path("file").touch()
    status, out, _ = cli("doctor", "data.path=data", "run.dir=file/run")
    failed = {name: text for name, (verdict, text) in verdicts(out).items() if verdict == "FAIL"}
    assert (status, list(failed)) == (2, ["h264", "data", "run"])
    assert "grey levels off. Set data.decoder" in failed["h264"]
    assert "echo-pretrain verify" in failed["data"]
    assert "Did you mean data.path" in cli("doctor", "data.pth=data")[1]


def test_ranks_reduce_together_and_one_nodes_fault_reaches_the_leader(small_data, tmp_path):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}
    commands = [[BIN / "echo-pretrain", "doctor", f"data.path={path}"] for path in (small_data, "/absent")]
    places = [shared | {"WORLD_SIZE": "2", "RANK": str(rank), "LOCAL_WORLD_SIZE": "1"} for rank in range(2)]
    with Processes(tmp_path / "log", commands, places) as ranks:
        assert ranks.statuses() == [2, 2], ranks.output
    found = verdicts(ranks.output)
    assert found["all-reduce"][1].startswith("2 ranks on 2 nodes")
    assert found["data"][0] == "FAIL"
    assert found["data"][1].startswith("rank 1 on ")


def test_a_missing_rank_is_not_waited_for(tmp_path):
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "RANK": "1"}
    with Processes(tmp_path / "log", [[BIN / "echo-pretrain", "doctor", "--timeout=1"]], [place]) as rank:
        assert rank.statuses() == [2], rank.output
    assert "MASTER_ADDR" in verdicts(rank.output)["all-reduce"][1]


@pytest.mark.parametrize("slow", ["loader", "step"])
def test_bench_finds_which_part_bounds_the_job(cli, small_data, slow, monkeypatch):
    make, pause = Pipeline._make, 0.4
    if slow == "loader":
        monkeypatch.setattr(Pipeline, "_make", lambda *arguments: time.sleep(pause) or make(*arguments))
    words = [f"data.path={small_data}", f"method.pause={pause * (slow == 'step')}", "train.steps=1000"]
    words += ["train.global_batch=2", "data.prefetch=1", "data.decoder=torchvision"]
    status, out, err = cli("bench", *TOY, *words, "--seconds=0.5", "--json")
    assert status == 0, err
    speeds = json.loads(out)
    assert speeds["bound_by"] == slow
    # Sleeping sets a least time, however busy the machine is.
    assert speeds[f"{slow}_samples_per_s"] < 1.5 * 2 / pause
    assert speeds["projected_seconds"] == pytest.approx(1000 * 2 / speeds["samples_per_s"])
    assert speeds["projected_seconds"] > 1000 * pause / 2
    assert 1e8 < speeds["peak_host_bytes"] < 1e11
    assert not list(Path().iterdir())
