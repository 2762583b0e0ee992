import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from s3_server import s3  # noqa: F401

from shards import UserError, lease
from shards.lease import Lease
from shards.location import Location


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path):
    return Location(tmp_path / "run" if request.param == "disk" else request.getfixturevalue("s3").url())


def test_a_second_writer_is_refused_until_the_first_leaves(folder):
    with Lease(folder) as first:
        with pytest.raises(UserError, match="Another process is writing"), Lease(folder):
            pass
        first.check()
    with Lease(folder) as second:
        second.check()
    assert not folder.sizes()


def test_one_of_many_contenders_takes_over_from_a_silent_machine(folder, monkeypatch):
    monkeypatch.setattr(lease, "STALE_SECONDS", 2)
    with Lease(folder):
        pass
    (folder / ".lease-4").write(b"elsewhere 1 token")

    def contend(_):
        try:
            return Lease(folder).__enter__()
        except UserError:
            return None

    with ThreadPoolExecutor(4) as threads:
        (winner,) = filter(None, threads.map(contend, range(4)))
    assert list(folder.sizes()) == [".lease-5"]
    winner.__exit__()


def test_a_free_folder_has_one_winner_even_if_every_contender_sees_it_free(tmp_path, monkeypatch):
    first, second = Lease(tmp_path), Lease(tmp_path)
    monkeypatch.setattr(Lease, "_numbers", lambda _: [])
    monkeypatch.setattr(type(first.folder.fs), "exists", lambda *_: False)
    assert [first._take(), second._take()] == [True, False]


def test_a_holder_notices_that_it_was_replaced(folder):
    with Lease(folder) as held:
        (folder / ".lease-2").write(b"elsewhere 1 token")
        with pytest.raises(UserError, match="took over"):
            held.check()
    assert ".lease-2" in folder.sizes()


def test_a_killed_holder_on_this_machine_is_not_waited_for(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "STALE_SECONDS", 1e6)
    code = "import sys, shards.lease as m; m.Lease(sys.argv[1]).__enter__(); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        holder.kill()
    with Lease(tmp_path) as held:
        held.check()


def test_the_lease_outlives_an_outage(s3):  # noqa: F811
    folder = Location(s3.url())
    with Lease(folder) as held:
        s3.stop()
        time.sleep(0.5)
        s3.start()
        held.check()
        with pytest.raises(UserError, match="Another process is writing"), Lease(folder):
            pass
