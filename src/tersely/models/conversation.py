"""Arranging a conversation so that a chat template shows all of it.

Templates silently skip what they do not expect, such as an unknown role, a second system message or a
parallel tool call. So a stand-in conversation is rendered first, in which each text is a unique mark. One
arrangement after another is tried until no mark is lost.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product, starmap
from typing import Any, NamedTuple

from tersely.chat.messages import (
    Tools,
    with_calls_as_text,
    with_joined_turns,
    with_one_call_a_turn,
    with_one_system_message,
    with_system_roles,
    with_tools_as_text,
)
from tersely.core.errors import InputError
from tersely.core.values import Message

Conversation = tuple[Sequence[Message], Tools]

# Each list goes from the least change to the most.
_SYSTEM_FORMS: list[Callable[[Sequence[Message]], Sequence[Message]]] = [
    tuple,
    with_system_roles,
    with_one_system_message,
]
_TOOL_FORMS: list[Callable[[Sequence[Message], Tools], Conversation]] = [
    lambda messages, tools: (messages, tools),
    lambda messages, tools: (with_one_call_a_turn(messages), tools),
    lambda messages, tools: (with_calls_as_text(messages), tools),
    lambda messages, tools: (with_tools_as_text(messages, tools), ()),
    lambda messages, tools: (with_joined_turns(with_tools_as_text(messages, tools)), ()),
]


class Arrangement(NamedTuple):
    """A way to rewrite a conversation, as an index into `_TOOL_FORMS` and one into `_SYSTEM_FORMS`."""

    tool_form: int
    system_form: int

    def apply(self, messages: Sequence[Message], tools: Tools) -> Conversation:
        return _TOOL_FORMS[self.tool_form](_SYSTEM_FORMS[self.system_form](messages), tools)


class TurnShape(NamedTuple):
    """What a template can tell of a message without reading its text."""

    role: str
    has_text: bool
    has_thinking: bool
    calls: int

    @classmethod
    def of(cls, message: Message) -> "TurnShape":
        calls = len(message.get("tool_calls", ()))
        return cls(message["role"], bool(message["content"]), "reasoning_content" in message, calls)


def find_arrangement(
    render: Callable[[Sequence[Message], Tools], str], shape: Sequence[TurnShape], has_tools: bool
) -> Arrangement:
    """Find the least change under which `render` shows every message, call and tool of such a conversation.

    Raises:
        InputError: No arrangement shows them all.
    """
    messages, tools, marks = _stand_in(shape, has_tools)

    def lost(conversation: Conversation) -> list[str]:
        text = render(*conversation)
        return [meaning for mark, meaning in marks.items() if mark not in text]

    for arrangement in starmap(Arrangement, product(range(len(_TOOL_FORMS)), range(len(_SYSTEM_FORMS)))):
        with suppress(InputError):
            if not lost(arrangement.apply(messages, tools)):
                return arrangement
    raise InputError(
        f"The model's chat template leaves out {lost((messages, tools))[0]}, so the model would not see it. "
        "Give its text in a role that the template takes, or use another model."
    )


def _stand_in(shape: Sequence[TurnShape], has_tools: bool) -> tuple[list[Message], Tools, dict[str, str]]:
    """Build a conversation of this shape, and say what each of its marks stands for."""
    marks: dict[str, str] = {}

    def mark(meaning: str) -> str:
        marks[text := f"mark{len(marks)}end"] = meaning
        return text

    def tool_call(name: str) -> dict[str, Any]:
        return {"id": name, "type": "function", "function": {"name": "f", "arguments": {"x": mark("a call")}}}

    messages: list[Message] = []
    unanswered: list[str] = []
    for number, turn in enumerate(shape, 1):
        meaning = f"a message with the role '{turn.role}'"
        message = Message(role=turn.role, content=mark(meaning) if turn.has_text else "")
        if turn.has_thinking:  # whether earlier thinking is shown is the template's own choice
            message["reasoning_content"] = "thinking"
        if turn.calls:
            unanswered = [f"c{number:04d}{call:04d}" for call in range(turn.calls)]
            message["tool_calls"] = [tool_call(name) for name in unanswered]
        if turn.role == "tool" and unanswered:
            message |= {"tool_call_id": unanswered.pop(0), "name": "f"}
        messages.append(message)
    if not has_tools:
        return messages, (), marks
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
    function = {"name": mark("the tools"), "description": "f", "parameters": parameters}
    return messages, [{"type": "function", "function": function}], marks
