"""The tokens of one logged call, as its log counts them or else as its text suggests."""

import math
from collections.abc import Mapping
from typing import Any

from tersely.chat import thinking
from tersely.chat.messages import reply_text
from tersely.chat.usage import Usage
from tersely.core.rows import first_cell
from tersely.data.conversations import as_turns, role_of
from tersely.data.logs.call import Answer, LoggedCall, object_in
from tersely.data.logs.openai import chat_message
from tersely.data.logs.traces import conversation_column

_CHARACTERS_A_TOKEN = 4


def as_call(row: Mapping[str, Any]) -> LoggedCall:
    """Take what a row that is in no format of log has of a call: a prompt, and perhaps a reply and usage."""
    asked = as_turns(
        row.get(conversation_column(row) or "") or first_cell(row, "prompt", "question", "input")
    )
    turns = [*map(object_in, asked)] if isinstance(asked, list) else [{"role": "user", "content": asked}]
    turns = [{"content": turn.get("value"), **turn, "role": role_of(turn)} for turn in turns]
    reply = turns.pop() if turns and turns[-1]["role"] == "assistant" else None
    if not reply and isinstance(text := first_cell(row, "response", "completion", "output"), str):
        reply = {**row, "content": text}
    usage = Usage.of(object_in(row.get("usage")) or row)
    answer = Answer(reply and chat_message(reply), usage if usage.completion else None)
    return LoggedCall({"messages": turns}, answer, dict(row))


def tokens_of(call: LoggedCall) -> Usage:
    """Count a call's tokens. What its log has not counted is estimated from the text."""
    usage, message = call.answer.usage, call.answer.message
    if usage and (usage.thinking or not message):
        return usage
    text = reply_text(message or {})
    reply = len(thinking.reply(text) or "")
    thoughts = len(str((message or {}).get("reasoning_content", ""))) + len(text) - reply
    if usage:
        return usage._replace(thinking=round(usage.completion * thoughts / (thoughts + reply or 1)))
    prompt = sum(len(str(object_in(turn).get("content") or "")) for turn in call.request.get("messages", ()))
    return Usage(*(math.ceil(count / _CHARACTERS_A_TOKEN) for count in (prompt, thoughts + reply, thoughts)))
