"""Evaluating one model on one or more sets, each into a folder of its own."""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from tersely.config.schema import EvalConfig
from tersely.evaluation.agreement.vote import EarlierGolds, Vote
from tersely.evaluation.evaluator import Evaluator, open_policy
from tersely.evaluation.journal import VOTES, check_same_plan, holds_only_a_journal
from tersely.evaluation.problem_sets import load_set
from tersely.evaluation.statistics import Evaluation
from tersely.evaluation.stored import SUMMARY, StoredEvaluation
from tersely.models.chat_format import ChatFormat
from tersely.rollout.chat_models import check_chat_model
from tersely.storage.files import check_unused

log = logging.getLogger(__name__)


def evaluate_each(configs: Mapping[Path, EvalConfig], *, resume: bool) -> dict[Path, Evaluation]:
    """Read and check every set before the model loads, and load it once. Only `data` may differ."""
    finished = {out: StoredEvaluation(out) for out in configs if resume and (out / SUMMARY).exists()}
    for out in configs:
        if out not in finished and not holds_only_a_journal(out):
            check_unused(out)
    sets = {
        out: load_set(c.data, c, "eval", golds_optional=True, most=c.eval.limit) for out, c in configs.items()
    }
    shared = next(iter(configs.values()))
    chat = None if shared.endpoint.url else ChatFormat.load(shared.model, shared.prompt)
    if chat:
        chat.warn_of_unused_variables()
    for judge in shared.verifier.chat_models():
        check_chat_model(judge)
    policy = cache(lambda: open_policy(shared))
    earlier = None if shared.gold in ("data", "self") else EarlierGolds(Path(shared.gold), shared)
    evaluators = {}
    for out, config in configs.items():
        golds = earlier or Vote(config, chat, policy, out / VOTES)
        evaluators[out] = Evaluator(sets[out].problems, config, chat, sets[out].left_out, golds=golds)
        if earlier:  # a missing one is found before the model loads
            evaluators[out].find_golds()
    for out, stored in finished.items():
        check_same_plan(out, stored.record, evaluators[out].plan, configs[out])

    results = {}
    for out, evaluator in evaluators.items():
        if len(configs) > 1:
            log.info("%s: %s problems", out.name, f"{len(evaluator.problems):,}")
        results[out] = (
            finished[out].result if out in finished else evaluator.run(policy(), out, resumable=True)
        )
    return results
