import pytest

from shards.sources.clip import Rejected
from shards.workers import Worker


@pytest.fixture
def inline(monkeypatch):
    """Decode in this process, which saves a start-up for each job."""

    def run(self, function, items):
        for item in items:
            try:
                yield function(item)
            except Rejected as rejected:
                yield rejected

    monkeypatch.setattr(Worker, "map", run)
