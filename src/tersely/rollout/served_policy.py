"""Evaluating a model on an OpenAI-compatible chat server."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from tersely.chat.messages import PromptSettings
from tersely.chat.models import Question, Reply
from tersely.chat.thinking import THINK, THINKING_SWITCHES, ThinkingFormat, format_in
from tersely.core.errors import InputError, ServiceError
from tersely.core.seeds import derive_seed
from tersely.core.values import UNKNOWN_TOKEN, Problem
from tersely.inference.server_backend import ServerBackend
from tersely.inference.settings import Sampling
from tersely.rollout.grader import Grader
from tersely.rollout.grading import HandOver, Response, UngradedGroup
from tersely.rollout.policy import Policy, Task

_REPLIES_TO_TELL = 8
_MOST_STILL_THINKING = 0.25  # of the replies, since a model may disobey a switch that works
_EMPTY_THINKING = 8  # tokens


@dataclass(eq=False)
class ServedPolicy(Policy):
    """A policy on a chat server, which reports no token ids, so that it can only be evaluated."""

    backend: ServerBackend
    grader: Grader
    prompt: PromptSettings
    thinking_off: bool = False

    @property
    def most_tokens(self) -> int | None:
        return self.backend.bound

    def without_thinking(self, problem: Problem) -> "ServedPolicy":
        return replace(self, backend=self.backend.without_thinking(), thinking_off=True)

    @property
    def refused(self) -> list[str]:
        return sorted(self.backend.refused)

    def _generate(self, tasks: Sequence[Task], sampling: Sampling, hand_over: HandOver) -> None:
        for token_limit in {task.token_limit for task in tasks}:
            alike = {index: task for index, task in enumerate(tasks) if task.token_limit == token_limit}
            places = [(index, sample) for index, task in alike.items() for sample in range(task.samples)]
            questions = [
                Question(
                    self.prompt.apply(tasks[i].problem.messages),
                    derive_seed(tasks[i].seed, s),
                    tools=tasks[i].problem.tools,
                )
                for i, s in places
            ]
            found: dict[int, dict[int, Response]] = {index: {} for index in alike}
            replies = self.backend.complete(questions, token_limit, sampling)
            for number, reply in self._unless_ignored(replies) if self._asks_for_no_thinking else replies:
                index, sample = places[number]
                task, own = tasks[index], found[index]
                own[sample] = _response(reply, task)
                if len(own) == task.samples:
                    responses = [own[sample] for sample in sorted(own)]
                    about = task.problem, responses, token_limit, task.seed
                    hand_over(index, UngradedGroup(*about, thinking=self.prompt.thinking))

    @property
    def _asks_for_no_thinking(self) -> bool:
        variables = self.prompt.template_kwargs
        return self.thinking_off or any(variables.get(name) == off for name, _, off in THINKING_SWITCHES)

    def _unless_ignored(self, replies: Iterator[tuple[int, Reply]]) -> Iterator[tuple[int, Reply]]:
        """Pass the replies on, unless more than a few think. Servers ignore switches that they lack."""
        seen = thinking = 0
        while batch := list(islice(replies, _REPLIES_TO_TELL)):
            seen += len(batch)
            thinking += sum(_thinks(reply, self.prompt.thinking or THINK) for _, reply in batch)
            if thinking > _MOST_STILL_THINKING * seen:
                raise InputError(
                    f"The server's model still thinks, in {thinking} of {seen} responses, though its "
                    "thinking was turned off. Find the switch that this server reads, and name it in "
                    "prompt.template_kwargs. Ollama's is reasoning_effort=none."
                )
            yield from batch


def _thinks(reply: Reply, form: ThinkingFormat) -> bool:
    """Tell whether a reply has more thinking than a pair of empty tags."""
    form = format_in(reply.text, form)
    thinking = reply.text.removesuffix(form.reply(reply.text) or "")
    return (
        bool(thinking.replace(form.open, "").replace(form.close, "").strip())
        or (reply.thinking_tokens or 0) > _EMPTY_THINKING
    )


def _response(reply: Reply, task: Task) -> Response:
    if reply.fault == "too_long":
        raise InputError(
            f"The prompt on line {task.problem.id} fills the server's context ({reply.cause}). Serve the "
            "model with a longer context, or take that row out."
        )
    if reply.fault or (reply.text and not reply.tokens):
        retries = ", or raise endpoint.retries or endpoint.timeout" * reply.transient
        raise ServiceError(
            f"The server gave no usable response to problem {task.problem.id}: "
            f"{reply.cause or 'it reports no token count'}. A missing one would bias the result. "
            f"Check the server{retries}."
        )
    # A server may ignore the limit, or not count thinking towards it. The limit holds all the same.
    tokens = min(reply.tokens, task.token_limit)
    thinking = reply.thinking_tokens and min(reply.thinking_tokens, tokens)
    return Response(
        (UNKNOWN_TOKEN,) * tokens, reply.text, reply.finished and tokens == reply.tokens, None, thinking
    )
