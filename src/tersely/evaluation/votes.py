"""Finding the original model's own answers: by a vote among its samples, or in an earlier evaluation."""

import json
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol

from tersely.config.schema import EvalConfig, EvalSettings, VoteSettings
from tersely.core.errors import InputError, first_few
from tersely.core.progress import progress_bar
from tersely.core.seeds import derive_seed
from tersely.core.values import Group, Problem
from tersely.evaluation.journal import plan_of
from tersely.evaluation.stored import SUMMARY, StoredEvaluation
from tersely.inference.settings import Sampling
from tersely.models.chat_format import ChatFormat
from tersely.rollout.grader import Grader
from tersely.rollout.grading import Response, UngradedGroup, grade_group
from tersely.rollout.policy import Policy, Task
from tersely.storage.files import whole_lines
from tersely.storage.migrations import FORMAT_VERSION
from tersely.storage.run_folder import RunFolder
from tersely.tasks.keys import ProblemKey, digest

log = logging.getLogger(__name__)

_USUAL_SAMPLES = 8


@dataclass(frozen=True)
class Tally:
    """The commonest answer among `samples` responses, which took `tokens` in all.

    The `gold` has `votes` of them and the next answer `runner_up`. It is empty if no response had an answer.
    """

    gold: str
    votes: int
    runner_up: int
    samples: int
    tokens: int

    def is_clear(self, majority: float) -> bool:
        return self.votes > max(self.runner_up, majority * self.samples)


def count_votes(grader: Grader, group: Group) -> tuple[Tally, bool]:
    """Tally responses that had no gold, and tell whether the verifier gave a verdict each time.

    Each answer is tried as the gold in turn, so two queries that return the same rows vote together. A tie
    goes to the earlier answer, which is a fair pick among independent samples.
    """
    waiting = [rollout for rollout in group.rollouts if rollout.grade.answer]
    camps: list[tuple[str, int]] = []
    sound = True
    while waiting:
        gold = waiting[0].grade.answer or ""
        responses = [Response(rollout.token_ids, rollout.text) for rollout in waiting]
        trial = UngradedGroup.like(replace(group, problem=replace(group.problem, gold=gold)), responses)
        first, *others = graded = grade_group(grader, trial).rollouts
        sound &= not any(rollout.grade.failed for rollout in graded)
        if first.correct:  # an answer that fails against itself, such as a broken query, gets no vote
            camps.append((gold, sum(rollout.correct for rollout in graded)))
        waiting = [
            own for own, now in zip(waiting[1:], others, strict=True) if not (first.correct and now.correct)
        ]
    (gold, votes), (_, runner_up), *_ = [*sorted(camps, key=lambda camp: -camp[1]), ("", 0), ("", 0)]
    return Tally(gold, votes, runner_up, len(group.rollouts), sum(r.tokens for r in group.rollouts)), sound


class Golds(Protocol):
    """Gives problems the original's answers as their golds."""

    def fill_in(self, problems: Sequence[Problem]) -> list[Problem]: ...

    def unclear(self, problems: Sequence[Problem], majority: float) -> list[Problem] | None:
        """List the problems whose gold had no clear majority, if that is known."""


class Vote:
    """Samples each prompt from the original, once, and adds its tally to `file` as soon as it is counted.

    Each line names the `plan` that it was sampled under. Lines of another plan are kept, and not used.
    """

    def __init__(
        self,
        config: EvalConfig,
        chat: ChatFormat | None,
        open_original: Callable[[], Policy],
        file: Path | None = None,
        plan: str | None = None,
    ) -> None:
        # Free text has no majority, and at temperature 0 all samples are alike.
        usual = 1 if config.verifier.name == "judge" or not config.eval.temperature else _USUAL_SAMPLES
        drawing = config.eval.model_dump(include={*Sampling.model_fields, "max_tokens"})
        self._settings = EvalSettings(**drawing, samples=config.vote.samples or usual)
        self._stored_plan = plan
        self._config, self._chat, self._open_original, self._file = config, chat, open_original, file
        self._tallies: dict[str, Tally] = {}
        self._turn = threading.Lock()

    @cached_property
    def plan(self) -> str:
        if self._stored_plan:
            return self._stored_plan
        undated = self._config.prompt.model_copy(update={"date": None})  # a vote still serves on the next day
        deciding = {"eval": self._settings, "gold": "self", "vote": VoteSettings(), "prompt": undated}
        plan = plan_of(self._config.model_copy(update=deciding))
        del plan["config"]["model"]  # it is known by its content, wherever it lies
        return digest(json.dumps(plan, sort_keys=True))

    @property
    def samples(self) -> int:
        return self._settings.samples

    def fill_in(self, problems: Sequence[Problem]) -> list[Problem]:
        """Give each problem its commonest answer. The original is loaded only if a tally is missing."""
        if self._missing(problems):
            self._read()
        if missing := self._missing(problems):
            self._sample(missing)
        return [replace(problem, gold=self._tallies[_key(problem)].gold) for problem in problems]

    def unclear(self, problems: Sequence[Problem], majority: float) -> list[Problem]:
        return [problem for problem in problems if not self._tallies[_key(problem)].is_clear(majority)]

    def tokens(self, problems: Sequence[Problem]) -> int:
        return sum(self._tallies[key].tokens for key in {*map(_key, problems)})

    def _missing(self, problems: Sequence[Problem]) -> dict[str, Problem]:
        return {key: problem for problem in problems if (key := _key(problem)) not in self._tallies}

    def _sample(self, problems: dict[str, Problem]) -> None:
        log.info(f"Taking golds from the original: {len(problems):,} prompts x {self.samples} samples.")
        tasks = [
            Task(
                problem, derive_seed(self._config.seed, "vote", key), self.samples, self._token_limit(problem)
            )
            for key, problem in problems.items()
        ]
        policy = self._open_original()
        with progress_bar("Voting", len(tasks)) as advance:

            def count(group: Group) -> None:
                tally, sound = count_votes(policy.grader, group)
                self._tallies[_key(group.problem)] = tally
                if sound:  # otherwise a resume counts it again
                    self._write(group.problem, tally)
                advance()

            policy.sample(tasks, self._settings, count)

    def _token_limit(self, problem: Problem) -> int:
        most = self._settings.token_limit
        return min(most, self._chat.room_after(problem.messages, problem.tools)) if self._chat else most

    def _read(self) -> None:
        for line in whole_lines(self._file) if self._file else ():
            with suppress(ValueError, KeyError, TypeError):  # a damaged line is only counted again
                row = json.loads(line)
                if row["plan"] == self.plan:
                    self._tallies[row["prompt"]] = Tally(
                        **{name: row[name] for name in Tally.__annotations__}
                    )

    def _write(self, problem: Problem, tally: Tally) -> None:
        if self._file:
            about = {"format_version": FORMAT_VERSION, "plan": self.plan, "prompt": _key(problem)}
            with self._turn, self._file.open("a", encoding="utf-8", newline="\n") as file:
                file.write(json.dumps({"id": problem.id, **asdict(tally), **about}) + "\n")


class EarlierGolds:
    """Takes the golds of an earlier evaluation, or of a run's test, so that another model meets the same."""

    def __init__(self, folder: Path, config: EvalConfig) -> None:
        run = RunFolder(folder)
        inside = (run.tests / "before", run.evaluation(0))
        stored = StoredEvaluation(next((path for path in inside if (path / SUMMARY).exists()), folder))
        if stored.result.measure != "agreement":
            raise InputError(f"'{folder}' took its golds from the data. Leave out --gold to do the same.")
        if (name := stored.verifier["name"]) != config.verifier.name:
            raise InputError(
                f"The golds in '{folder}' are for the verifier '{name}'. Give that as --verifier."
            )
        self._folder = folder
        self._golds = {ProblemKey.stored_in(rows[0]).prompt: rows[0]["gold"] for rows in stored.groups()}

    def fill_in(self, problems: Sequence[Problem]) -> list[Problem]:
        if missing := [p.id for p in problems if ProblemKey.of(p).prompt not in self._golds]:
            raise InputError(
                f"'{self._folder}' has no gold for {len(missing):,} of the problems (lines "
                f"{first_few(missing)}). Give the --data and --limit that it was evaluated with."
            )
        return [replace(p, gold=self._golds[ProblemKey.of(p).prompt]) for p in problems]

    def unclear(self, problems: Sequence[Problem], majority: float) -> None:
        return None


def _key(problem: Problem) -> str:
    return digest(*ProblemKey.of(problem).prompt)
