"""The verifier for tool calls."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from tersely.core.rows import UnusableRowError, encodable, unpack
from tersely.core.values import Grade, Problem
from tersely.verifiers.structured import json_values
from tersely.verifiers.structured.tool_calls import Call, calls_in, read_calls
from tersely.verifiers.verifier import Isolation, Verifier


class ToolCallVerifier(Verifier):
    """The reply must call the gold's functions, in any order, with arguments that are equal as JSON.

    A null argument counts as a missing one. Where the gold is a reply in words, a reply in words is right,
    but only in a row that offers tools.
    """

    kind: ClassVar[str] = "tool-call"
    version: ClassVar[int] = 2
    needs_gold: ClassVar[bool] = True
    gold_columns: ClassVar[tuple[str, ...]] = ("toolcalls", "gold")
    isolation: Isolation = "none"

    def verify(self, reply: str, problem: Problem) -> Grade:
        wanted = json_values.parse(problem.gold)
        try:
            made = calls_in(reply, problem.tools)
        except ValueError as error:
            return Grade("no_answer", reason=f"The tool call cannot be read: {error}.")
        if not made and (wanted or not re.search(r"[^\W\d_]", re.sub(r"<[^<>]*>", "", reply))):
            return Grade("no_answer", reason="The reply calls no function.")
        fault = _difference(made, wanted)
        return Grade("wrong" if fault else "correct", _text(made), fault or "")

    def why_ungradable(self, problem: Problem) -> str | None:
        any_text_is_right = not problem.tools and problem.gold in ("", "[]")
        return "it offers no tools, and its gold calls none" if any_text_is_right else None

    def same_answer(self, first: str, second: str) -> bool:
        return json_values.same_json(first, second)

    def answer_in(self, reply: str, problem: Problem) -> str | None:
        return self.verify(reply, replace(problem, gold="[]")).answer

    def read_gold(self, value: Any) -> str:
        text, value = super().read_gold(value), unpack(value)
        try:
            calls = calls_in(value) if isinstance(value, str) else read_calls(value)
        except ValueError as error:
            raise UnusableRowError(f"its gold's tool call cannot be read ({error})") from None
        if not calls and value and not isinstance(value, str):
            raise UnusableRowError(f"its gold {text!r:.40} is no tool call with a name and arguments")
        return encodable(_text(calls))

    @property
    def one_right_answer(self) -> bool:
        return True


def _text(calls: Sequence[Call]) -> str:
    return json_values.dump(sorted(calls, key=json_values.dump))


def _difference(made: Sequence[Call], wanted: Sequence[Call]) -> str | None:
    """Say how the calls that were made differ from the wanted ones, or return None if they do not."""
    missing, surplus = list(wanted), []
    for call in made:
        place = next((i for i, other in enumerate(missing) if not json_values.difference(call, other)), None)
        if place is None:
            surplus.append(call)
        else:
            del missing[place]
    if not surplus:
        return "The reply leaves out a call." if missing else None
    name, arguments = surplus[0]["name"], surplus[0]["arguments"]
    if meant := next((other for other in missing if other["name"] == name), None):
        return f"In the call to {name}, {json_values.difference(arguments, meant['arguments'], 'arguments')}."
    return f"The reply should not make this call to {name}."
