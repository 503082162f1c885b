"""Sampling a set of problems and writing the result."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path

from tersely.config.schema import EvalConfig
from tersely.engines.chat_format import ChatFormat
from tersely.engines.chat_models.served_policy import ServedPolicy
from tersely.engines.policy import Policy, fitting_problems
from tersely.evaluation.statistics import Evaluation, summarise
from tersely.problems.loading import fingerprint
from tersely.runs.files import json_line, read_record, versions, whole_folder, write_record
from tersely.runs.progress import progress_bar
from tersely.seeds import derive_seed
from tersely.types import Group, Problem, response_row

log = logging.getLogger(__name__)


class Evaluator:
    """Fixes the problems, the limit and the seeds, so that every model it measures meets the same test."""

    def __init__(self, problems: Sequence[Problem], config: EvalConfig, chat: ChatFormat | None) -> None:
        self._config = config
        self._problems = problems[: config.eval.limit]
        self._max_tokens = config.eval.max_tokens
        if chat and (context := chat.context_length):
            room = context - min(self._max_tokens, context // 2)
            self._problems = fitting_problems(
                self._problems, chat, room, "Lower the token limit to fit more."
            )
            longest = max(len(chat.prompt(problem.messages).token_ids) for problem in self._problems)
            if context - longest < self._max_tokens:
                self._max_tokens = context - longest
                log.warning("The model's context holds responses of only %d tokens.", self._max_tokens)

    def sample(self, policy: Policy | ServedPolicy) -> list[Group]:
        settings = self._config.eval
        seeds = [derive_seed(self._config.seed, "eval", index) for index in range(len(self._problems))]
        with progress_bar("Evaluating", len(self._problems) * settings.samples) as advance:
            return policy.attempt(
                self._problems, seeds, settings.samples, self._max_tokens, settings, advance
            )

    def run(self, policy: Policy | ServedPolicy, out: Path) -> Evaluation:
        groups = self.sample(policy)
        evaluation = summarise(groups)
        if evaluation.no_answer > 0.5 and self._config.extract == "committed":
            log.warning("Most responses commit to no answer. For a small model, use --extract last-number.")

        rows = (
            {**response_row(group.problem, rollout), "sample": sample}
            for group in groups
            for sample, rollout in enumerate(group.rollouts)
        )
        record = asdict(evaluation) | {
            "config": self._config.model_dump(mode="json", include=set(EvalConfig.model_fields)),
            "data_fingerprint": fingerprint(self._problems),
            "versions": versions(),
        }
        with whole_folder(out) as draft:
            with (draft / "samples.jsonl").open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(map(json_line, rows))
            write_record(draft / "summary.json", record)
        return evaluation


def read_evaluation(folder: Path) -> Evaluation:
    record = read_record(folder / "summary.json")
    record["pass_at_k"] = {int(k): share for k, share in record["pass_at_k"].items()}
    return Evaluation(**{field.name: record[field.name] for field in fields(Evaluation)})
