"""The other tasks that a shortened model must not lose, each with its own verifier."""

from dataclasses import replace
from pathlib import Path

from tersely.config.schema import EvalConfig, GuardSettings, ShortenConfig
from tersely.core.errors import InputError
from tersely.data.loading import fitting_verifier
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.evaluation.problem_sets import load_set
from tersely.evaluation.votes import Vote
from tersely.models.chat_format import ChatFormat
from tersely.rollout.chat_models import check_chat_model


def open_guard(guard: GuardSettings, config: ShortenConfig, chat: ChatFormat, votes: Path) -> Evaluator:
    """Read a guard's data, before training. It is sampled as the test is, without the task's prompts."""
    try:
        own = _config_of(guard, config)
        found = load_set(own.data, own, "eval", golds_optional=True, most=own.eval.limit)
        for judge in own.verifier.chat_models():
            check_chat_model(judge)
        chat = replace(chat, settings=own.prompt)
        return Evaluator(found.problems, own, chat, golds=Vote(own, chat, lambda: load_policy(own), votes))
    except InputError as error:
        raise InputError(f"In --guard-data (which takes a verifier as NAME=DATA): {error}") from error


def _config_of(guard: GuardSettings, config: ShortenConfig) -> EvalConfig:
    shared = config.model_dump(include={"model", "profile", "seed", "extract", "vote", "hardware", "sampler"})
    return EvalConfig.parse(
        shared
        | {
            "data": guard.data,
            "columns": guard.columns,
            "verifier": guard.verifier or fitting_verifier(guard.data, guard.columns),
            "prompt": config.prompt.model_copy(update={"system": None, "instruction": None}),
            "eval": config.eval.model_copy(
                update={"limit": guard.limit or config.split.test_limit, "parallel": 0}
            ),
        }
    )
