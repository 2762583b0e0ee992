import pytest
from cluster.paced import PACED
from jobs import ENVIRONMENT, job
from processes import Processes

from echo_pretrain.cli import main


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, small_data):
    """The two-rank run that a cluster's must equal."""
    run = tmp_path_factory.mktemp("unbroken") / "run"
    with Processes.ranks(run.with_name("log"), 2, job(run, small_data, *PACED)) as ranks:
        assert ranks.statuses() == [0, 0], ranks.output
    return run


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder. Gives its exit status, its output and its warnings or error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ECHO_PRETRAIN_SITE", raising=False)
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)

    def run(*words):
        capsys.readouterr()
        try:
            main(list(map(str, words)))
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run
