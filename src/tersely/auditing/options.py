"""Trying the ways to shorten a model that need no training, on a sample of the logs."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean, median

from tersely.auditing.advice import GOAL
from tersely.auditing.ledger import TASK_COLUMN
from tersely.auditing.result import Audit, Option
from tersely.chat.thinking import format_in
from tersely.config.schema import EvalConfig
from tersely.core.errors import InputError, ServiceError
from tersely.core.progress import without_messages
from tersely.core.values import Control
from tersely.evaluation import intervals
from tersely.evaluation.evaluator import open_policy
from tersely.evaluation.sets import evaluate_each
from tersely.evaluation.stored import Key, StoredEvaluation
from tersely.storage.records import ResponseRow
from tersely.verdict.comparison import describe_control
from tersely.verdict.pairing import on_equal_terms, pair
from tersely.verdict.slices import judge_slice

log = logging.getLogger(__name__)

_OPTIONS: tuple[Control, ...] = ("off", "brief", "low", "budget")


def try_options(audit: Audit, config: EvalConfig, out: Path) -> dict[str, tuple[float, float]]:
    """Evaluate the plain model and each option into `out`, and add what they did to the audit.

    Returns:
        For each task in the sample, the plain model's mean tokens, and the thinking among them.
    """
    evaluate = partial(evaluate_each, resume=True, policy=cache(partial(open_policy, config)))
    log.info("Trying the model as it is.")
    evaluate({out / "plain": config})
    plain = StoredEvaluation(out / "plain")
    audit.measure, members = plain.result.measure, defaultdict[str, list[Key]](list)
    for key, columns in plain.columns.items():
        members[str(columns[TASK_COLUMN])].append(key)
    thinking = {key: [*map(_thinking_tokens, rows)] for key, rows in plain.keyed_groups()}
    budget = int(median([tokens for own in thinking.values() for tokens in own if tokens] or [0]) / 2)
    for name in _OPTIONS:
        if name == "budget" and not budget:
            audit.skipped[name] = "The model shows no thinking to hold to a budget."
            continue
        settings = config.eval.model_copy(
            update={"control": name, "control_limit": budget if name == "budget" else None}
        )
        gold = str(plain.folder) if audit.measure == "agreement" else "data"
        log.info(f"Trying the model {describe_control(name, budget)}.")
        try:
            with without_messages():  # those about the data would come again
                evaluate({out / name: config.model_copy(update={"eval": settings, "gold": gold})})
        except (InputError, ServiceError) as error:
            audit.skipped[name] = str(error).partition(". ")[0].rstrip(".") + "."
            continue
        both = on_equal_terms(plain, StoredEvaluation(out / name))
        audit.options.append(_option(name, budget, *both, [*plain.keys]))
        for task in audit.tasks:
            task.options += [_option(name, budget, *both, members[task.name])] if task.name in members else []
    return {
        name: (
            fmean(one.tokens for key in keys for one in plain.responses[key]),
            fmean(tokens for key in keys for tokens in thinking[key]),
        )
        for name, keys in members.items()
    }


def _option(
    name: str, budget: int, plain: StoredEvaluation, tried: StoredEvaluation, keys: Sequence[Key]
) -> Option:
    outcomes = pair(plain, tried, keys)
    change = judge_slice("option", name, outcomes, GOAL, among=1)
    return Option(
        name=name,
        description=describe_control(name, budget),
        problems=change.problems,
        accuracy_before=change.accuracy_before,
        accuracy_after=change.accuracy_after,
        accuracy_change_ci=change.accuracy_change_ci,
        token_cut=change.token_cut,
        token_cut_ci=intervals.token_cut(outcomes[0].tokens, outcomes[1].tokens).interval,
        status=change.status,
    )


def _thinking_tokens(row: ResponseRow) -> float:
    """Give a response's thinking, by its share of the text if the server did not count it."""
    if (counted := row.get("thinking_tokens")) is not None:
        return counted
    reply = format_in(row["response"]).reply(row["response"]) or ""
    return row["tokens"] * (1 - len(reply) / (len(row["response"]) or 1))
