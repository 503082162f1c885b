"""Evaluating one model on one or more sets, each into a folder of its own."""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tersely.config.schema import EvalConfig
from tersely.data.loading import load_problems
from tersely.evaluation.evaluator import Evaluator, open_policy
from tersely.evaluation.journal import check_same_plan, holds_only_a_journal
from tersely.evaluation.statistics import Evaluation
from tersely.evaluation.stored import SUMMARY, StoredEvaluation
from tersely.models.chat_format import ChatFormat
from tersely.storage.files import check_unused

log = logging.getLogger(__name__)


def evaluate_each(configs: Mapping[Path, EvalConfig], *, resume: bool) -> dict[Path, Evaluation]:
    """Read and check every set before the model loads, and load it once. Only `data` may differ."""
    finished = {out: StoredEvaluation(out) for out in configs if resume and (out / SUMMARY).exists()}
    for out in configs:
        if out not in finished and not holds_only_a_journal(out):
            check_unused(out)
    problems = {out: load_problems(c.data, c.columns, purpose="eval") for out, c in configs.items()}
    shared = next(iter(configs.values()))
    chat = None if shared.endpoint.url else ChatFormat.load(shared.model)
    evaluators = {out: Evaluator(problems[out], config, chat) for out, config in configs.items()}
    for out, stored in finished.items():
        check_same_plan(out, stored.record, evaluators[out].plan, configs[out])

    policy = cache(lambda: open_policy(shared))
    results = {}
    for out, evaluator in evaluators.items():
        if len(configs) > 1:
            log.info("%s: %s problems", out.name, f"{len(evaluator.problems):,}")
        results[out] = (
            finished[out].result if out in finished else evaluator.run(policy(), out, resumable=True)
        )
    return results
