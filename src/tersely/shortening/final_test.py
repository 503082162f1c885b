"""The end of `shorten` and `demo`: test the saved model beside the original and its controls."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tersely.config.schema import Goal, Price
from tersely.core.errors import InputError
from tersely.core.values import Control
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.evaluation.stored import LATENCY, SUMMARY, StoredEvaluation
from tersely.reporting.page import write_report
from tersely.shortening.latency import measure_latency
from tersely.storage.files import write_record
from tersely.storage.run_folder import RunFolder
from tersely.trainer.saving import write_run_card
from tersely.verdict.judging import compare_stored
from tersely.verdict.proof import Proof
from tersely.verdict.runs import EvaluatedModel
from tersely.verdict.savings import savings_of

log = logging.getLogger(__name__)

_MADE_FROM = ("model", "data_fingerprint")
_NOT_STORED = (
    "folder",
    "model",
    "report",
    "worth",
)  # paths move, and times and prices are no part of a verdict


def final_test(
    folder: RunFolder,
    test: Evaluator,
    goal: Goal,
    token_limit: int,
    early_doubts: Sequence[str] = (),
    left_out: Sequence[dict[str, Any]] = (),
    guards: Sequence[Evaluator] = (),
    price: Price = Price(),  # noqa: B008 - it is frozen
) -> Proof:
    """Test the run's saved model beside the original and its controls, and write the verdict and the report.

    `left_out` lists what training did not see. The `early_doubts`, from before training, may explain a miss.
    """
    for evaluator in (test, *guards):
        evaluator.find_golds()  # before a second model takes the memory
    token_limit, trained = min(token_limit, test.max_tokens), folder.model.resolve()
    kinds: dict[Control, int | None] = {"off": None} if test.has_thinking_switch else {}
    kinds |= {"brief": None, "cut": token_limit, "forced": token_limit}
    controls = {
        folder.tests / kind: test.variant(control=kind, control_limit=tokens, samples=1, parallel=0)
        for kind, tokens in kinds.items()
    }
    sides = {"before": None, "after": trained}
    # Times compare only if one machine took both, so an inherited or a lone one is taken again.
    timings = [folder.tests / side / LATENCY for side in sides]
    if not all(file.exists() for file in timings):
        for file in timings:
            file.unlink(missing_ok=True)
    for side, model in sides.items():
        others = {folder.guard(number, side): guard.variant(model) for number, guard in enumerate(guards)}
        _evaluate({folder.tests / side: test.variant(model)} | ({} if model else controls) | others, model)

    tested = EvaluatedModel.open(folder.path)
    assert tested.original
    verdict = tested.against(tested.original, goal)
    noted = [f"Noted before training: {doubt}" for doubt in early_doubts if verdict.verdict != "pass"]
    verdict = replace(verdict, left_out=[*left_out, *verdict.left_out], doubts=[*verdict.doubts, *noted])
    saved = verdict.tokens_before - verdict.tokens_after
    proof = Proof(
        **vars(verdict),
        controls={
            out.name: compare_stored(tested.original, StoredEvaluation(out), goal)
            for out in controls
            if (out / SUMMARY).exists()
        },
        control_limit=token_limit,
        worth=savings_of(tested.original, tested.evaluation, saved, price, folder),
        folder=folder.path,
        model=folder.model,
        report=folder.report,
    )
    write_record(
        folder.verdict, {key: value for key, value in asdict(proof).items() if key not in _NOT_STORED}
    )
    folder.mark_finished()
    write_run_card(folder, folder.model, folder.model)
    write_report([folder.path], folder.report, goal, price)
    return proof


def _evaluate(evaluators: Mapping[Path, Evaluator], model: Path | None) -> None:
    """Make each evaluation of one model that is missing or is of something else, and time the first."""
    for out, evaluator in evaluators.items():
        if (out / SUMMARY).exists():
            stored, plan = StoredEvaluation(out), evaluator.plan
            # An earlier release did not record the model, and its run's own checks have to do.
            if "model" not in stored.record or all(stored.record[key] == plan[key] for key in _MADE_FROM):
                evaluator.grade_again(stored)
            else:
                shutil.rmtree(out)
    waiting = [out for out in evaluators if not (out / SUMMARY).exists()]
    main, test = next(iter(evaluators.items()))
    if not waiting and (main / LATENCY).exists():
        return
    policy = load_policy(test.config, model)
    for out in waiting:
        evaluator = evaluators[out]
        same_task = evaluator.config.verifier is test.config.verifier
        try:
            result = evaluator.run(policy if same_task else evaluator.adopt(policy), out, resumable=True)
        except InputError as error:
            if not evaluator.config.eval.control:
                raise
            log.warning("The control '%s' is left out. %s", out.name, error)
            continue
        log.info(
            f"Test, {out.name}: {result.measure} {result.pass_at_1:.1%}, {result.mean_tokens:.1f} tokens"
        )
    if not (main / LATENCY).exists():
        measure_latency(test, policy, StoredEvaluation(main))
