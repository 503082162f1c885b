"""Which problems have prompts that are short enough. The others are left out, never cut."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from tersely.core.errors import InputError, first_few
from tersely.core.values import Problem, left_out
from tersely.models.chat_format import ChatFormat

log = logging.getLogger(__name__)


def prompt_room(chat: ChatFormat, max_tokens: int, max_prompt_tokens: int | None) -> tuple[int, str]:
    """Work out how many tokens a prompt may have in training, and the advice on how to get more."""
    context = chat.context_length
    if context and max_tokens >= context:
        raise InputError(
            f"A response of {max_tokens} tokens leaves no room for a prompt in the model's "
            f"context of {context}. Lower --max-tokens."
        )
    most = max_prompt_tokens or sys.maxsize
    if context and context - max_tokens < most:
        return context - max_tokens, "Lower --max-tokens to fit more."
    return most, "Raise max_prompt_tokens with --set."


def split_by_room(
    problems: Sequence[Problem], chat: ChatFormat, room: int, fix: str
) -> tuple[list[Problem], list[str]]:
    """Return the problems whose prompts have at most `room` tokens, and the ids of the rest."""
    fitting, overlong = [], []
    for problem in problems:
        try:
            prompt = chat.prompt(problem.messages, problem.tools)
        except InputError as error:
            raise InputError(f"The problem on line {problem.id} cannot be asked. {error}") from error
        if len(prompt.token_ids) <= room:
            fitting.append(problem)
        else:
            overlong.append(problem.id)
    if not fitting:
        raise InputError(f"Every prompt is longer than the {max(room, 0)} tokens that it may have. {fix}")
    return fitting, overlong


def fitting_problems(
    problems: Sequence[Problem], chat: ChatFormat, room: int, fix: str, part: str
) -> tuple[list[Problem], list[dict[str, Any]]]:
    """Return the problems whose prompts fit, and a verdict's entry for those left out of this `part`."""
    fitting, overlong = split_by_room(problems, chat, room, fix)
    if overlong:
        listed = first_few(overlong)
        log.warning(f"Problems left out for a prompt over {room} tokens ({len(overlong)}): {listed}. {fix}")
    return fitting, left_out(part, f"the prompt is over {room:,} tokens", overlong)
