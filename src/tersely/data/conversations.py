"""Reading a row's question or conversation, and its tools."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tersely.data.cells import INVISIBLE, with_thinking
from tersely.rows import UnusableRowError, encodable, unpack
from tersely.types import Message
from tersely.verifiers.structured import json_values
from tersely.verifiers.structured.tool_calls import read_calls

_ROLES = {"human": "user", "gpt": "assistant"}
_SUMMARY = re.compile(r"(?:grand |sub)?totals?:?|sum:?|average:?", re.IGNORECASE)


def as_turns(value: Any) -> Any:
    """Parse a conversation that a CSV file holds as text. A prompt that is other JSON stays text."""
    turns = unpack(value)
    spoken = isinstance(turns, list) and any(
        isinstance(t, Mapping) and {"role", "from"} & {*t} for t in turns
    )
    return turns if spoken else value


def read_messages(pieces: Sequence[Any]) -> list[Message]:
    """Read a conversation as it is, or join pieces of text into one user turn."""
    if isinstance(pieces[-1], list):
        messages = [_message(turn) for turn in pieces[-1]]
        if not any(message["role"] == "user" and message["content"].strip() for message in messages):
            raise UnusableRowError("its messages have no user turn")
        return messages
    if not all(piece is None or isinstance(piece, str) for piece in pieces):
        raise UnusableRowError("its question is not text")
    texts = [piece.strip() for piece in pieces if piece and piece.strip()]
    if not texts:
        raise UnusableRowError("its question is empty")
    text = INVISIBLE.sub("", " ".join(texts)).replace("\u00a0", " ")
    if _SUMMARY.fullmatch(text):
        raise UnusableRowError("it is a table's total, not a problem")
    return [Message(role="user", content=encodable(text))]


def completion_message(value: Any) -> Any:
    """Find the message in a chat completion as OpenAI's API returns it, or None if the value is none."""
    body = unpack(value)
    body = body.get("body", body) if isinstance(body, Mapping) else None
    choices = body.get("choices") if isinstance(body, Mapping) else None
    first = choices[0] if isinstance(choices, list) and choices else None
    return first.get("message") if isinstance(first, Mapping) else None


def read_completion(value: Any) -> Message | None:
    """Read the reply in a logged chat completion. A refusal or a failed call has none."""
    turn = completion_message(value)
    if not (isinstance(turn, Mapping) and (turn.get("content") or turn.get("tool_calls"))):
        return None
    return _message({**turn, "role": "assistant"})


def read_tools(value: Any) -> tuple[dict[str, Any], ...]:
    """Read tools in OpenAI's form, or bare functions. A column that only names tools defines none."""
    tools = unpack(value)
    if not isinstance(tools, list) or not any(isinstance(tool, Mapping) for tool in tools):
        return ()
    functions = [tool.get("function") or tool if isinstance(tool, Mapping) else None for tool in tools]
    if not all(
        isinstance(function, Mapping) and isinstance(function.get("name"), str) for function in functions
    ):
        raise UnusableRowError("one of its tools is not a function with a name")
    text = encodable(json.dumps(functions, ensure_ascii=False, default=str))
    return tuple(
        {
            "type": "function",
            "function": {
                k: unpack(v) if k == "parameters" else v for k, v in function.items() if k != "type"
            },
        }
        for function in json_values.without_nulls(json.loads(text))
    )


def _message(turn: Any) -> Message:
    if not isinstance(turn, Mapping) or not isinstance(role := turn.get("role", turn.get("from")), str):
        raise UnusableRowError("one of its messages lacks a role or a text")
    role, content = _ROLES.get(role.lower(), role.lower()), turn.get("content", turn.get("value"))
    calls = _tool_calls(unpack(turn.get("tool_calls")) or ())
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    elif role == "tool" and not isinstance(content, str):
        content = json.dumps(content, ensure_ascii=False, default=str)
    if not (isinstance(content, str) or (calls and content is None)):
        raise UnusableRowError("one of its messages lacks a role or a text")
    content = with_thinking(turn.get("reasoning_content") or turn.get("thinking"), content or "")
    message = Message(role=role, content=encodable(content))
    if calls:
        message["tool_calls"] = calls
    for key in ("tool_call_id", "name") if role == "tool" else ():
        if turn.get(key):
            message[key] = str(turn[key])
    return message


def _tool_calls(listed: Any) -> list[dict[str, Any]]:
    """Put calls in OpenAI's form, but with their arguments as objects, which is what chat templates take."""
    calls = []
    for number, given in enumerate(listed if isinstance(listed, list | tuple) else [listed]):
        try:
            (call,) = read_calls(given)
            identifier = str(given.get("id") or f"call{number:05d}")
        except (ValueError, AttributeError):
            raise UnusableRowError(
                "one of its tool calls lacks a name, or its arguments are not a JSON object"
            ) from None
        function = json.loads(encodable(json.dumps(call, ensure_ascii=False, default=float)))
        calls.append({"id": identifier, "type": "function", "function": function})
    return calls
