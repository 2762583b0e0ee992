"""One rank of a trial, as a Ray actor. It trains in a thread, and waits at each probe for the verdict."""

import os
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from tempfile import gettempdir
from threading import Semaphore, Thread
from typing import Any, NamedTuple

from echo_pretrain.engine.stopping import StopRequests
from shards.errors import UserError

RANK_DIED = "A rank died, as when memory runs out or a node is lost."

News = dict[str, Any]
"""Empty; a `probe`, with `finished` if it is the last; or an `error`, `crashed` if a rank may be stuck."""


class Seat(NamedTuple):
    host: str
    port: int  # a free one
    gpus: list[str]


class Rank:
    def find_seat(self) -> Seat:
        import ray

        with socket.create_server((ray.util.get_node_ip_address(), 0)) as server:
            host, port = server.getsockname()
        return Seat(host, port, list(map(str, ray.get_gpu_ids())))

    def place(self, variables: dict[str, str], meeting_file: str) -> None:
        os.environ.update(variables)
        if meeting_file:
            _meet_on_one_node(Path(gettempdir(), meeting_file))

    def start(self, orders: dict[str, Any]) -> None:
        self._requests, self._verdict, self._waiting = StopRequests(), Semaphore(0), False
        self._news: SimpleQueue[News] = SimpleQueue()
        self._thread = Thread(target=self._train_or_explain, args=[orders], daemon=True)
        self._thread.start()

    def news(self, seconds: float) -> News:
        """To ask for more is to let the trial go on."""
        if self._waiting:
            self._verdict.release()
        news: News = {}
        with suppress(Empty):
            news = self._news.get(timeout=seconds)
        self._waiting = bool(news)
        return news

    def stop(self) -> None:
        """Returns once the trial has saved."""
        self._requests.request()
        self._verdict.release()
        self._thread.join()

    def _train_or_explain(self, orders: dict[str, Any]) -> None:
        from echo_pretrain.engine.ranks import SharedMistake, lost_contact

        try:
            self._train(orders)
        except UserError as mistake:
            self._news.put({"error": str(mistake), "crashed": not isinstance(mistake, SharedMistake)})
        except Exception as error:
            lost = isinstance(error, RuntimeError) and lost_contact(error)
            self._news.put(
                {"error": f"{RANK_DIED}\n{error}" if lost else traceback.format_exc(), "crashed": True}
            )

    def _train(self, orders: dict[str, Any]) -> None:
        # Imported here, so that the process that only steers the ranks needs no torch.
        from echo_pretrain.cluster.preflight import count_steps
        from echo_pretrain.cluster.sweep.definition import SweepConfig
        from echo_pretrain.cluster.sweep.validation import ValidationProbe
        from echo_pretrain.engine.config import config_from
        from echo_pretrain.engine.job import pretrain
        from echo_pretrain.engine.metrics_log import read_metrics
        from echo_pretrain.engine.ranks import Ranks
        from echo_pretrain.methods.base import Method
        from shards.location import Location

        ranks, settings, tree = Ranks(), SweepConfig(**orders["settings"]), orders["config"]
        steps = ranks.from_leader(lambda: count_steps(config_from(tree), ranks.count))
        every = tree["train"]["checkpoint_every"] = -(-steps // settings.probes)
        config, name = config_from(tree), f"probe_{settings.metric}"
        with ranks.together():
            if ranks.leads:
                probe = ValidationProbe(settings, config, orders["revision"])

        def evaluate(step: int, method: Method) -> dict[str, float]:
            score = probe.score(method, ranks.device)
            if step < steps and not self._requests.pending(None):
                self._news.put({"probe": [step // every, step, score]})
                self._verdict.acquire()
            return {name: score}

        finished = pretrain(config, ranks, self._requests, evaluate).finished
        if not finished:
            self._news.put(
                {"error": "It was stopped by its STOP file or by run.max_minutes.", "crashed": False}
            )
        elif ranks.leads:
            # From the log, as a kill may have come between the last probe and this news.
            score = read_metrics(Location(config.run.dir))[-1][name]
            self._news.put({"probe": [settings.probes, steps, score], "finished": True})


def _meet_on_one_node(file: Path) -> None:
    """Through a file: torch's TCP store listens on every interface, and looks its clients up in the DNS."""
    import torch
    import torch.distributed as dist

    from echo_pretrain.engine.ranks import COLLECTIVE_TIMEOUT

    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    count, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, file.as_uri(), COLLECTIVE_TIMEOUT, count, rank)
