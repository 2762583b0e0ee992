"""The `finetune` command: make the job's config, run it on the engine, and evaluate its best checkpoint."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from operator import itemgetter

from echo_pretrain.data.corpus import open_pinned
from echo_pretrain.data.decode import use_decoder
from echo_pretrain.downstream import evaluation, leaks
from echo_pretrain.downstream.encoders import digest, open_encoder, run_name
from echo_pretrain.downstream.models import Segmenter
from echo_pretrain.downstream.out_folder import lock_output
from echo_pretrain.downstream.supervised import Supervised
from echo_pretrain.downstream.targets import (
    Label,
    Question,
    count_relabeled_clips,
    for_training,
    mask_label,
    read_target,
)
from echo_pretrain.engine import job
from echo_pretrain.engine.config import config_from
from echo_pretrain.engine.encoder_file import Encoder, data_facts
from echo_pretrain.engine.ranks import Ranks
from echo_pretrain.engine.run_record import RunRecord, find_record, load_method, read_record
from echo_pretrain.engine.stopping import StopRequests
from echo_pretrain.report.run import write_report
from echo_pretrain.settings import Tree, flatten, merged, read_tree
from shards.dataset import Dataset
from shards.errors import UserError
from shards.location import Location

log = logging.getLogger(__name__)

# What a frame encoder sees of a cine: a little over one beat.
BEAT = {"frames": 8, "seconds": 1.2, "window": 48, "eval_window": None}


@dataclass(frozen=True)
class FineTuning:
    run: str
    data: str
    question: Question
    out: str
    config: str
    overrides: Sequence[str] = ()
    pretrained_on: Sequence[str] = ()

    def __call__(self, ranks: Ranks, requests: StopRequests | None = None) -> Tree | job.Outcome:
        """Every rank calls this. Gives what metrics.json holds, or how far a stopped job came."""
        tree, verdict = ranks.from_leader(self.plan)
        with ExitStack() as stack:
            with ranks.together():
                config = config_from(tree)
                stack.enter_context(use_decoder(config.data.decoder))
            outcome = job.pretrain(config, ranks, requests)
            return ranks.from_leader(lambda: self._evaluate(ranks, verdict)) if outcome.finished else outcome

    def plan(self) -> tuple[Tree, str]:
        """The job's config, and the verdict on leaks. Writes nothing."""
        out, question, chosen = Location(self.out), self.question, read_tree(self.config, self.overrides)
        asked = question.model_dump()
        evaluation.refuse_another(out, asked, itemgetter("finetune"))
        if flatten(chosen).get("data.where") or flatten(chosen).get("data.mix"):
            raise UserError("`finetune` takes its data from DATA and --where, not data.mix and data.where.")
        found, encoder = find_record(out), open_encoder(self.run, question.weights, question.random_seed)
        dataset = open_pinned(self.data, found.pins[0] if found else None)
        if found:
            self._check_labels_current(dataset, found)
        encoder.facts.pop("stale_statistics", None)
        labelled = read_target(dataset, question, moving=False)
        cines = dataset.column("frames").to_numpy()[labelled.rows] > 1
        inputs = self._inputs(encoder, bool(cines.all()), flatten(chosen).get("data.frames"))
        tree = merged({"data": inputs, "run": {"seed": question.seed}}, chosen)
        windowed = encoder.video or (
            str(flatten(tree).get("data.frames")) != "1" and not question.wants_masks
        )
        target = for_training(labelled.take(cines) if windowed else labelled, question)
        tested = target.part("test").rows
        verdict = leaks.verdict(question, self.run, encoder.facts, dataset, tested, self.pretrained_on)
        labels = [mask_label(dataset, target.part("train").rows)] if question.wants_masks else target.labels
        if found and dataset.fingerprint != found.pins[0].fingerprint:
            labels = _keep_label_statistics(labels, found)
        task = {
            "question": asked,
            "labels": [label.model_dump() for label in labels],
            "encoder": json.dumps(encoder.facts, sort_keys=True),
            "digest": "untrained" if question.random_init else digest(encoder),
        }
        method = {"name": "finetune", "source": self.run, "task": task}
        fixed = {"data": {"path": self.data}, "method": method, "run": {"dir": self.out}}
        return merged(tree, fixed), verdict

    def _check_labels_current(self, pinned: Dataset, record: RunRecord) -> None:
        """Raise `UserError` if resuming would train and score on labels that have since been changed."""
        newest = Dataset(self.data)
        # Another question is refused later, with the difference named.
        is_same_question = (
            record.config["method"].get("task", {}).get("question") == self.question.model_dump()
        )
        if newest.revision == pinned.revision or not is_same_question:
            return
        if count := count_relabeled_clips(pinned, newest, self.question):
            raise UserError(
                f"{self.question.target} has changed for {count:,} clips since revision {pinned.revision} of "
                f"{newest.folder}, on which {Location(self.out)} was trained. Choose a new --out to use "
                f"revision {newest.revision}; add run.init_from={Location(self.out)} to keep its weights."
            )

    def _inputs(self, encoder: Encoder, only_cines: bool, frames_asked: object) -> Tree:
        """The encoder's own, as far as the question allows."""
        inputs = encoder.inputs.model_dump()
        if self.question.wants_masks:
            return inputs | {"resize": None}
        if encoder.video:
            return inputs
        if not only_cines or self.question.level == "frame":
            return inputs | {"frames": 1}
        if not frames_asked:
            log.info("Reading 8 frames of each cine. data.frames=1 is 8 times faster, and also reads stills.")
        return inputs | BEAT

    def _evaluate(self, ranks: Ranks, verdict: str) -> Tree:
        with lock_output(Location(self.out), evaluation.FILE_NAMES):
            evaluation.refuse_another(Location(self.out), self.question.model_dump(), itemgetter("finetune"))
            return self._score_and_publish(ranks, verdict)

    def _score_and_publish(self, ranks: Ranks, verdict: str) -> Tree:
        method, config, step = load_method(self.out)
        assert isinstance(method, Supervised)
        # `auto` is this command's decoder, which may differ from the recorded one.
        data = config.data.model_copy(update={"path": self.data, "decoder": "auto"})
        pins = read_record(self.out).pins
        method.read_labels(data, pins)
        dataset, target, model = method.dataset, method.target, method.to(ranks.device).model()
        model.encoder.facts["data"].append(data_facts(dataset, pins[0]))
        held_out = target.part("val", "test")
        if isinstance(model, Segmenter):
            scored = evaluation.score_segmenter(model, dataset, held_out)
        else:
            features = model.features(dataset, held_out.rows, "fp32")
            scored = evaluation.score_predictor(model, dataset, held_out, features)
        facts = self.question.model_dump() | {"run": run_name(self.run), "data": str(dataset.folder)}
        facts |= {"step": step, "leaks": verdict, "clips": target.counts()}
        write_report(self.out)
        return evaluation.publish(Location(self.out), "finetune", facts, model, dataset, scored)


def _keep_label_statistics(labels: Sequence[Label], record: RunRecord) -> list[Label]:
    """Return the run's own labels if they differ only in the statistics that a removal has shifted."""
    stored = [Label(**fields) for fields in record.config["method"].get("task", {}).get("labels", ())]
    names = [[(label.column, label.classes) for label in group] for group in (stored, labels)]
    return stored if names[0] == names[1] else list(labels)
