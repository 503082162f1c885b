"""Scoring a second model's stored responses against the original's golds, in the place of its own."""

from tersely.data.wording import Wording
from tersely.errors import InputError
from tersely.evaluation.stored import Row, StoredEvaluation
from tersely.verifiers.catalogue import BUILT_IN

# These tell from two answers alone whether they are the same. The others would run a query, a model or code.
_BY_ANSWERS = ("math", "exact", "json", "tool-call")


def against_golds_of(original: StoredEvaluation, other: StoredEvaluation) -> StoredEvaluation:
    """View an evaluation of the same problems as if it had had the original's golds. Nothing is written."""
    golds = {Wording.stored_in(rows[0]).prompt: rows[0]["gold"] for rows in original.groups()}
    if all(golds[Wording.stored_in(rows[0]).prompt] == rows[0]["gold"] for rows in other.groups()):
        return other
    if other.verifier["name"] not in _BY_ANSWERS:
        raise InputError(
            f"'{original.folder}' and '{other.folder}' cannot be compared: each took its golds from its own "
            f"samples. Evaluate the second with --gold {original.folder}."
        )
    verifier = BUILT_IN[other.verifier["name"]].parse(other.verifier["options"])

    def scored(row: Row) -> Row:
        gold = golds[Wording.stored_in(row).prompt]
        if gold != row["gold"] and row["answer"] is not None:
            agrees = bool(gold) and verifier.same_answer(gold, row["answer"])
            row = row | {"correct": agrees, "status": "correct" if agrees else "wrong", "reason": ""}
        return row | {"gold": gold}

    return other.graded_as(scored, verifier)
