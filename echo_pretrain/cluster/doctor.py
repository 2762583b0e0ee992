"""Try each thing that a job needs, for real, and say what to do about any that fails."""

import json
import os
import platform
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from threading import Timer
from typing import TYPE_CHECKING, NamedTuple

from shards.errors import UserError

if TYPE_CHECKING:
    import torch

    from echo_pretrain.engine.config import Config
    from echo_pretrain.engine.ranks import Ranks

# Each is imported, as a package can be installed and still not load.
PACKAGES = ("torch", "torchvision", "deepspeed", "av", "pyarrow")
REDUCED_NUMBERS = 2**22
CLIPS_READ = 8
NETWORK_REMEDY = (
    "Check that every rank has started, that MASTER_ADDR and MASTER_PORT can be reached from every node, "
    "and that NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME without GPUs) names the cluster's network."
)


class Finding(NamedTuple):
    name: str
    text: str
    failed: bool = False


class Checks:
    """Those of one rank. Nothing heavy is imported outside a check, so a broken installation is a finding."""

    def __init__(self, words: Sequence[str]) -> None:
        """`words` are CONFIG and overrides; overrides alone, such as data.path; or nothing."""
        named = words and ("=" not in words[0] or words[0].startswith("{") or Path(words[0]).is_file())
        self._words = list(words) if named or not words else ["edmae", *words]

    def findings(self) -> Iterator[Finding]:
        yield (
            installed := _tried(
                "versions", self._versions, "Install echo-pretrain again, in a new environment."
            )
        )
        if installed.failed:
            return
        yield _tried(
            "device", self._device_works, "Check the driver with nvidia-smi, and torch's CUDA version."
        )
        if self._words:
            yield (
                read := _tried("config", lambda: f"{self._config.method.name}, valid", "Check the config.")
            )
            self._words = [] if read.failed else self._words
        remedy = "Set data.decoder=torchvision, or install the DALI build for this CUDA version."
        yield _tried("jpeg", partial(self._decodes, "jpeg"), remedy)
        yield _tried("h264", partial(self._decodes, "h264"), f"{remedy} Without DALI, H.264 needs decord.")
        if self._words:
            yield _tried("data", self._data_reads, "Check data.path, and the credentials on this node.")

    def leaders_findings(self, ranks: int) -> Iterator[Finding]:
        """Only rank 0 needs the run folder."""
        from echo_pretrain.cluster.preflight import UNNAMED

        if self._words and self._config.run.dir != UNNAMED:
            yield _tried("run", partial(self._run_can_start, ranks), "Check run.dir and its permissions.")

    @cached_property
    def _config(self) -> "Config":
        from echo_pretrain.cluster.preflight import config_without_run

        return config_without_run(self._words[0], self._words[1:])

    @cached_property
    def _device(self) -> "torch.device":
        from echo_pretrain.engine import hardware

        device = hardware.default_device(int(os.getenv("LOCAL_RANK") or os.getenv("SLURM_LOCALID") or 0))
        hardware.tune(device)
        return device

    def _versions(self) -> str:
        for module in PACKAGES:
            import_module(module)
        found = [f"{name} {version(name)}" for name in ("echo-pretrain", *PACKAGES, "ray")]
        if find_spec("nvidia") and find_spec("nvidia.dali"):
            found.append(f"DALI {import_module('nvidia.dali').__version__}")
        return ", ".join([f"Python {platform.python_version()}", *found])

    def _device_works(self) -> str:
        import torch

        from echo_pretrain.engine import hardware

        device = self._device
        if device.type == "cpu" and _driver_lists_a_gpu() and os.getenv("CUDA_VISIBLE_DEVICES") != "":
            raise RuntimeError(f"nvidia-smi lists a GPU, but torch (CUDA {torch.version.cuda}) finds none")
        precision, ones = hardware.choose_precision("auto", device), torch.ones(1, 1, 3, 3, device=device)
        with hardware.autocast(device, precision):
            if torch.conv2d(ones, ones).item() != 9:
                raise RuntimeError("a convolution gave a wrong result")
        if device.type == "cpu":
            return f"{hardware.device_name(device)}, no GPU, {torch.get_num_threads()} threads, {precision}"
        memory = torch.cuda.get_device_properties(device).total_memory / 2**30
        return f"{hardware.device_name(device)}, {memory:.0f} GiB, CUDA {torch.version.cuda}, {precision}"

    def _decodes(self, codec: str) -> str:
        import numpy as np
        import torch

        from echo_pretrain.data.decode import choose_library, difference, make_decoder
        from echo_pretrain.data.encoded import Encoded
        from shards.codecs import encode

        # A moving ramp, which both codecs keep to within a grey level or two.
        frames = (
            (np.indices((4, 256, 256, 1)) * np.reshape([12, 0.3, 0.5, 0], (4, 1, 1, 1, 1)))
            .sum(0)
            .astype(np.uint8)
        )
        video, facts = encode(frames, None, codec)
        wanted, bounds = [1, 3], facts.get("frame_offsets")
        data = [video[bounds[frame] : bounds[frame + 1]] for frame in wanted] if bounds else [video]
        setting = self._config.data.decoder if self._words else "auto"
        decoded = make_decoder(setting, codec, 1, self._device)(Encoded.join([data], [wanted]))
        if (error := difference(decoded, torch.from_numpy(frames[None, wanted]))) > 3:
            raise RuntimeError(f"the frames are {error:.0f} grey levels off")
        library = choose_library(setting)
        if codec == "h264" and (library, decoded.device.type) != ("dali", "cuda"):
            library = "decord"
        return f"{library} on {decoded.device.type} decoded a test clip"

    def _data_reads(self) -> str:
        from echo_pretrain.engine.preparation import prepare

        found = []
        for dataset in prepare(self._config).corpus.datasets:
            sizes = dataset.folder.sizes()
            if bad := [
                shard.name for shard in dataset.manifest.shards if sizes.get(shard.name) != shard.bytes
            ]:
                raise UserError(
                    f"{len(bad)} shards of {dataset.folder}, such as {bad[0]}, are missing or cut short. "
                    "Run `echo-pretrain verify`, and restore the files it names from a copy."
                )
            rows = dataset.select(split="train")
            rows = rows[:: max(len(rows) // CLIPS_READ, 1)][:CLIPS_READ]
            with dataset.folder.explained("read"):
                read = sum(len(dataset.frames(row, [0])) for row in rows.tolist())
            found.append(f"{dataset.folder}: {len(dataset):,} clips in {dataset.codec}, {read} read")
        return "; ".join(found)

    def _run_can_start(self, ranks: int) -> str:
        from echo_pretrain.cluster.preflight import count_steps
        from shards.location import PARTIAL, Location

        steps = count_steps(self._config, ranks)
        folder = place = Location(self._config.run.dir)
        while place.is_local and not Path(place.path).exists():
            place = place.parent
        trial = place / f"doctor-{os.urandom(4).hex()}{PARTIAL}"
        trial.write(b"")
        trial.remove()
        return f"{folder} can be written; {steps:,} steps"


def examine(words: Sequence[str], seconds: float, show: Callable[[list[Finding]], None]) -> bool:
    """Every rank calls this, and one shows what they all found. Gives whether all is well."""
    checks = Checks(words)
    found = list(checks.findings())
    if found[0].failed:
        show(found)
        return False
    from echo_pretrain.engine.ranks import Ranks

    def give_up() -> None:
        show(
            [
                *found,
                Finding(
                    "all-reduce", f"No answer from the other ranks in {seconds:g} s. {NETWORK_REMEDY}", True
                ),
            ]
        )
        os._exit(2)  # nothing else ends a wait inside torch

    timer = Timer(seconds, give_up)
    timer.start()
    try:
        ranks = Ranks()
        if ranks.count > 1:
            found.append(_tried("all-reduce", partial(_all_reduce, ranks), NETWORK_REMEDY))
        if ranks.leads:
            found += checks.leaders_findings(ranks.count)
        found = _from_all(ranks, found)
    except (RuntimeError, ValueError) as error:
        show([*found, Finding("all-reduce", f"{_first_line(error)} {NETWORK_REMEDY}", True)])
        return False
    finally:
        timer.cancel()
    if ranks.leads:
        show(found)
    ranks.leave()
    return not any(finding.failed for finding in found)


def _all_reduce(ranks: "Ranks") -> str:
    import torch

    numbers = torch.full([REDUCED_NUMBERS], ranks.rank + 1.0, device=ranks.device)
    ranks.sum(numbers)[0].item()  # the first one sets the connections up
    start = time.perf_counter()
    right = bool((ranks.sum(numbers) == ranks.count * (ranks.count + 1) / 2).all())
    milliseconds = (time.perf_counter() - start) * 1000
    if not right:
        raise RuntimeError("the sum is wrong")
    size = numbers.nbytes // 2**20
    return f"{ranks.count} ranks on {ranks.nodes} nodes summed {size} MiB in {milliseconds:,.0f} ms"


def _from_all(ranks: "Ranks", own: list[Finding]) -> list[Finding]:
    """The leader's findings, then the others' failures and any versions or devices that differ."""
    message = json.dumps([socket.gethostname(), own]).encode()
    reports = [json.loads(ranks.share_bytes(message, sender)) for sender in range(ranks.count)]
    merged = [Finding(*fields) for fields in reports[0][1]]
    seen = set(merged)
    for rank, (host, findings) in enumerate(reports):
        for finding in (Finding(*fields) for fields in findings):
            if finding not in seen and (finding.failed or finding.name in ("versions", "device")):
                seen.add(finding)
                unlike = finding.name == "versions"
                text = f"rank {rank} on {host}: {finding.text}" + ". Install the same on every node." * unlike
                merged.append(Finding(finding.name, text, finding.failed or unlike))
    return merged


def _tried(name: str, check: Callable[[], str], remedy: str) -> Finding:
    try:
        return Finding(name, check())
    except UserError as mistake:
        return Finding(name, str(mistake), True)
    except Exception as error:
        return Finding(name, f"{_first_line(error)} {remedy}", True)


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."


def _driver_lists_a_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).stdout.startswith(b"GPU")
