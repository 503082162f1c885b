"""Ways to shorten a model without training it. A trained model has to beat these to be worth its cost."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from tersely.chat.messages import with_instruction
from tersely.config.schema import EvalSettings
from tersely.core.errors import InputError
from tersely.core.seeds import derive_seed
from tersely.core.values import Group, Problem
from tersely.inference.sampler import Completion, Request
from tersely.rollout.grading import OnGraded, Response, UngradedGroup, grade_groups
from tersely.rollout.policy import Policy, Task, TokenPolicy

_ANSWER_TOKENS = 24
_FORCED_AT_ONCE = 256


def sample_under_control(
    policy: Policy, tasks: Sequence[Task], token_limit: int, settings: EvalSettings, on_graded: OnGraded
) -> None:
    """Sample the tasks under the evaluation's control, if it has one.

    Each group comes back with its plain problem and the whole `token_limit`, so that it can be compared.
    """
    plain = {task.problem.id: task.problem for task in tasks}

    def graded(group: Group) -> None:
        on_graded(replace(group, problem=plain[group.problem.id], limit=token_limit))

    if settings.control == "brief":
        tasks = [replace(task, problem=_told(task.problem, settings.brief_instruction)) for task in tasks]
    reach = min(token_limit, settings.control_limit or token_limit)
    tasks = [replace(task, token_limit=min(reach, _room(policy, task.problem))) for task in tasks]
    if any(task.token_limit < 1 for task in tasks):
        raise InputError("The instruction to be brief overfills the context. Shorten eval.brief_instruction.")
    # A short reply often states its result in plain prose, and would count as wrong for that alone.
    strict = getattr(policy.grader.verifier, "extract", None) == "committed"
    prose = settings.control in ("off", "brief") and strict and isinstance(policy, TokenPolicy)
    if not (settings.control == "forced" or prose):
        policy.sample(tasks, settings, graded)
        return
    assert isinstance(policy, TokenPolicy)
    for start in range(0, len(tasks), _FORCED_AT_ONCE):
        groups = policy.sample(tasks[start : start + _FORCED_AT_ONCE], settings)
        for group in _force_answers(policy, groups, token_limit, settings):
            graded(group)


def _room(policy: Policy, problem: Problem) -> int:
    """Count the tokens that the context leaves. A server's policy finds that out as it asks."""
    if isinstance(policy, TokenPolicy):
        return policy.chat.room_after(problem.messages, problem.tools)
    return sys.maxsize


def _told(problem: Problem, instruction: str | None) -> Problem:
    return replace(problem, messages=with_instruction(problem.messages, instruction))


def _force_answers(
    policy: TokenPolicy, groups: Sequence[Group], token_limit: int, settings: EvalSettings
) -> list[Group]:
    """Close each cut-off response's thinking, and let it answer. Other controls ask those that gave none.

    In maths the answer is begun for it, and gets one line. Elsewhere the whole reply is the answer, so it
    gets the rest of the token limit.
    """
    requests, lead_in, form = {}, policy.grader.verifier.lead_in, policy.chat.thinking
    unanswered = "cut_off" if settings.control == "forced" else "no_answer"
    for place, group in enumerate(groups):
        limit = min(token_limit, _room(policy, group.problem))
        for sample, rollout in enumerate(group.rollouts):
            thinks = form.is_thinking(group.reply_prefix + rollout.text)
            closing = form.end if thinks else "\n\n" * bool(lead_in)
            so_far = rollout.token_ids if rollout.cut_off else rollout.token_ids[:-1]  # less its stop token
            begun = so_far + policy.chat.encode(closing + (lead_in or ""))
            room = min(_ANSWER_TOKENS if lead_in else limit, limit - len(begun))
            if rollout.grade.status == unanswered and room > 0:
                seed = derive_seed(group.seed, "forced", sample)
                requests[place, sample] = Request(group.prompt_ids + begun, 1, room, seed)
    answers = policy.sampler.generate(list(requests.values()), settings)
    answered = (
        UngradedGroup.like(groups[place], [_forced_response(policy, groups[place], completion)])
        for (place, _), (completion,) in zip(requests, answers, strict=True)
    )
    forced = dict(zip(requests, (g.rollouts[0] for g in grade_groups(policy.grader, answered)), strict=True))
    return [
        replace(group, rollouts=tuple(forced.get((place, i), r) for i, r in enumerate(group.rollouts)))
        for place, group in enumerate(groups)
    ]


def _forced_response(policy: TokenPolicy, group: Group, completion: Completion) -> Response:
    """Join the response so far, what was put in, and the answer. All their tokens count."""
    answer, begun = completion.token_ids, completion.request.prompt_ids[len(group.prompt_ids) :]
    if policy.grader.verifier.lead_in is None:
        return policy.response(group.reply_prefix, (*begun, *answer), completion.stopped)
    line_ends = (n for n in range(1, len(answer)) if "\n" in policy.chat.decode(answer[:n]).lstrip(": \n"))
    return policy.response(
        group.reply_prefix, (*begun, *islice(answer, next(line_ends, None))), finished=True
    )
