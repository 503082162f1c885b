"""Scoring a second model's stored responses against the original's golds, in the place of its own."""

from collections.abc import Iterator
from dataclasses import replace

from tersely.errors import InputError
from tersely.evaluation.statistics import summarise
from tersely.evaluation.stored import Row, StoredEvaluation, group_of
from tersely.types import Problem
from tersely.verifiers.catalogue import BUILT_IN

# These tell from two answers alone whether they are the same. The others would run a query, a model or code.
_BY_ANSWERS = ("math", "exact", "json", "tool-call")


def against_golds_of(original: StoredEvaluation, other: StoredEvaluation) -> StoredEvaluation:
    """View an evaluation of the same problems as if it had had the original's golds. Nothing is written."""
    golds = {_prompt(rows[0]): rows[0]["gold"] for rows in original.groups()}
    if all(golds[_prompt(rows[0])] == rows[0]["gold"] for rows in other.groups()):
        return other
    if other.verifier["name"] not in _BY_ANSWERS:
        raise InputError(
            f"'{original.folder}' and '{other.folder}' cannot be compared: each took its golds from its own "
            f"samples. Evaluate the second with --gold {original.folder}."
        )
    return _Regraded(other, golds)


class _Regraded(StoredEvaluation):
    def __init__(self, own: StoredEvaluation, golds: dict[tuple[str, str], str]) -> None:
        super().__init__(own.folder)
        self._golds = golds
        self._verifier = BUILT_IN[self.verifier["name"]].parse(self.verifier["options"])
        problem, limit = Problem("", (), "", self_gold=True), self.result.max_tokens
        result = summarise([group_of(problem, rows, limit) for rows in self.groups()], self._verifier)
        self.result = replace(result, parallel=[])

    def _rows(self) -> Iterator[Row]:
        for row in super()._rows():
            gold = self._golds[_prompt(row)]
            if gold != row["gold"] and row["answer"] is not None:
                agrees = bool(gold) and self._verifier.same_answer(gold, row["answer"])
                row |= {"correct": agrees, "status": "correct" if agrees else "wrong", "reason": ""}
            yield row | {"gold": gold}


def _prompt(row: Row) -> tuple[str, str]:
    return row["problem"], row.get("context", "")
