"""A model on a server, in the place of a policy that is evaluated."""

from collections.abc import Callable, Sequence

from tersely.chat import Question, Reply
from tersely.engines.chat_models.backends import Backend
from tersely.engines.settings import Sampling
from tersely.errors import ServiceError
from tersely.grading.grader import grade_problem
from tersely.seeds import derive_seed
from tersely.types import UNKNOWN_TOKEN, ExtractMode, Group, Problem, Rollout, solve_rate


class ServedPolicy:
    """A chat server tells how many tokens it sampled but not which, so these groups cannot be trained on."""

    def __init__(self, backend: Backend, extract: ExtractMode) -> None:
        self._backend = backend
        self._extract = extract

    def attempt(
        self,
        problems: Sequence[Problem],
        seeds: Sequence[int],
        samples: int,
        max_tokens: int,
        sampling: Sampling,
        on_done: Callable[[Group], object] = lambda _: None,
    ) -> list[Group]:
        pairs = list(zip(problems, seeds, strict=True))
        questions = [Question(p.messages, derive_seed(seed, i)) for p, seed in pairs for i in range(samples)]
        found: list[dict[int, Rollout]] = [{} for _ in problems]
        groups = {}
        for index, reply in self._backend.complete(questions, max_tokens, sampling):
            place, sample = divmod(index, samples)
            found[place][sample] = self._rollout(reply, problems[place])
            if len(found[place]) == samples:
                rollouts = tuple(found[place][sample] for sample in range(samples))
                rate = solve_rate(rollouts)
                groups[place] = Group(problems[place], (), rollouts, max_tokens, rate, seeds[place])
                on_done(groups[place])
        return [groups[place] for place in range(len(problems))]

    def _rollout(self, reply: Reply, problem: Problem) -> Rollout:
        if reply.fault or (reply.text and not reply.tokens):
            raise ServiceError(
                f"The server gave no usable response to problem {problem.id}: "
                f"{reply.cause or 'it reports no token count'}. A missing one would bias the result. "
                "Check the server, or raise endpoint.retries or endpoint.timeout."
            )
        verdict = grade_problem(reply.text, problem, self._extract, finished=reply.finished)
        return Rollout((UNKNOWN_TOKEN,) * reply.tokens, reply.text, verdict)
