"""The end of `shorten` and `demo`: test the saved model beside the original and its controls."""

import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from tersely.config.schema import Goal, Price
from tersely.core.errors import InputError
from tersely.core.values import Control, LeftOut
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.evaluation.stored import LATENCY, SUMMARY, StoredEvaluation
from tersely.inference.sampler import Request
from tersely.reporting.page import write_report
from tersely.rollout.policy import TokenPolicy
from tersely.rollout.requests import prompt_of
from tersely.storage.files import write_record
from tersely.storage.records import Latency
from tersely.storage.run_folder import RunFolder
from tersely.trainer.saving import write_run_card
from tersely.verdict.judging import compare_stored
from tersely.verdict.proof import Proof, RunVerdict
from tersely.verdict.runs import EvaluatedModel
from tersely.verdict.savings import percentiles, savings_of

log = logging.getLogger(__name__)


def final_test(
    folder: RunFolder,
    test: Evaluator,
    goal: Goal,
    token_limit: int,
    early_doubts: Sequence[str] = (),
    left_out: Sequence[LeftOut] = (),
    guards: Sequence[Evaluator] = (),
    price: Price = Price(),  # noqa: B008 - it is frozen
) -> Proof:
    """Test the run's saved model beside the original and its controls, and write the verdict and the report.

    `left_out` lists what training did not see. The `early_doubts`, from before training, may explain a miss.
    """
    for evaluator in (test, *guards):
        evaluator.find_golds()  # before a second model takes the memory
    token_limit = min(token_limit, test.max_tokens)
    kinds: dict[Control, int | None] = {"off": None} if test.has_thinking_switch else {}
    kinds |= {"brief": None, "cut": token_limit, "forced": token_limit}
    controls = {
        folder.tests / kind: test.changed(control=kind, control_limit=tokens, samples=1, parallel=0)
        for kind, tokens in kinds.items()
    }
    sides = {"before": None, "after": folder.model.resolve()}
    # Times compare only if one machine took both, so an inherited or a lone one is taken again.
    timings = [folder.tests / side / LATENCY for side in sides]
    if not all(file.exists() for file in timings):
        for file in timings:
            file.unlink(missing_ok=True)
    for side, model in sides.items():
        others = {folder.guard(number, side): guard.changed(model) for number, guard in enumerate(guards)}
        _evaluate({folder.tests / side: test.changed(model)} | ({} if model else controls) | others, model)

    tested = EvaluatedModel.open(folder.path)
    assert tested.original
    result = tested.against(tested.original, goal)
    noted = [f"Noted before training: {doubt}" for doubt in early_doubts if result.verdict != "pass"]
    result = replace(result, left_out=[*left_out, *result.left_out], doubts=[*result.doubts, *noted])
    made = [out for out in controls if (out / SUMMARY).exists()]
    controlled = {out.name: compare_stored(tested.original, StoredEvaluation(out), goal) for out in made}
    verdict = RunVerdict(**vars(result), controls=controlled, control_limit=token_limit)
    write_record(folder.verdict, verdict)
    folder.mark_finished()
    write_run_card(folder, folder.model, folder.model)
    write_report([folder.path], folder.report, goal, price)
    saved = result.tokens_before - result.tokens_after
    savings = savings_of(tested.original, tested.evaluation, saved, price, folder)
    return Proof(**vars(verdict), worth=savings, folder=folder.path, model=folder.model, report=folder.report)


def _evaluate(evaluators: Mapping[Path, Evaluator], model: Path | None) -> None:
    """Make each evaluation of one model that is missing or is of something else, and time the first."""
    main, test = next(iter(evaluators.items()))
    policy = cache(partial(load_policy, test.config, model))
    for out, evaluator in evaluators.items():
        if (out / SUMMARY).exists():
            stored, wanted = StoredEvaluation(out), evaluator.record()
            made_of = stored.record.model, stored.record.data_fingerprint
            if not stored.record.model or made_of == (wanted.model, wanted.data_fingerprint):
                evaluator.grade_again(stored)
                continue
            shutil.rmtree(out)
        try:
            result = evaluator.run(policy(), out)
        except InputError as error:
            if not evaluator.config.eval.control:
                raise
            log.warning("The control '%s' is left out. %s", out.name, error)
            continue
        log.info(f"Test, {out.name}: {result.headline}")
    if not (main / LATENCY).exists():
        _measure_latency(test, policy(), StoredEvaluation(main))


def _measure_latency(test: Evaluator, policy: TokenPolicy, stored: StoredEvaluation) -> None:
    """Time a response of the median length and one of the 95th percentile, each alone on the device.

    Each is sampled again from its seed. If rounding ends it early, its time is scaled to that length.
    """
    lengths, requests, seconds = [rows[0]["tokens"] for rows in stored.groups()], test.requests(), []
    for wanted in percentiles(stored):
        _, asked = min(
            zip(lengths, requests, strict=True), key=lambda one: (one[0] < wanted, abs(one[0] - wanted))
        )
        request = Request(prompt_of(policy.chat, asked.problem).token_ids, 1, wanted, asked.seed)
        start = time.perf_counter()
        ((completion,),) = policy.sampler.generate([request], test.config.eval)
        seconds.append((time.perf_counter() - start) * wanted / len(completion.token_ids))
    write_record(stored.folder / LATENCY, Latency(tuple(seconds)))
