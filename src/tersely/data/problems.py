"""Turning one row into a problem, as its verifier needs it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tersely.data import cells, choices, conversations
from tersely.data.columns import Layout
from tersely.errors import first_line
from tersely.prompting import reply_text, with_instruction
from tersely.rows import UnusableRowError, cell, encodable, unpack
from tersely.types import Message, Problem
from tersely.verifiers.verifier import Verifier


def read_prompt(
    identifier: str, row: dict[str, Any], layout: Layout, *, asked: bool = True
) -> tuple[Problem, Message | None]:
    """Read a problem with no gold yet, and the reply with which its conversation ends, if there is one."""
    pieces = [conversations.as_turns(cell(row, column)) for column in layout.question]
    # A reply that is only to be graded needs no question.
    unasked = not asked and not any(isinstance(piece, str | list) and piece for piece in pieces)
    messages = [Message(role="user", content="")] if unasked else conversations.read_messages(pieces)
    reply = messages.pop() if messages[-1]["role"] == "assistant" else None
    if layout.picture and str(cell(row, layout.picture) or "none").lower() != "none":
        raise UnusableRowError("it needs a picture")
    problem = Problem(
        identifier,
        tuple(messages),
        gold="",
        columns=row,
        conversational=bool(pieces) and isinstance(pieces[-1], list),
        teacher_trace=cells.read_trace(unpack(cell(row, layout.teacher_trace))),
        tools=conversations.read_tools(cell(row, layout.tools)),
    )
    return problem, reply


def for_maths(
    problem: Problem, last: Message | None, layout: Layout, first_index: int | None, graded: bool
) -> Problem:
    """Add the gold and the solution, with the choices or the form of the answer that the row asks for."""
    row, reply = problem.columns, last and reply_text(last)
    answer = unpack(cell(row, layout.answer)) if layout.answer else reply
    texts: list[str] = []
    worked, tolerance = None, 0.0
    if listed := choices.read_choices(row, layout, first_index):
        texts, gold = listed
        request = choices.listing(texts)
    else:
        try:
            gold, worked = cells.read_gold(answer)
        except UnusableRowError:
            if graded:
                raise
            gold, worked = "", answer
        gold, request, tolerance = cells.answer_form(cell(row, layout.answer_type), gold)
    solution = cells.read_solution(
        (_solution(problem, layout), reply, worked), cell(row, layout.thinking), gold
    )
    messages = with_instruction(problem.messages, request)
    return replace(
        problem, messages=messages, gold=gold, solution=solution, choices=tuple(texts), tolerance=tolerance
    )


def for_verifier(
    problem: Problem, last: Message | None, layout: Layout, verifier: Verifier, folder: Path, graded: bool
) -> Problem:
    """Add the gold and the solution, and let the verifier take what else it needs from the row."""
    row, reply = problem.columns, last and reply_text(last)
    answer = cell(row, layout.answer)
    if reply and (answer in (None, "") or "tool_calls" in (last or ())):
        answer = verifier.reply_in(reply, opens_thinking=False)
    required = graded and verifier.requires_gold
    gold = verifier.read_gold(answer) if required or _holds_anything(answer) else ""
    thoughts = cell(row, layout.thinking)
    written = next(filter(_holds_anything, (_solution(problem, layout), reply, thoughts and gold)), None)
    solution = encodable(cells.with_thinking(thoughts, written)) if isinstance(written, str) else None
    try:
        return verifier.prepare(replace(problem, gold=gold, solution=solution), folder)
    except Exception as error:
        if not verifier.source:
            raise
        raise UnusableRowError(
            f"the verifier's prepare() raised {type(error).__name__}: {first_line(error)}"
        ) from error


def _solution(problem: Problem, layout: Layout) -> Any:
    solution = cell(problem.columns, layout.solution)
    return next(iter(solution), None) if isinstance(solution, list) else solution


def _holds_anything(value: Any) -> bool:
    return value is not None and value == value and bool(str(value).strip())
