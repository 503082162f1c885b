"""Which problems have prompts that are short enough. The others are left out, never cut."""

import logging
from collections.abc import Sequence

from tersely.engines.chat_format import ChatFormat
from tersely.errors import InputError, first_few
from tersely.types import Problem

log = logging.getLogger(__name__)


def split_by_room(
    problems: Sequence[Problem], chat: ChatFormat, room: int, fix: str
) -> tuple[list[Problem], list[str]]:
    """The problems whose prompts have at most `room` tokens, and the ids of the rest."""
    fitting, overlong = [], []
    for problem in problems:
        if len(chat.prompt(problem.messages).token_ids) <= room:
            fitting.append(problem)
        else:
            overlong.append(problem.id)
    if not fitting:
        raise InputError(f"Every prompt is longer than the {max(room, 0)} tokens that it may have. {fix}")
    return fitting, overlong


def fitting_problems(problems: Sequence[Problem], chat: ChatFormat, room: int, fix: str) -> list[Problem]:
    """Warns of those that are left out."""
    fitting, overlong = split_by_room(problems, chat, room, fix)
    if overlong:
        listed = first_few(overlong)
        log.warning(f"Problems left out for a prompt over {room} tokens ({len(overlong)}): {listed}. {fix}")
    return fitting
