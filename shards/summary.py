"""What a job tells its caller, while it runs and at its end. Neither names a file or a patient."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path


class Watcher:
    """Subclass it to show progress. `advance` is called from several threads."""

    def stage(self, name: str, total: int) -> None:
        """`total` files are about to go through the named stage."""

    def advance(self, files: int) -> None:
        """That many more are through."""

    def note(self, text: str) -> None:
        """Something worth knowing before the job ends, such as how well the table matches."""


@dataclass
class Summary:
    out: str
    private: Path
    revision: int = 0
    clips: int = 0  # in the data set, after this job
    bytes: int = 0
    splits: dict[str, int] = field(default_factory=dict)  # clips in each
    stored: int = 0  # by this job
    already_stored: int = 0
    skipped: Counter[str] = field(default_factory=Counter)  # files that are not echoes, by reason
    rejected: Counter[str] = field(default_factory=Counter)  # echo files that are not stored, by reason
    anonymous: int = 0  # clips sent to training for want of a patient
    replaced: int = 0  # clips dropped because their file was overwritten
    changed_labels: int = 0  # stored values that the table changed
    conflicts: int = 0  # labels on which duplicates disagree
    seconds: float = 0

    def __str__(self) -> str:
        before = f"; {self.already_stored:,} were stored before" if self.already_stored else ""
        splits = ", ".join(f"{count:,} {split}" for split, count in self.splits.items())
        lines = [f"Stored {self.stored:,} files in {self.seconds:.1f} s{before}.", *self.failures()]
        if self.replaced:
            lines.append(
                f"{self.replaced:,} files were overwritten, and their old clips have left the index."
            )
        if self.changed_labels:
            lines.append(f"The table changed {self.changed_labels:,} stored label values.")
        if self.anonymous:
            lines.append(
                f"{self.anonymous:,} clips name no patient, so they go to training only. To split them, "
                "give --labels a table with `file` and `patient` columns when first sharding them."
            )
        if self.conflicts:
            lines.append(
                f"Identical clips disagree on {self.conflicts:,} labels: see {self.private / 'conflicts.csv'}"
            )
        return "\n".join(
            [
                *lines,
                f"{self.out} (revision {self.revision}) holds {self.clips:,} clips, "
                f"{self.bytes / 1e6:,.1f} MB: {splits}.",
                f"Keep {self.private} safe and do not share it: it holds the key and names your files.",
            ]
        )

    def failures(self) -> list[str]:
        return [
            f"{verb.capitalize()} {counts.total():,} ({by_reason(counts)}): see {self.private / verb}.csv"
            for verb, counts in (("skipped", self.skipped), ("rejected", self.rejected))
            if counts
        ]


def by_reason(counts: Counter[str]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in counts.most_common())
