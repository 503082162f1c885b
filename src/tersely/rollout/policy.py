"""A model that answers problems. Training, refinement, evaluation and `check` all sample through it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

from tersely.core.errors import InputError
from tersely.core.values import Grade, Group, Problem, Rollout
from tersely.inference.sampler import Completion, Request, Sampler
from tersely.inference.settings import Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.template import without_thinking
from tersely.rollout.grader import Grader
from tersely.rollout.grading import HandOver, OnGraded, Response, UngradedGroup, grade_as_ready, grade_groups

_TASKS_BETWEEN_JUDGINGS = 256

NO_SWITCH = "The model's chat template has no switch that turns its thinking off. Use --control brief."


@dataclass(frozen=True)
class Task:
    """A request for `samples` responses to a problem."""

    problem: Problem
    seed: int
    samples: int
    token_limit: int


class Policy(ABC):
    """A model together with the grader of its responses."""

    grader: Grader

    @property
    def refused(self) -> list[str]:
        """The sampling settings that the model's server would not take."""
        return []

    @property
    def most_tokens(self) -> int | None:
        """The most tokens that the model's server has been found to allow."""
        return None

    @abstractmethod
    def without_thinking(self, problem: Problem) -> "Policy":
        """Give the same model with its thinking turned off. Raises `InputError` if that cannot be done."""

    def sample(
        self, tasks: Sequence[Task], sampling: Sampling, on_graded: OnGraded = lambda _: None
    ) -> list[Group]:
        """Return a graded group for each task. `on_graded` gets each as it is ready, on any thread."""
        if not self.grader.shares_the_device:
            return grade_as_ready(self.grader, partial(self._generate, tasks, sampling), on_graded)
        groups: list[Group] = []
        for start in range(0, len(tasks), _TASKS_BETWEEN_JUDGINGS):
            sampled: dict[int, UngradedGroup] = {}
            self._generate(tasks[start : start + _TASKS_BETWEEN_JUDGINGS], sampling, sampled.__setitem__)
            for group in grade_groups(self.grader, (sampled[index] for index in sorted(sampled))):
                on_graded(group)
                groups.append(group)
        return groups

    @abstractmethod
    def _generate(self, tasks: Sequence[Task], sampling: Sampling, hand_over: HandOver) -> None:
        """Sample the tasks, and hand each one's responses over with its index once they have all ended."""


@dataclass(eq=False)
class TokenPolicy(Policy):
    """A policy whose sampler gives token ids and log-probs, so that its responses can be trained on."""

    chat: ChatFormat
    sampler: Sampler
    grader: Grader

    def without_thinking(self, problem: Problem) -> "TokenPolicy":
        if (chat := without_thinking(self.chat, problem.messages, problem.tools)) is None:
            raise InputError(NO_SWITCH)
        return replace(self, chat=chat)

    def _generate(self, tasks: Sequence[Task], sampling: Sampling, hand_over: HandOver) -> None:
        prompts = [self.chat.prompt(task.problem.messages, task.problem.tools) for task in tasks]
        requests = {
            Request(prompt.token_ids, task.samples, task.token_limit, task.seed): index
            for index, (task, prompt) in enumerate(zip(tasks, prompts, strict=True))
        }

        def ended(completions: Sequence[Completion]) -> None:
            index = requests[completions[0].request]
            task, prompt = tasks[index], prompts[index]
            responses = [
                self.response(prompt.reply_prefix, c.token_ids, c.stopped, tuple(c.log_probs))
                for c in completions
            ]
            about = task.token_limit, task.seed, prompt.token_ids, prompt.reply_prefix, self.chat.thinking
            hand_over(index, UngradedGroup(task.problem, responses, *about))

        self.sampler.generate(list(requests), sampling, ended)

    def response(
        self,
        reply_prefix: str,
        token_ids: Sequence[int],
        finished: bool,
        log_probs: tuple[float, ...] | None = None,
    ) -> Response:
        text = self.chat.decode(token_ids)
        thinking_tokens = self.chat.thinking_tokens(token_ids, text, reply_prefix)
        return Response(tuple(token_ids), text, finished, log_probs, thinking_tokens)

    def retokenise(self, text: str, group: Group, *, finished: bool) -> Response:
        """Put another model's response into the tokens that this one would have had to sample for it."""
        is_reply, form = self.grader.verifier.lead_in is None, self.chat.thinking
        token_ids = self.chat.encode(
            form.continuing(text, opened=form.is_thinking(group.reply_prefix), is_reply=is_reply)
        )
        token_ids = tuple(takewhile(lambda token: token not in self.chat.stop_ids, token_ids))
        if (finished or not token_ids) and len(token_ids) < group.limit:
            return self.response(group.reply_prefix, token_ids + self.chat.stop_ids[:1], True)
        return self.response(group.reply_prefix, token_ids[: group.limit], False)

    def truncate(self, group: Group, token_limit: int) -> Group:
        """Return the group as it would be had sampling stopped at `token_limit`."""

        def truncated(rollout: Rollout) -> Rollout:
            token_ids = rollout.token_ids[:token_limit]
            log_probs = rollout.log_probs and rollout.log_probs[:token_limit]
            cut = self.response(group.reply_prefix, token_ids, False)
            return Rollout(
                token_ids, cut.text, Grade("cut_off"), log_probs, thinking_tokens=cut.thinking_tokens
            )

        token_limit = max(1, min(token_limit, group.limit))
        rollouts = tuple(truncated(r) if r.tokens > token_limit else r for r in group.rollouts)
        return replace(group, rollouts=rollouts, limit=token_limit)
