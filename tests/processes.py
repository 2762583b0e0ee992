"""Jobs as real processes, to be signalled and killed."""

import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil
from jobs import BIN, TESTS, deepspeed, environment, free_port

from echo_pretrain.engine.metrics_log import read_metrics
from shards.location import Location

SOAK = bool(os.environ.get("SOAK"))
SCRIPT = str(TESTS.parent / "launch" / "pretrain.py")
PATIENCE = 400


class Processes:
    """Whatever is still running when the block ends is killed."""

    def __init__(self, log, commands, variables=None):
        self._log, self._family = log, set()
        with log.open("w") as output:
            self.each = [
                subprocess.Popen(
                    command, env=environment() | own, stdout=output, stderr=output, start_new_session=True
                )
                for command, own in zip(commands, variables or [{}] * len(commands), strict=True)
            ]

    @classmethod
    def ranks(cls, log, count, arguments, **variables):
        """Started directly, as Slurm and Kubernetes start them."""
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **variables}
        shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        own = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        return cls(log, [[BIN / "echo-pretrain", "pretrain", *arguments]] * count, own)

    @classmethod
    def launcher(cls, log, count, arguments):
        return cls(log, [[*deepspeed(count), SCRIPT, *arguments]])

    @classmethod
    def nodes(cls, log, arguments_of_each):
        """One `deepspeed` launcher for each node, with one rank each."""
        hosts = log.with_name("hostfile")
        hosts.write_text("".join(f"node{number} slots=1\n" for number in range(len(arguments_of_each))))
        start = [BIN / "deepspeed", "--hostfile", hosts, "--no_ssh", "--master_addr", "127.0.0.1"]
        start += ["--master_port", str(free_port()), "--node_rank"]
        commands = [
            [*start, str(number), SCRIPT, *arguments] for number, arguments in enumerate(arguments_of_each)
        ]
        return cls(log, commands, [{"GLOO_SOCKET_IFNAME": "lo"}] * len(commands))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(*self.each)
        self.until(lambda: not self.alive())

    @property
    def output(self):
        return self._log.read_text()

    def alive(self):
        """Every process of the job that has been seen and still runs, orphans included."""
        for process in self.each:
            if process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    root = psutil.Process(process.pid)
                    self._family |= {root, *root.children(recursive=True)}
        return [process for process in self._family if _runs(process)]

    def kill(self, *processes):
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def until(self, condition, pause=0.05):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(pause)

    def until_step(self, run, step):
        self.until(lambda: not self.alive() or last_step(run) >= step)
        assert self.alive(), self.output

    def statuses(self):
        self.until(lambda: not self.alive())
        return [process.wait() for process in self.each]


def last_step(run):
    return max((line["step"] for line in read_metrics(Location(run))), default=0)


def _runs(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
