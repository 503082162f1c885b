"""A model that answers problems: prompt, sample, decode and grade."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from tersely.engines.chat_format import ChatFormat, Prompt
from tersely.engines.sampler import Completion, Request, Sampler
from tersely.engines.settings import Sampling
from tersely.grading.grader import grade_problem
from tersely.grading.thinking import continuing, is_thinking
from tersely.types import ExtractMode, Grade, Group, Problem, Rollout, solve_rate


class Policy:
    def __init__(self, chat: ChatFormat, sampler: Sampler, extract: ExtractMode) -> None:
        self.chat = chat
        self.sampler = sampler
        self.extract = extract

    def attempt(
        self,
        problems: Sequence[Problem],
        seeds: Sequence[int],
        samples: int,
        max_tokens: int,
        sampling: Sampling,
        on_done: Callable[[Group], object] = lambda _: None,
    ) -> list[Group]:
        """`on_done` gets each group as soon as it is graded, perhaps on another thread."""
        asked: dict[Request, tuple[Problem, Prompt]] = {}
        for problem, seed in zip(problems, seeds, strict=True):
            prompt = self.chat.prompt(problem.messages)
            asked[Request(prompt.token_ids, samples, max_tokens, seed)] = problem, prompt
        groups: dict[Request, Group] = {}

        def grade(completions: Sequence[Completion]) -> None:
            request = completions[0].request
            problem, prompt = asked[request]
            rollouts = tuple(self.rollout(completion, problem, prompt) for completion in completions)
            rate = solve_rate(rollouts)
            groups[request] = Group(
                problem, prompt.token_ids, rollouts, max_tokens, rate, request.seed, prompt.reply_prefix
            )
            on_done(groups[request])

        self.sampler.generate(list(asked), sampling, grade)
        return [groups[request] for request in asked]

    def rollout(self, completion: Completion, problem: Problem, prompt: Prompt) -> Rollout:
        text = self.chat.decode(completion.token_ids)
        verdict = grade_problem(
            text, problem, self.extract, opens_thinking=prompt.opens_thinking, finished=completion.stopped
        )
        return Rollout(tuple(completion.token_ids), text, verdict, tuple(completion.log_probs))

    def adopt(self, text: str, group: Group, *, finished: bool) -> Rollout:
        """Another model's response, in the tokens that this one would have had to sample for it."""
        opened = is_thinking(group.reply_prefix)
        token_ids = self.chat.encode(continuing(text, opened=opened))
        token_ids = tuple(takewhile(lambda token: token not in self.chat.stop_ids, token_ids))
        stopped = (finished or not token_ids) and len(token_ids) < group.limit
        token_ids = token_ids + self.chat.stop_ids[:1] if stopped else token_ids[: group.limit]
        text = self.chat.decode(token_ids)
        verdict = grade_problem(text, group.problem, self.extract, opens_thinking=opened, finished=stopped)
        return Rollout(token_ids, text, verdict)

    def cut(self, group: Group, limit: int) -> Group:
        """The group as it would be had sampling stopped at `limit`."""

        def shorten(rollout: Rollout) -> Rollout:
            token_ids = rollout.token_ids[:limit]
            log_probs = rollout.log_probs and rollout.log_probs[:limit]
            return Rollout(token_ids, self.chat.decode(token_ids), Grade("cut_off"), log_probs)

        limit = max(1, min(limit, group.limit))
        rollouts = tuple(shorten(r) if r.tokens > limit else r for r in group.rollouts)
        return replace(group, rollouts=rollouts, limit=limit)
