"""Matching two stored evaluations problem by problem, and refusing those that measure different things."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import numpy as np

from tersely.chat.thinking import format_in
from tersely.core.errors import InputError
from tersely.core.values import Grade, Problem
from tersely.evaluation.intervals import Values
from tersely.evaluation.stored import Key, Measured, Row, StoredEvaluation
from tersely.tasks.keys import ProblemKey
from tersely.verdict.comparison import Outcomes
from tersely.verifiers.catalogue import BUILT_IN

_MOST_WEIGHT = 5  # of one problem's rewordings, or enough of them would outweigh the rest of the test

# These tell from two answers alone whether they are the same. The others would run a query, a model or code.
_BY_ANSWERS = ("math", "exact", "json", "tool-call")

Both = tuple[StoredEvaluation, StoredEvaluation]


def on_equal_terms(
    before: StoredEvaluation, after: StoredEvaluation
) -> tuple[StoredEvaluation, StoredEvaluation]:
    """Give two evaluations as they are to be compared: at the lower limit, by one verifier and its golds."""
    before, after = in_equal_detail(before, after)
    if difference := _verifier_difference(before, after) or _difference(before, after):
        raise InputError(f"'{before.folder}' and '{after.folder}' cannot be compared: {difference}")
    before, after = by_one_verifier(before, after)
    if before.result.measure == "agreement":
        after = against_golds_of(before, after)
    limit = min(before.result.max_tokens, after.result.max_tokens)
    return before.cut_at(limit), after.cut_at(limit)


def pair(
    before: StoredEvaluation, after: StoredEvaluation, keys: Iterable[Key] | None = None
) -> tuple[Outcomes, Outcomes]:
    """Give both sides' outcomes on these problems, or on all, with one entry for each set of copies.

    Plain repeats count once. Rewordings each count in the mean, and together as one in its interval.
    """
    clusters: dict[int, dict[ProblemKey, list[Key]]] = defaultdict(lambda: defaultdict(list))
    for key in before.responses if keys is None else keys:
        clusters[before.clusters[key]][before.wordings[key].plain].append(key)
    weights = np.array([min(len(wordings), _MOST_WEIGHT) for wordings in clusters.values()], dtype=float)
    weights /= weights.mean()

    cap = before.token_cap

    def outcomes(side: StoredEvaluation) -> Outcomes:
        means = [
            np.mean(
                [
                    np.mean([_figures(one, cap) for key in same for one in side.responses[key]], axis=0)
                    for same in wordings.values()
                ],
                axis=0,
            )
            for wordings in clusters.values()
        ]
        accuracy, best, runaways = (_linearised(shares, weights) for shares in np.transpose(means)[:3])
        tokens, thinking, capped = np.transpose(means)[3:] * weights
        return Outcomes(accuracy, tokens, thinking, best, runaways, capped, cap)

    return outcomes(before), outcomes(after)


def _figures(response: Measured, cap: int) -> tuple[float, ...]:
    correct, tokens, thinking, unknown, counted = response
    runaway, capped = unknown == "cut_off" and tokens >= cap, min(tokens, cap) if counted else cap
    return correct, correct or bool(unknown), runaway, tokens, thinking, capped


def _linearised(values: Values, weights: Values) -> Values:
    """Give values whose plain mean, and its variance, are those of the weighted mean of these."""
    if np.ptp(weights) == 0:
        return values
    mean = np.mean(values * weights)
    linear: Values = mean + weights * (values - mean)
    return linear


def _verifier_difference(before: StoredEvaluation, after: StoredEvaluation) -> str | None:
    if (names := (before.verifier["name"], after.verifier["name"]))[0] != names[1]:
        return "their verifiers differ ({} and {}). Use the same --verifier for both.".format(*names)
    first, second = before.verifier["options"], after.verifier["options"]
    for name in first:
        if first[name] != second.get(name, first[name]):  # a later release may add an option
            values = f"{first[name]!r:.60} and {second[name]!r:.60}"
            return f"their verifiers differ in verifier.{name} ({values}). Use the same for both."
    return None


def _difference(before: StoredEvaluation, after: StoredEvaluation) -> str | None:
    if (measures := (before.result.measure, after.result.measure))[0] != measures[1]:
        return "one measures {} and the other {}. Use --gold self for both, or for neither.".format(*measures)
    if unmatched := before.responses.keys() ^ after.responses.keys():
        return (
            f"their problems differ ({len(before.responses):,} and {len(after.responses):,}, of which "
            f"{len(unmatched):,} have no match). Evaluate both with the same --data and --limit."
        )
    if before.is_maths and before.extract != after.extract:
        return (
            f"their graders differ ({before.extract} and {after.extract}). Use the same --extract for both."
        )
    return None


def against_golds_of(original: StoredEvaluation, other: StoredEvaluation) -> StoredEvaluation:
    """View an evaluation of the same problems as if it had had the original's golds. Nothing is written."""
    golds = {ProblemKey.stored_in(rows[0]).prompt: rows[0]["gold"] for rows in original.groups()}
    if all(golds[ProblemKey.stored_in(rows[0]).prompt] == rows[0]["gold"] for rows in other.groups()):
        return other
    if other.verifier["name"] not in _BY_ANSWERS:
        raise InputError(
            f"'{original.folder}' and '{other.folder}' cannot be compared: each took its golds from its own "
            f"samples. Evaluate the second with --gold {original.folder}."
        )
    verifier = BUILT_IN[other.verifier["name"]].parse(other.verifier["options"])

    def scored(row: Row) -> Row:
        gold = golds[ProblemKey.stored_in(row).prompt]
        if gold != row["gold"] and row["answer"] is not None:
            agrees = bool(gold) and verifier.same_answer(gold, row["answer"])
            row = row | {"correct": agrees, "status": "correct" if agrees else "wrong", "reason": ""}
        return row | {"gold": gold}

    return other.graded_as(scored, verifier)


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
