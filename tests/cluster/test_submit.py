"""What `submit` prints and refuses, with no scheduler. Run this file to rewrite launch/'s templates."""

import random
import shlex
import subprocess
from pathlib import Path
from unittest.mock import Mock

import fsspec
import pytest
import yaml

from echo_pretrain.cli import app
from echo_pretrain.cluster import kubernetes, slurm
from echo_pretrain.cluster.submission import Submission
from echo_pretrain.engine.config import load_config
from echo_pretrain.settings import read_tree

LAUNCH = Path(__file__).parents[2] / "launch"
LEAST = ("edmae-tiny", "--nodes", 2, "data.path=s3://nowhere/data", "run.dir=/nowhere/run")


def plain_templates():
    words = ["data.path=/echo/data", "run.dir=/echo/runs/first", "train.global_batch=256"]
    batch = slurm.SlurmOptions(gpus=8, time="12:00:00", setup=["source /path/to/venv/bin/activate"])
    pods = kubernetes.KubernetesOptions(gpus=8, image="registry.example/echo-pretrain", volume=["echo:/echo"])
    job = Submission.of_config("pretrain", "edmae", words, 2)
    return {"job.sbatch": slurm.script(job, batch, here=False), "job.yaml": kubernetes.manifest(job, pods)}


def slurm_words(script):
    """The command as bash itself reads it."""
    definition = script[: script.index("\nstop_file=")] + '\nprintf "%s\\0" "${command[@]}"'
    return (
        subprocess.run(["bash", "-c", definition], capture_output=True, check=True)
        .stdout.decode()
        .split("\0")[:-1]
    )


def pod_words(manifest):
    (container,) = list(yaml.safe_load_all(manifest))[1]["spec"]["template"]["spec"]["containers"]
    return ["echo-pretrain", *(word.replace("$$", "$") for word in container["args"])]


READERS = [("slurm", slurm_words), ("kubernetes", pod_words)]


def test_the_plain_templates_are_what_submit_writes():
    for name, text in plain_templates().items():
        assert (LAUNCH / name).read_text() == text


@pytest.mark.parametrize(("scheduler", "read"), READERS)
def test_a_dry_run_prints_the_job_alone_and_touches_nothing(cli, scheduler, read, monkeypatch):
    monkeypatch.setattr("fsspec.core.url_to_fs", spy := Mock(wraps=fsspec.core.url_to_fs))
    status, out, err = cli("submit", scheduler, *LEAST, "--dry-run")
    assert status == 0
    assert read(out) == ["echo-pretrain", "pretrain", "edmae-tiny", *LEAST[3:]]
    assert "--gpus" in err
    assert "WARNING" not in out
    assert {Path(call.args[0]).name for call in spy.call_args_list} == {"edmae-tiny.yaml"}
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("scheduler", "read"), READERS)
def test_any_text_reaches_the_job_unchanged(cli, scheduler, read):
    pieces = [
        *"'\"\\$`#%&;|*?!~ \t\n\r:-é😀\x85\u2028",
        "$(touch x)",
        "{{ 7 }}",
        "$$",
        "\n#SBATCH -N9\n",
        "\n---\n",
    ]
    draw = random.Random(0)
    overrides = [f"run.dir=a{''.join(draw.choices(pieces, k=12))}" for _ in range(40)]
    status, out, err = cli("submit", scheduler, *LEAST, "--dry-run", *overrides)
    assert status == 0, err
    assert read(out)[5:] == overrides
    assert not list(Path().iterdir())


@pytest.mark.parametrize(("scheduler", "read"), READERS)
def test_a_config_file_travels_inside_the_job(cli, scheduler, read):
    file = Path("mine.yaml")
    file.write_text(
        "method: {name: edmae, blocks: [2, 2]}\ndata:\n  where: view == 'é $x'\ntrain: {steps: 010}\n"
    )
    expected = load_config("mine.yaml", LEAST[3:])
    _, out, _ = cli("submit", scheduler, file, *LEAST[1:], "--dry-run")
    file.unlink()
    _, _, config, *overrides = read(out)
    assert load_config(config, overrides) == expected


@pytest.mark.parametrize(("scheduler", "read"), READERS)
def test_a_fine_tuning_reaches_the_job_with_its_options(cli, scheduler, read):
    Path("mine.yaml").write_text("train: {steps: 7, global_batch: 4, micro_batch: 2}")
    typed = ["finetune", "timm:resnet18", "/a/data", "--target", "ef", "--out", "/a/out", "optim.lr=1e-4"]
    typed += ["--classes", ">=55,<=50", "--where", "view == 'A 4'", "--patients", "1", "--random-init"]
    typed += ["--pretrained-on", "/a/b", "--pretrained-on", "/a/c"]
    status, out, err = cli("submit", scheduler, *typed, "--config", "mine.yaml", "--nodes", 2, "--dry-run")
    assert status == 0, err
    words = read(out)[1:]
    assert app.parse_args(["pod", "--nodes=2", "--ranks=1", *words])[1].args == tuple(words)
    sent, meant = (app.parse_args(each)[1].arguments for each in (words, typed))
    assert read_tree(sent.pop("config")) == read_tree("mine.yaml")
    assert sent == meant


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("slurm --dry-run method.los=focal", "Did you mean method.loss"),
        ("slurm --dry-run --gpus 3 train.micro_batch=8", "cannot be shared by 3 ranks"),
        ("slurm", "absent"),
        ("kubernetes --image a", "no writable volume"),
    ],
)
def test_a_mistake_in_a_fine_tuning_is_named_too(cli, words, message):
    scheduler, *rest = words.split()
    tuning = ["finetune", "absent", "data", "--target", "ef", "--out", "/out", "--nodes", 1]
    status, out, err = cli("submit", scheduler, *tuning, *rest)
    assert (status, out, message in err) == (2, "", True), err


def test_the_command_line_replaces_a_site_files_values_and_adds_to_its_lists(cli, monkeypatch):
    Path("site.yaml").write_text(
        "slurm:\n  partition: gpu\n  account: lab\n  time: 12:00:00\n  gpu-type: a100\n  memory:\n"
        "  setup: module load cuda\n  sbatch: [qos=high, -C fast]\nkubernetes:\n  image: echo:1\n"
    )
    monkeypatch.setenv("ECHO_PRETRAIN_SITE", "site.yaml")
    options = ("--partition=short", "--gpus=1", "--setup", "A_KEY=$(< key)", "--sbatch", "--exclusive")
    _, out, err = cli("submit", "slurm", *LEAST, "--dry-run", *options)
    directives = {line.removeprefix("#SBATCH ") for line in out.splitlines() if line.startswith("#SBATCH")}
    assert {"--partition=short", "--account=lab", "--time=12:00:00", "--gres=gpu:a100:1"} <= directives
    assert {"--qos=high", "-C fast", "--exclusive", "--signal=B:USR1@300"} <= directives
    assert "module load cuda\nA_KEY=$(< key)\n" in out
    assert err == ""


def test_an_image_is_shown_the_jobs_folders(cli, tmp_path):
    _, out, _ = cli(
        "submit", "slurm", *LEAST, "--dry-run", "--image=my echo.sif", "--gpus=1", "data.path=a b"
    )
    expected = f"apptainer exec --no-eval --nv --bind /nowhere/run --bind '{tmp_path}/a b' 'my echo.sif'"
    assert slurm_words(out)[:10] == [*shlex.split(expected), "echo-pretrain"]


@pytest.mark.parametrize(
    ("time", "grace"), [("4", 60), ("2:40", 40), ("0:08:00", 120), ("0-0:10", 150), ("1-0", 300)]
)
def test_a_short_time_limit_gets_a_short_grace(cli, time, grace):
    assert f"USR1@{grace}\n" in cli("submit", "slurm", *LEAST, "--dry-run", "--time", time)[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("slurm --dry-run train.stpes=5", "Did you mean train.steps"),
        ("slurm --dry-run --gpus 3 train.global_batch=32", "cannot be shared by 6 ranks"),
        ("slurm --dry-run --time 2h", "not a time limit"),
        ("slurm --dry-run --time 5 --grace 300", "no time to train"),
        ("slurm --dry-run '--sbatch=--qos=a\ntouch x'", "not one sbatch option"),
        ("slurm --dry-run data.path=sftp://me:word@host/data", "password"),
        ("slurm --dry-run --setup 'export AWS_SECRET_ACCESS_KEY=a'", "looks like a credential"),
        ("slurm --dry-run --site absent.yaml", "cannot be read"),
        ("slurm --dry-run --site site.yaml", "Did you mean slurm.partition"),
        ("kubernetes --dry-run --site site.yaml", "no `kubernetes:` section"),
        ("kubernetes --dry-run method.patch=30", "multiple of method.patch"),
        ("kubernetes --dry-run --env AWS_SECRET_ACCESS_KEY=a", "Put it in a Secret"),
        ("kubernetes --dry-run --volume data", "not CLAIM:/mount"),
        ("kubernetes", "no --image"),
        ("kubernetes --image a --volume a:/now", "no writable volume"),
        ("kubernetes --image a --volume a:/ --volume b:/nowhere:ro", "no writable volume"),
        ("kubernetes --image a --volume a:/nowhere", "kubectl is not on PATH"),
    ],
)
def test_a_mistake_is_named_before_anything_is_queued(cli, words, message, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    Path("site.yaml").write_text("slurm: {partiton: gpu}")
    scheduler, *rest = shlex.split(words)
    status, out, err = cli("submit", scheduler, *LEAST, *rest)
    assert (status, out) == (2, "")
    assert message in err


if __name__ == "__main__":
    for name, text in plain_templates().items():
        (LAUNCH / name).write_text(text)
