"""Giving a run the original model's own answers as its golds, before the learner takes the memory."""

import logging
from dataclasses import replace

from tersely.config.schema import TrainConfig
from tersely.core.errors import InputError
from tersely.core.seeds import derive_seed
from tersely.core.values import Problem, left_out, measure_of
from tersely.evaluation.readiness import advice_on_answers
from tersely.storage.run_folder import RunFolder
from tersely.tasks.selection import ShuffledEpochs
from tersely.trainer.setup.preparation import PreparedRun

log = logging.getLogger(__name__)

_FEWEST_VOTED = 256


def with_own_golds(run: PreparedRun, folder: RunFolder) -> PreparedRun:
    """Hold the votes that training and its evaluations need. Training keeps the problems with a clear one."""
    vote, voted = run.vote, problems_to_vote_on(run)
    evaluated = run.evaluator.problems if run.evaluator and run.evaluator.measure == "agreement" else []
    if not (voted or evaluated):
        return run
    if not folder.exists():  # the votes are then known as a run's, if it is stopped among them
        folder.write_record(run.record)
    voted = vote.fill_in([*voted, *evaluated])[: len(voted)]
    unclear = dict.fromkeys(problem.id for problem in vote.unclear(voted, run.config.vote.majority))
    summary = {"plan": vote.plan, "problems": len(voted), "no_majority": len(unclear)}
    record = run.record | {
        "vote": summary | {"sampled_tokens": vote.tokens([*voted, *evaluated])},
        "left_out": run.record["left_out"]
        + left_out("training", "the original's samples have no clear majority", [*unclear]),
    }
    if not voted:
        return replace(run, record=record)
    clear = [problem for problem in voted if problem.id not in unclear]
    if not clear:
        raise InputError(_no_majority(run, voted))
    log.info(
        f"{len(clear):,} of {len(voted):,} problems have a clear majority. The rest stay out of training."
    )
    return replace(run, problems=clear, record=record)


def problems_to_vote_on(run: PreparedRun) -> list[Problem]:
    """Choose as many problems as the steps can draw. A resume keeps that choice, whatever its steps."""
    config = run.config
    if not (
        isinstance(config, TrainConfig) and config.needs_grades and measure_of(run.problems) == "agreement"
    ):
        return []
    wanted = config.vote.problems or max(_FEWEST_VOTED, config.steps * config.prompts)
    count = min(run.record.get("vote", {}).get("problems", wanted), len(run.problems))
    return ShuffledEpochs(run.problems, derive_seed(config.seed, "vote")).take(count)


def _no_majority(run: PreparedRun, voted: list[Problem]) -> str:
    if 2 * sum(problem.lacks_gold for problem in voted) > len(voted):
        advice = advice_on_answers(run.config.extracts_strictly, "agreement")
        cause = f"Most responses were cut off at eval.max_tokens, or commit to no answer. {advice}"
    else:
        cause = "Its answers differ too much. Lower vote.majority, or for free text use --verifier judge."
    return f"The original has no clear majority on any of {len(voted):,} problems. {cause}"
