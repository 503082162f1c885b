"""Sampling a set of problems and writing the result."""

import copy
import datetime
import gc
import logging
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tersely.config.schema import EvalConfig
from tersely.core.errors import InputError
from tersely.core.progress import progress_bar
from tersely.core.seeds import derive_seed
from tersely.core.values import Group, Problem, Rollout, measure_of, solve_rate
from tersely.data.loading import fingerprint
from tersely.evaluation.controls import sample_under_control
from tersely.evaluation.journal import Journal, open_journal, plan_of
from tersely.evaluation.problem_sets import open_grader
from tersely.evaluation.readiness import advice_on_answers
from tersely.evaluation.statistics import Evaluation, Table, majority_at_k, summarise
from tersely.evaluation.stored import StoredEvaluation, group_of, write_evaluation
from tersely.evaluation.votes import Golds
from tersely.hardware.device import Hardware
from tersely.inference.paths import open_saved_model
from tersely.inference.server_backend import ServerBackend
from tersely.inference.vllm.managed import ManagedServer
from tersely.inference.vllm.sampler import VllmSampler
from tersely.inference.vllm.server import Server
from tersely.inference.vllm.weight_sync import FixedModel
from tersely.models.chat_format import ChatFormat
from tersely.models.saved.identity import downloaded
from tersely.models.template import without_thinking
from tersely.rollout.grading import OnGraded, Response, UngradedGroup, grade_groups
from tersely.rollout.policy import NO_SWITCH, Policy, Task, TokenPolicy
from tersely.rollout.prompt_length import fitting_problems
from tersely.rollout.served_policy import ServedPolicy
from tersely.storage.files import versions, whole_folder
from tersely.storage.provenance import Provenance
from tersely.tasks.keys import ProblemKey, marks_of

log = logging.getLogger(__name__)

_LEAST_ROOM = 1024  # where no token limit is set, a prompt must leave so many tokens for its response


class Evaluator:
    """Fixes the problems, the token limit and the seeds, so that every model meets the same test.

    `left_out` lists the rows that are missing from it, and it is called `part` there. Problems that take
    the original's answers as their golds get them from `golds`.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        config: EvalConfig,
        chat: ChatFormat | None,
        left_out: Sequence[dict[str, Any]] = (),
        part: str = "the test",
        golds: Golds | None = None,
    ) -> None:
        self.config, self._chat, self._golds = config, chat, golds
        self.measure = measure_of(problems)
        self.left_out = list(left_out)
        self.problems = problems[: config.eval.limit]
        self.max_tokens = config.eval.token_limit
        if chat is None and config.eval.control == "forced":
            raise InputError("A chat server cannot go on with a response. Use --control cut, or drop --url.")
        if chat is None and (opened := [problem.id for problem in self.problems if problem.opening]):
            raise InputError(
                f"The prompt on line {opened[0]} ends with an assistant's opening words, and a chat server "
                "may not go on from them. Take them out, or drop --url."
            )
        if chat and (context := chat.context_length):
            least = min(config.eval.max_tokens or _LEAST_ROOM, context // 2)
            fix = "Lower the token limit to fit more."
            self.problems, overlong = fitting_problems(self.problems, chat, context - least, fix, part)
            self.left_out += overlong
            rooms = [chat.room_after(one.messages, one.tools) for one in self.problems]
            if min(rooms) < (config.eval.max_tokens or 0):
                log.warning("The model's context holds responses of only %d tokens.", min(rooms))
            self.max_tokens = min(self.max_tokens, max(rooms))
        if chat and config.eval.control == "off" and not self.has_thinking_switch:
            raise InputError(NO_SWITCH)

    @property
    def has_thinking_switch(self) -> bool:
        first = self.problems[0]
        return bool(self._chat and without_thinking(self._chat, first.messages, first.tools))

    def variant(self, model: Path | None = None, **settings: Any) -> "Evaluator":
        """Keep the problems and the token limit, for another model or under other `eval` settings."""
        changes = {
            "model": str(model or self.config.model),
            "eval": self.config.eval.model_copy(update=settings),
        }
        other = copy.copy(self)
        other.config = self.config.model_copy(update=changes)
        return other

    def first(self, count: int) -> "Evaluator":
        other = copy.copy(self)
        other.problems = self.problems[:count]
        return other

    def adopt(self, policy: TokenPolicy) -> TokenPolicy:
        """Give a policy that was opened for another task this one's prompts and verifier."""
        return TokenPolicy(
            replace(policy.chat, settings=self.config.prompt), policy.sampler, open_grader(self.config)
        )

    def seed_of(self, place: int) -> int:
        return derive_seed(self.config.seed, "eval", place)

    @property
    def longest(self) -> int:
        """The tokens of the longest prompt and response."""
        assert self._chat
        prompt = max(len(self._chat.prompt(one.messages, one.tools).token_ids) for one in self.problems)
        return min(prompt + self.max_tokens, self._chat.context_length or sys.maxsize)

    @property
    def plan(self) -> dict[str, Any]:
        """Everything that decides the responses, which a resumed evaluation must share."""
        lines = f"{derive_seed(*(problem.id for problem in self.problems)):x}"
        return plan_of(self.config) | {"data_fingerprint": fingerprint(self.problems), "data_lines": lines}

    def find_golds(self) -> int | None:
        """Give the problems the original's answers, if they take those, and count the unclear votes."""
        if self.measure == "accuracy":
            return None
        assert self._golds
        self.problems = self._golds.fill_in(self.problems)
        unclear = self._golds.unclear(self.problems, self.config.vote.majority)
        return None if unclear is None else len(unclear)

    def sample(self, policy: Policy, journal: Journal | None = None) -> list[Group]:
        """Sample every problem that the journal lacks. They must have their golds."""
        groups = journal.finished(self.problems, self.max_tokens) if journal else {}
        waiting = [index for index, problem in enumerate(self.problems) if problem.id not in groups]
        with progress_bar("Evaluating", len(waiting)) as advance:

            def keep(group: Group) -> None:
                groups[group.problem.id] = group
                if journal:
                    journal.add(group)
                advance()

            self._sample(policy, waiting, self.config.eval.samples, keep)
        return [groups[problem.id] for problem in self.problems]

    def run(self, policy: Policy, out: Path, *, resumable: bool = False, at: str = "") -> Evaluation:
        """Sample, summarise, and write the evaluation to `out`.

        Only a saved model is `resumable`, since weights in training may differ when a step is run again.
        Those are known by the point of training that they are `at`.
        """
        plan = self.plan | ({"model": {"training": at}} if at else {})
        if resumable:
            with open_journal(out, plan, self.config) as journal:
                return self._run(policy, out, plan, journal)
        with whole_folder(out) as draft:
            return self._run(policy, draft, plan, None)

    def _run(self, policy: Policy, out: Path, plan: dict[str, Any], journal: Journal | None) -> Evaluation:
        no_majority = self.find_golds()
        if self.config.eval.control == "off":  # only now, since the golds are the thinking model's
            policy = policy.without_thinking(self.problems[0])
        groups = self.sample(policy, journal)
        limit = min(self.max_tokens, policy.most_tokens or self.max_tokens)
        groups = [replace(group, limit=limit) for group in groups]
        evaluation = summarise(groups, policy.grader.verifier, self.config.eval.difficulty_columns)
        if self.config.eval.parallel:
            evaluation = replace(evaluation, parallel=self._parallel(policy, groups, evaluation))
        evaluation, strict = replace(evaluation, no_majority=no_majority), self.config.extracts_strictly
        if evaluation.no_answer > 0.5 and (strict or self.measure == "agreement"):
            log.warning(f"Most responses commit to no answer. {advice_on_answers(strict, self.measure)}")
        config = self.config.model_dump(mode="json", include=set(EvalConfig.model_fields))
        about: dict[str, Any] = {
            "config": config,
            "verifier": self.config.verifier.record(),
            "left_out": self.left_out,
            "trained_on": self._trained_on(),
        }
        about |= {"refused": policy.refused} if policy.refused else {}
        about |= {"versions": versions(), "date": datetime.date.today().isoformat()}
        write_evaluation(out, evaluation, groups, plan | about)
        if cap := StoredEvaluation(out).servers_cap:
            log.warning(
                f"The server cut responses off at {cap:,} tokens, below the limit. Raise its own cap."
            )
        return evaluation

    def grade_again(self, stored: StoredEvaluation) -> Evaluation:
        """Mend a finished evaluation whose verifier failed or has changed. Nothing is sampled."""
        verifier, chat = self.config.verifier.record(), self._chat
        if not ((outdated := stored.verifier != verifier) or stored.result.grader_failures):
            return stored.result
        if chat and stored.settings.get("control") == "off":
            chat = without_thinking(chat, self.problems[0].messages, self.problems[0].tools)
        by_id, limit = {problem.id: problem for problem in self.problems}, stored.result.max_tokens
        groups = [
            group_of(replace(by_id[rows[0]["id"]], gold=rows[0]["gold"]), rows, limit)
            for rows in stored.groups()
        ]

        def stale(rollout: Rollout) -> bool:
            return rollout.grade.failed or (outdated and not rollout.cut_off)

        def ungraded(group: Group) -> UngradedGroup:
            responses = [
                Response(one.token_ids, one.text, thinking_tokens=one.thinking_tokens)
                for one in filter(stale, group.rollouts)
            ]
            prefix = chat.prompt(group.problem.messages, group.problem.tools).reply_prefix if chat else ""
            form = chat.thinking if chat else self.config.prompt.thinking
            return UngradedGroup(group.problem, responses, limit, reply_prefix=prefix, thinking=form)

        log.info(f"Grading responses in '{stored.folder}' again, since their verifier failed or has changed.")
        waiting = [ungraded(group) for group in groups if any(map(stale, group.rollouts))]
        fresh = (one for group in grade_groups(open_grader(self.config), waiting) for one in group.rollouts)
        for place, group in enumerate(groups):
            rollouts = tuple(next(fresh) if stale(one) else one for one in group.rollouts)
            groups[place] = replace(group, rollouts=rollouts, solve_rate=solve_rate(rollouts))
        result = summarise(groups, self.config.verifier, self.config.eval.difficulty_columns)
        result = replace(result, parallel=stored.result.parallel, no_majority=stored.result.no_majority)
        about = {key: value for key, value in stored.record.items() if key not in vars(result)}
        write_evaluation(stored.folder, result, groups, about | {"verifier": verifier})
        return result

    def _trained_on(self) -> list[str]:
        """List the problems that the model's own provenance says it was trained on."""
        name = self.config.model  # a server may know a model by its folder too
        local = Path(name).is_dir() or self.config.endpoint.url or self.config.sampler.servers
        marks = Provenance.read(Path(name) if local else downloaded(name)).trained_on
        return [
            one.id for one in self.problems if marks and not marks.isdisjoint(marks_of(ProblemKey.of(one)))
        ]

    def _sample(self, policy: Policy, places: Sequence[int], samples: int, on_graded: OnGraded) -> None:
        tasks = [Task(self.problems[i], self.seed_of(i), samples, self.max_tokens) for i in places]
        sample_under_control(policy, tasks, self.max_tokens, self.config.eval, on_graded)

    def _parallel(self, policy: Policy, groups: Sequence[Group], result: Evaluation) -> Table:
        """Time k responses to one problem at once, beside what they are worth."""
        count = min(self.config.eval.parallel, len(groups))
        places = [index * len(groups) // count for index in range(count)]
        table = []
        with progress_bar("Timing", len(result.pass_at_k) * count) as advance:
            for k, share in result.pass_at_k.items():
                start = time.perf_counter()
                for place in places:
                    self._sample(policy, [place], k, advance)
                seconds = (time.perf_counter() - start) / count
                majority = majority_at_k(groups, k, policy.grader.verifier)
                table.append({"k": k, "seconds": seconds, "pass_at_k": share, "majority": majority})
        return table


def open_policy(config: EvalConfig) -> Policy:
    """Open the config's model to be evaluated, on its chat server if it has one."""
    if config.endpoint.url:
        backend = ServerBackend(config.model, config.endpoint, config.prompt)
        backend.fit_the_context()
        return ServedPolicy(backend, open_grader(config), config.prompt)
    return load_policy(config)


def load_policy(config: EvalConfig, model: Path | None = None) -> TokenPolicy:
    """Load the config's model, or else `model`, here or on the config's vLLM servers. It is not trained."""
    gc.collect()  # the model before must be gone before this one takes its memory
    name = str(model.resolve()) if model else config.model
    chat = ChatFormat.load(name, config.prompt)
    settings = config.sampler
    if not settings.uses_vllm:
        sampler = open_saved_model(name, chat, settings, Hardware.detect(config.hardware))
        return TokenPolicy(chat, sampler, open_grader(config))
    servers = [Server(url, settings) for url in settings.servers]
    servers = servers or [ManagedServer(name, settings, Hardware.detect(config.hardware))]
    return TokenPolicy(chat, VllmSampler(servers, settings, chat, FixedModel(name)), open_grader(config))
