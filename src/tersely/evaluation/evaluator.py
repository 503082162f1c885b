"""Sampling a set of problems and writing the result."""

import copy
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from tersely.config.schema import EvalConfig
from tersely.engines.chat_format import ChatFormat
from tersely.engines.chat_models.served_policy import ServedPolicy
from tersely.engines.policy import Policy
from tersely.engines.prompt_room import fitting_problems
from tersely.errors import InputError
from tersely.evaluation.breakdowns import Table
from tersely.evaluation.controls import attempt_under_control
from tersely.evaluation.journal import Journal, open_journal
from tersely.evaluation.statistics import Evaluation, majority_at_k, summarise
from tersely.evaluation.stored import write_evaluation
from tersely.problems.loading import fingerprint
from tersely.runs.files import versions
from tersely.runs.progress import progress_bar
from tersely.seeds import derive_seed
from tersely.types import Group, Problem

log = logging.getLogger(__name__)


class Evaluator:
    """Fixes the problems, the limit and the seeds, so that every model it measures meets the same test."""

    def __init__(self, problems: Sequence[Problem], config: EvalConfig, chat: ChatFormat | None) -> None:
        self._config, self._chat = config, chat
        self.problems = problems[: config.eval.limit]
        self.max_tokens = config.eval.max_tokens
        if chat is None and config.eval.control == "forced":
            raise InputError("A chat server cannot go on with a response. Use --control cut, or drop --url.")
        if chat and (context := chat.context_length):
            room = context - min(self.max_tokens, context // 2)
            self.problems = fitting_problems(self.problems, chat, room, "Lower the token limit to fit more.")
            if (left := chat.room_after(problem.messages for problem in self.problems)) < self.max_tokens:
                self.max_tokens = left
                log.warning("The model's context holds responses of only %d tokens.", left)

    def variant(self, model: Path | None = None, **settings: Any) -> "Evaluator":
        """The same problems and limit, for another model or under other `eval` settings."""
        changes = {
            "model": str(model or self._config.model),
            "eval": self._config.eval.model_copy(update=settings),
        }
        other = copy.copy(self)
        other._config = self._config.model_copy(update=changes)
        return other

    @property
    def longest(self) -> int:
        """The tokens of the longest prompt and response."""
        assert self._chat
        return self.max_tokens + max(len(self._chat.prompt(one.messages).token_ids) for one in self.problems)

    @property
    def plan(self) -> dict[str, Any]:
        """What decides the responses."""
        config = self._config.model_dump(mode="json", include={"model", "seed", "extract", "eval"})
        return {
            "config": config,
            "model_files": _files_of(self._config.model),
            "data_fingerprint": fingerprint(self.problems),
            "data_lines": _digest(problem.id for problem in self.problems),
        }

    def sample(self, policy: Policy | ServedPolicy, journal: Journal | None = None) -> list[Group]:
        groups = journal.finished(self.problems, self.max_tokens) if journal else {}
        waiting = [index for index, problem in enumerate(self.problems) if problem.id not in groups]
        with progress_bar("Evaluating", len(waiting)) as advance:

            def keep(group: Group) -> None:
                groups[group.problem.id] = group
                if journal:
                    journal.add(group)
                advance()

            self._attempt(policy, waiting, self._config.eval.samples, keep)
        return [groups[problem.id] for problem in self.problems]

    def run(self, policy: Policy | ServedPolicy, out: Path, *, resumable: bool = False) -> Evaluation:
        """`resumable` suits a saved model. Weights in training may differ when a step is run again."""
        plan = self.plan
        with open_journal(out, plan, self._config) if resumable else nullcontext() as journal:
            groups = self.sample(policy, journal)
            evaluation = summarise(groups, self._config.eval.difficulty_columns)
            if self._config.eval.parallel:
                evaluation = replace(evaluation, parallel=self._parallel(policy, groups, evaluation))
        if evaluation.no_answer > 0.5 and self._config.extract == "committed":
            log.warning("Most responses commit to no answer. For a small model, use --extract last-number.")
        config = self._config.model_dump(mode="json", include=set(EvalConfig.model_fields))
        write_evaluation(out, evaluation, groups, plan | {"config": config, "versions": versions()})
        return evaluation

    def _attempt(
        self,
        policy: Policy | ServedPolicy,
        places: Sequence[int],
        samples: int,
        on_done: Callable[[Group], object],
    ) -> None:
        settings = self._config.eval.model_copy(update={"samples": samples})
        seeds = [derive_seed(self._config.seed, "eval", place) for place in places]
        problems = [self.problems[place] for place in places]
        attempt_under_control(policy, problems, seeds, self.max_tokens, settings, on_done)

    def _parallel(self, policy: Policy | ServedPolicy, groups: Sequence[Group], result: Evaluation) -> Table:
        """Parallel thinking: the wait for k responses to one problem, and what they are worth."""
        count = min(self._config.eval.parallel, len(groups))
        places = [index * len(groups) // count for index in range(count)]
        table = []
        with progress_bar("Timing", len(result.pass_at_k) * count) as advance:
            for k, share in result.pass_at_k.items():
                start = time.perf_counter()
                for place in places:
                    self._attempt(policy, [place], k, advance)
                seconds = (time.perf_counter() - start) / count
                table.append(
                    {"k": k, "seconds": seconds, "pass_at_k": share, "majority": majority_at_k(groups, k)}
                )
        return table


def _files_of(model: str) -> str:
    """Tells a model's folder from the same folder after more training."""
    files = sorted(path for path in Path(model).glob("*") if path.is_file())
    return _digest(path.stat().st_mtime_ns for path in files)


def _digest(values: Iterable[int | str]) -> str:
    return f"{derive_seed(*values):x}"
