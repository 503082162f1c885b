"""Turning a row's cells into messages and a gold."""

import ast
import datetime
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from tersely.models import thinking
from tersely.types import Message
from tersely.verifiers.math.extraction import extract_answer
from tersely.verifiers.math.latex import closing_brace, normalise

_ROLES = {"human": "user", "gpt": "assistant"}
_PLACEHOLDERS = {"", "nan", "null", "n/a", "#n/a", "?", "-", "tbd", "#value!", "#ref!", "#div/0!", "#name?"}
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|\0")
_SUMMARY = re.compile(r"(?:grand |sub)?totals?:?|sum:?|average:?", re.IGNORECASE)
_MOST_WORDS_IN_A_GOLD = 20
_FLOAT_TOLERANCE = 0.04  # TheoremQA's own


class UnusableRowError(Exception):
    """A row cannot be used, for the reason in the message."""


def unpack(value: Any) -> Any:
    """Parse a list or an object that a CSV file holds as text. [1, 2] stays text: it is an interval."""
    if isinstance(value, str) and re.match(r"""\[\s*(?:\{\s*)?["']|\{\s*["']""", value):
        try:
            return ast.literal_eval(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            pass
    return value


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
    text = _INVISIBLE.sub("", " ".join(texts)).replace("\u00a0", " ")
    if _SUMMARY.fullmatch(text):
        raise UnusableRowError("it is a table's total, not a problem")
    return [Message(role="user", content=encodable(text))]


def read_gold(value: Any) -> tuple[str, str | None]:
    """Read the gold, and the worked solution if the cell held one around it."""
    if isinstance(value, list):
        return ", ".join(read_gold(item)[0] for item in value or [None]), None
    if isinstance(value, float) and math.isfinite(value):
        return str(int(Decimal(repr(value)))) if value.is_integer() and abs(value) < 1e16 else repr(
            value
        ), None
    if isinstance(value, datetime.date):
        raise UnusableRowError(
            "its gold is a date, which a spreadsheet makes of 1/2; format the column as text"
        )
    if not isinstance(value, str | int | Decimal):
        missing = value is None or isinstance(value, float)
        raise UnusableRowError("its gold is missing" if missing else "its gold is neither text nor a number")
    text = encodable(str(value).strip())
    if re.fullmatch(r"\(\d+(?:\.\d+)?\)", text):
        raise UnusableRowError(
            f"its gold {text} may be {text[1:-1]}, or a spreadsheet's -{text[1:-1]}; write which"
        )
    text = re.sub(r"^(\d+(?:\.\d+)?)-$", r"-\1", _INVISIBLE.sub("", text))
    stated = extract_answer(thinking.reply(text) or "")
    gold = stated or text
    if gold.lower() in _PLACEHOLDERS or not normalise(gold):
        raise UnusableRowError(
            f"its gold is {text!r:.40}, which no response can match" if text else "its gold is missing"
        )
    if closing_brace(f"{{{gold}}}", 0) != len(gold) + 1:
        raise UnusableRowError(f"its gold {gold!r:.40} has unbalanced braces")
    if stated is None and len(re.findall(r"(?<![\\\w])[^\W\d_]{2,}", text)) > _MOST_WORDS_IN_A_GOLD:
        raise UnusableRowError("its gold is prose with no final answer; box the answer or put it after ####")
    return gold, text if stated else None


def with_thinking(thoughts: Any, reply: str) -> str:
    """Join a thinking and a reply that the data holds apart into one text."""
    if not isinstance(thoughts, str) or not thoughts.strip() or thinking.CLOSE in reply:
        return reply
    thoughts = thoughts.strip().removeprefix(thinking.OPEN).removesuffix(thinking.CLOSE).strip()
    return f"{thinking.OPEN}\n{thoughts}\n{thinking.CLOSE}\n\n{reply}"


def read_solution(candidates: Sequence[Any], thoughts: Any, gold: str) -> str | None:
    """Return the first candidate that has text, with the thinking put before it."""
    texts = [text for text in candidates if isinstance(text, str) and text.strip()]
    if texts:
        return encodable(with_thinking(thoughts, texts[0]))
    reply = thinking.conclusion(gold)
    return None if (whole := with_thinking(thoughts, reply)) == reply else encodable(whole)


def read_trace(value: Any) -> tuple[str, ...] | None:
    if value in (None, "", []):
        return None
    if not isinstance(value, list) or not all(isinstance(activity, str) for activity in value):
        raise UnusableRowError("its teacher_trace is not a list of activities")
    return tuple(value)


def answer_form(kind: Any, gold: str) -> tuple[str, str, float]:
    """Return the gold, an instruction and the tolerance for an answer type, as TheoremQA names them."""
    kind = kind.strip().lower() if isinstance(kind, str) else ""
    tolerance = _FLOAT_TOLERANCE if kind in ("float", "list of float") else 0.0
    if kind.startswith("list of"):
        return (
            gold if gold.startswith("[") else f"[{gold}]",
            "Give the answer as a list, such as [1, 2].",
            tolerance,
        )
    return gold, "Give the answer as True or False." if kind == "bool" else "", tolerance


def _message(turn: Any) -> Message:
    if isinstance(turn, Mapping):
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if isinstance(content, list) and all(
            isinstance(part, Mapping) and "text" in part for part in content
        ):
            content = "".join(str(part["text"]) for part in content)
        if isinstance(role, str) and isinstance(content, str):
            content = with_thinking(turn.get("reasoning_content") or turn.get("thinking"), content)
            return Message(role=_ROLES.get(role.lower(), role.lower()), content=encodable(content))
    raise UnusableRowError("one of its messages lacks a role or a text")


def encodable(text: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UnusableRowError("it holds half of a Unicode surrogate pair")
    return text
