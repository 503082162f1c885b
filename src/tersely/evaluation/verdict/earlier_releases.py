"""Putting an evaluation of an earlier release on equal terms with a later one."""

import re
from functools import cache

from tersely.evaluation.stored import Row, StoredEvaluation
from tersely.thinking import format_in
from tersely.types import Grade, Problem
from tersely.verifiers.catalogue import BUILT_IN

Both = tuple[StoredEvaluation, StoredEvaluation]


def in_equal_detail(before: StoredEvaluation, after: StoredEvaluation) -> Both:
    """Tell problems apart only by what both evaluations have recorded of them."""
    added = {"verifier": ("context",), "model": ("system", "steps")}  # the fields that came with each record
    lacking = {
        name for key in added if (key in before.record) != (key in after.record) for name in added[key]
    }

    def shared(row: Row) -> Row:
        return {name: value for name, value in row.items() if name not in lacking}

    return (before.view(shared), after.view(shared)) if lacking else (before, after)


def by_one_verifier(before: StoredEvaluation, after: StoredEvaluation) -> Both:
    """Grade both again if two versions of the verifier graded them, and their rows hold all that it needs.

    That is so in maths, but for multiple choice. The other verifiers need tests, schemas or tools.
    """
    if before.verifier["version"] == after.verifier["version"] or not before.is_maths:
        return before, after
    if any(re.fullmatch("[A-J]", rows[0]["gold"]) for rows in before.groups()):
        return before, after
    return _graded_again(before), _graded_again(after)


def _graded_again(stored: StoredEvaluation) -> StoredEvaluation:
    verifier = BUILT_IN["math"].parse(stored.verifier["options"] | {"extract": stored.extract})
    # The prompt opened the thinking if any response closes one that it did not open.
    texts = (row["response"] for rows in stored.groups() for row in rows)
    opened = any((form := format_in(text)).close in text and form.open not in text for text in texts)

    @cache
    def grade(response: str, gold: str) -> Grade:
        reply = verifier.reply_in(response, opens_thinking=opened)
        found = Grade("no_answer") if reply is None else verifier.verify(reply, Problem("", (), gold))
        assert isinstance(found, Grade)
        return found

    def graded(row: Row) -> Row:
        if row["status"] == "cut_off" or not row["gold"]:
            return row
        new = grade(row["response"], row["gold"])
        return row | {"correct": new.correct, "status": new.status, "answer": new.answer}

    other = stored.graded_as(graded, verifier)
    other.verifier = verifier.record()
    return other
