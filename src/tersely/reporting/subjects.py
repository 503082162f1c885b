"""What a report is about, read from the folders of runs and evaluations."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tersely.config.schema import Goal
from tersely.errors import InputError
from tersely.evaluation.pairing import compare_stored, on_equal_terms
from tersely.evaluation.stored import SUMMARY, StoredEvaluation
from tersely.storage.files import read_record
from tersely.storage.run_folder import RunFolder
from tersely.types import Measure, describe_control

Record = dict[str, Any]


@dataclass
class Subject:
    """A run, or an evaluation. `before` and `after` are the two that its `verdict` compares.

    `measured` holds the evaluations to plot, by label. `remark` says why there is no verdict.
    """

    name: str
    measured: dict[str, StoredEvaluation] = field(default_factory=dict)
    before: StoredEvaluation | None = None
    after: StoredEvaluation | None = None
    verdict: Record | None = None
    remark: str = ""
    run: RunFolder | None = None
    record: Record = field(default_factory=dict)
    metrics: list[Record] = field(default_factory=list)
    search: Record | None = None

    @property
    def verifier(self) -> str:
        """The name of the run's verifier, or of its last stage's."""
        config = self.record["config"]
        return str([*config.get("stages", {"": config}).values()][-1].get("verifier", {}).get("kind", "math"))

    @property
    def measures(self) -> set[Measure]:
        """What its evaluations measure, and its training if that is graded against the original's answers."""
        voted: set[Measure] = {"agreement"} if "vote" in self.record else set()
        return {one.result.measure for one in self.measured.values()} | voted

    def judge(self, before: StoredEvaluation, after: StoredEvaluation, goal: Goal) -> None:
        try:
            judged = after if self.verdict else on_equal_terms(before, after)
            self.verdict = self.verdict or asdict(compare_stored(before, judged, goal))
        except InputError as error:
            self.remark = str(error)
        else:
            self.before, self.after = before, judged
            self.measured = {label: judged if one is after else one for label, one in self.measured.items()}


def read_subjects(folders: Sequence[Path], goal: Goal) -> list[Subject]:
    """Read each folder.

    An evaluation is judged against the first one before it that has the same problems.
    """
    subjects: list[Subject] = []
    originals: list[StoredEvaluation] = []
    for name, folder in zip(_names(folders), folders, strict=True):
        if record := RunFolder(folder).record():
            subjects.append(_run(name, RunFolder(folder), record, goal))
            continue
        for label, evaluation in _evaluations(name, folder).items():
            subjects.append(subject := Subject(label, {label: evaluation}))
            if original := next((o for o in originals if o.means.keys() == evaluation.means.keys()), None):
                subject.judge(original, evaluation, goal)
            else:
                originals.append(evaluation)
    return subjects


def _run(name: str, run: RunFolder, record: Record, goal: Goal) -> Subject:
    subject = Subject(name, run=run, record=record, metrics=run.metrics())
    subject.search = read_record(run.search) if run.search.exists() else None
    if run.verdict.exists() and (run.tests / "after" / SUMMARY).exists():
        subject.verdict = read_record(run.verdict)
        folders = [run.tests / "before", run.tests / "after"]
    elif run.split.exists():
        subject.remark = "The run has not reached its test. Go on with --resume."
        return subject
    else:
        folders = list(run.evaluations().values())
    if len(folders) < 2:
        subject.remark = (
            "The run has no evaluation before and after. Train with --eval-data, or use `shorten`."
        )
        return subject
    before, after = StoredEvaluation(folders[0]), StoredEvaluation(folders[-1])
    subject.measured = {"original": before, "trained": after}
    for kind in (subject.verdict or {}).get("controls", ()):
        control = StoredEvaluation(run.tests / kind)
        subject.measured[describe_control(kind, control.settings["control_limit"])] = control
    subject.judge(before, after, goal)
    return subject


def _evaluations(name: str, folder: Path) -> dict[str, StoredEvaluation]:
    if not (folder / SUMMARY).is_file():
        raise InputError(f"'{folder}' holds no run and no finished evaluation. Name the --out of one.")
    if sets := read_record(folder / SUMMARY).get("sets"):
        return {f"{name}/{inner}": StoredEvaluation(folder / inner) for inner in sets}
    return {name: StoredEvaluation(folder)}


def _names(folders: Sequence[Path]) -> list[str]:
    """Name each folder by as little of its path as tells them apart, since a report is passed on."""
    paths = [folder.resolve().parts for folder in folders]
    depths = range(1, max(map(len, paths)) + 1)
    depth = next((depth for depth in depths if len({parts[-depth:] for parts in paths}) == len(paths)), 1)
    return ["/".join(parts[-depth:]) for parts in paths]
