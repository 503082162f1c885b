"""Matching two stored evaluations problem by problem, and refusing those that measure different things."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from tersely.data.wording import Wording
from tersely.errors import InputError
from tersely.evaluation.agreement.regrading import against_golds_of
from tersely.evaluation.comparison import Outcomes
from tersely.evaluation.intervals import Values
from tersely.evaluation.stored import Key, Measured, StoredEvaluation
from tersely.evaluation.verdict.earlier_releases import by_one_verifier, in_equal_detail

_MOST_WEIGHT = 5  # of one problem's rewordings, or enough of them would outweigh the rest of the test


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
    clusters: dict[int, dict[Wording, list[Key]]] = defaultdict(lambda: defaultdict(list))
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
