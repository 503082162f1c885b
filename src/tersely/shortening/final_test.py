"""The end of `shorten` and `demo`: test the saved model beside the original and its controls."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tersely.config.schema import EvalConfig, Goal
from tersely.errors import InputError
from tersely.evaluation.comparison import Comparison, Proof
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.evaluation.pairing import compare_stored
from tersely.evaluation.stored import SUMMARY, StoredEvaluation
from tersely.reporting.page import write_report
from tersely.storage.files import write_record
from tersely.storage.run_folder import RunFolder
from tersely.trainer.saving import write_run_card
from tersely.types import Control

log = logging.getLogger(__name__)


def final_test(
    folder: RunFolder,
    test: Evaluator,
    config: EvalConfig,
    goal: Goal,
    token_limit: int,
    doubts: Sequence[str] = (),
    left_out: Sequence[dict[str, Any]] = (),
) -> Proof:
    """Test the run's saved model beside the original and its controls, and write the verdict and the report.

    Evaluations that the folder already has are not made again, unless the verifier has changed. `left_out`
    lists what training did not see.
    """
    test.find_golds()  # before a second model takes the memory
    token_limit = min(token_limit, test.max_tokens)
    kinds: dict[Control, int | None] = {"brief": None, "cut": token_limit, "forced": token_limit}
    controls = {
        str(kind): test.variant(control=kind, control_limit=tokens, samples=1, parallel=0)
        for kind, tokens in kinds.items()
    }
    for done in [path.parent for path in folder.tests.glob(f"*/{SUMMARY}")]:
        if StoredEvaluation(done).verifier != config.verifier.record():
            shutil.rmtree(done)
    trained = folder.model.resolve()
    _evaluate(folder, config, {"before": test, **controls})
    _evaluate(folder, config, {"after": test.variant(trained)}, trained)

    before = StoredEvaluation(folder.tests / "before")

    def judged(name: str) -> Comparison:
        return compare_stored(before, StoredEvaluation(folder.tests / name), goal)

    verdict = judged("after")
    proof = Proof(
        **vars(replace(verdict, left_out=[*left_out, *verdict.left_out])),
        controls={name: judged(name) for name in controls if (folder.tests / name / SUMMARY).exists()},
        control_limit=token_limit,
        doubts=list(doubts),
        folder=folder.path,
        model=folder.model,
        report=folder.report,
    )
    write_record(folder.verdict, {k: v for k, v in asdict(proof).items() if not isinstance(v, Path)})
    write_run_card(folder, folder.model, folder.model)
    write_report([folder.path], folder.report, goal)
    return proof


def _evaluate(
    folder: RunFolder, config: EvalConfig, evaluators: Mapping[str, Evaluator], model: Path | None = None
) -> None:
    if not (waiting := [name for name in evaluators if not (folder.tests / name / SUMMARY).exists()]):
        return
    policy = load_policy(config, model)
    for name in waiting:
        try:
            result = evaluators[name].run(policy, folder.tests / name, resumable=True)
        except InputError as error:
            if name in ("before", "after"):
                raise
            log.warning("The control '%s' is left out. %s", name, error)
        else:
            log.info(
                f"Test, {name}: {result.measure} {result.pass_at_1:.1%}, {result.mean_tokens:.1f} tokens"
            )
