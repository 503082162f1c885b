"""The end of `shorten` and `demo`: test the saved model beside the original and its controls."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from tersely.config.schema import EvalConfig, Goal
from tersely.engines.chat_format import ChatFormat
from tersely.errors import InputError
from tersely.evaluation.comparison import Comparison
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.stored import SUMMARY, StoredEvaluation, compare_stored
from tersely.reporting.page import write_report
from tersely.runs.files import write_record
from tersely.runs.folder import RunFolder
from tersely.types import Control
from tersely.workflows.engines import load_policy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Proof(Comparison):
    """The verdict on `model`. Each of `controls` judges the original, shortened without training, likewise.

    The controls that end a response do so at `control_limit`. `doubts` are the warnings from before training.
    """

    controls: dict[str, Comparison]
    control_limit: int
    doubts: list[str]
    folder: Path
    model: Path
    report: Path


def prove(
    folder: RunFolder, test: Evaluator, config: EvalConfig, goal: Goal, limit: int, doubts: Sequence[str] = ()
) -> Proof:
    """Evaluations that the folder already has are not made again."""
    limit = min(limit, test.max_tokens)
    kinds: dict[Control, int | None] = {"brief": None, "cut": limit, "forced": limit}
    controls = {
        str(kind): test.variant(control=kind, control_limit=tokens, samples=1, parallel=0)
        for kind, tokens in kinds.items()
    }
    trained = folder.model.resolve()
    _evaluate(folder, config, {"before": test, **controls})
    _evaluate(folder, config.model_copy(update={"model": str(trained)}), {"after": test.variant(trained)})

    before = StoredEvaluation(folder.tests / "before")

    def judged(name: str) -> Comparison:
        return compare_stored(before, StoredEvaluation(folder.tests / name), goal)

    proof = Proof(
        **vars(judged("after")),
        controls={name: judged(name) for name in controls if (folder.tests / name / SUMMARY).exists()},
        control_limit=limit,
        doubts=list(doubts),
        folder=folder.path,
        model=folder.model,
        report=folder.report,
    )
    write_record(folder.verdict, {k: v for k, v in asdict(proof).items() if not isinstance(v, Path)})
    write_report([folder.path], folder.report, goal)
    return proof


def _evaluate(folder: RunFolder, config: EvalConfig, evaluators: Mapping[str, Evaluator]) -> None:
    if not (waiting := [name for name in evaluators if not (folder.tests / name / SUMMARY).exists()]):
        return
    gc.collect()  # the model before must be gone before this one takes its memory
    policy = load_policy(config, ChatFormat.load(config.model))
    for name in waiting:
        try:
            result = evaluators[name].run(policy, folder.tests / name, resumable=True)
        except InputError as error:
            if name in ("before", "after"):
                raise
            log.warning("The control '%s' is left out. %s", name, error)
        else:
            log.info(f"Test, {name}: accuracy {result.pass_at_1:.1%}, {result.mean_tokens:.1f} tokens")
