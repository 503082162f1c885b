"""Ways to shorten a model without training it. A trained model has to beat these to be worth its cost."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

from tersely.config.schema import EvalSettings
from tersely.engines.chat_models.served_policy import ServedPolicy
from tersely.engines.policy import Policy
from tersely.engines.sampler import Completion, Request
from tersely.errors import InputError
from tersely.grading.grader import grade_problem
from tersely.grading.thinking import CLOSE, is_thinking
from tersely.seeds import derive_seed
from tersely.types import Group, Message, Problem, Rollout

_LEAD_IN = "\n\nThe final answer is"
_ANSWER_TOKENS = 24
_FORCED_AT_ONCE = 256


def _told(problem: Problem, instruction: str) -> Problem:
    messages = list(problem.messages)
    last = max(index for index, message in enumerate(messages) if message["role"] == "user")
    messages[last] = Message(role="user", content=f"{problem.question}\n\n{instruction}")
    return replace(problem, messages=tuple(messages))


def attempt_under_control(
    policy: Policy | ServedPolicy,
    problems: Sequence[Problem],
    seeds: Sequence[int],
    limit: int,
    settings: EvalSettings,
    on_done: Callable[[Group], object],
) -> None:
    """A group comes back with its plain problem and the whole `limit`, so that it can be compared."""
    plain = {problem.id: problem for problem in problems}

    def done(group: Group) -> None:
        on_done(replace(group, problem=plain[group.problem.id], limit=limit))

    reach = min(limit, settings.control_limit or limit)
    if settings.control == "brief":
        problems = [_told(problem, settings.brief_instruction) for problem in problems]
        if isinstance(policy, Policy):
            reach = min(reach, policy.chat.room_after(problem.messages for problem in problems))
        if reach < 1:
            raise InputError(
                "The instruction to be brief overfills the context. Shorten eval.brief_instruction."
            )
    if settings.control != "forced":
        policy.attempt(problems, seeds, settings.samples, reach, settings, done)
        return
    assert isinstance(policy, Policy)
    for start in range(0, len(problems), _FORCED_AT_ONCE):
        share = slice(start, start + _FORCED_AT_ONCE)
        groups = policy.attempt(problems[share], seeds[share], settings.samples, reach, settings)
        for group in _force_answers(policy, groups, limit, settings):
            done(group)


def _force_answers(
    policy: Policy, groups: Sequence[Group], limit: int, settings: EvalSettings
) -> list[Group]:
    """A cut-off response has its thinking closed and an answer begun for it, and goes on for one line."""
    requests = {}
    for place, group in enumerate(groups):
        for sample, rollout in enumerate(group.rollouts):
            closing = f"\n{CLOSE}" * is_thinking(group.reply_prefix + rollout.text)
            begun = rollout.token_ids + policy.chat.encode(closing + _LEAD_IN)
            if rollout.cut_off and (room := min(_ANSWER_TOKENS, limit - len(begun))) > 0:
                seed = derive_seed(group.seed, "forced", sample)
                requests[place, sample] = Request(group.prompt_ids + begun, 1, room, seed)
    answers = policy.sampler.generate(list(requests.values()), settings)
    forced = {
        (place, sample): _answered(policy, groups[place], completion)
        for (place, sample), (completion,) in zip(requests, answers, strict=True)
    }
    return [
        replace(group, rollouts=tuple(forced.get((place, i), r) for i, r in enumerate(group.rollouts)))
        for place, group in enumerate(groups)
    ]


def _answered(policy: Policy, group: Group, completion: Completion) -> Rollout:
    """Every token counts, the lead-in's too."""
    answer = completion.token_ids
    line_ends = (n for n in range(1, len(answer)) if "\n" in policy.chat.decode(answer[:n]).lstrip(": \n"))
    token_ids = (
        *completion.request.prompt_ids[len(group.prompt_ids) :],
        *islice(answer, next(line_ends, None)),
    )
    text = policy.chat.decode(token_ids)
    opened = is_thinking(group.reply_prefix)
    return Rollout(token_ids, text, grade_problem(text, group.problem, policy.extract, opens_thinking=opened))
