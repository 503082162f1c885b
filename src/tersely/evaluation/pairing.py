"""Matching two stored evaluations problem by problem, and refusing those that measure different things."""

import logging
from dataclasses import replace

import numpy as np

from tersely.config.schema import Goal
from tersely.errors import InputError
from tersely.evaluation.agreement.regrading import against_golds_of
from tersely.evaluation.comparison import Comparison, Outcomes, judge
from tersely.evaluation.stored import Key, StoredEvaluation
from tersely.inference.settings import Sampling
from tersely.prompting import PromptSettings

log = logging.getLogger(__name__)


def on_equal_terms(before: StoredEvaluation, after: StoredEvaluation) -> StoredEvaluation:
    """Give the second evaluation as it is to be compared: in agreement, against the first one's golds."""
    _refuse(before, after, _verifier_difference(before, after) or _difference(before, after))
    return against_golds_of(before, after) if before.result.measure == "agreement" else after


def pair(before: StoredEvaluation, after: StoredEvaluation) -> tuple[Outcomes, Outcomes]:
    """Match two evaluations' problems by question and gold, in any order. Repeats count as one problem."""
    _refuse(before, after, _difference(before, after))
    repeats: dict[tuple[str, str, str], list[Key]] = {}
    for key in before.means:
        repeats.setdefault(key[:3], []).append(key)

    def outcomes(side: StoredEvaluation) -> Outcomes:
        means = [np.mean([side.means[key] for key in keys], axis=0) for keys in repeats.values()]
        return Outcomes(*np.transpose(means))

    return outcomes(before), outcomes(after)


def compare_stored(before: StoredEvaluation, after: StoredEvaluation, goal: Goal) -> Comparison:
    after = on_equal_terms(before, after)
    outcomes = pair(before, after)
    if (versions := (before.verifier["version"], after.verifier["version"]))[0] != versions[1]:
        log.warning(
            "The evaluations had other versions of the verifier (%s and %s), which may grade otherwise.",
            *versions,
        )
    names = [name for name in Sampling.model_fields if before.settings.get(name) != after.settings.get(name)]
    prompts = [side.record["config"].get("prompt", {}) for side in (before, after)]
    names += [
        f"prompt.{n}"
        for n in PromptSettings.model_fields
        if (prompts[0].get(n) or None) != (prompts[1].get(n) or None)
    ]
    names += sorted({*before.record.get("refused", ())} ^ {*after.record.get("refused", ())} - {*names})
    if names:
        log.warning("The evaluations differ in %s, which may explain part of the change.", ", ".join(names))
    (thinking_before, reply_before), (thinking_after, reply_after) = before.token_split, after.token_split
    return replace(
        judge(*outcomes, goal, before.result.measure),
        no_majority=before.result.no_majority,
        thinking_tokens_before=thinking_before,
        thinking_tokens_after=thinking_after,
        reply_tokens_before=reply_before,
        reply_tokens_after=reply_after,
        left_out=before.record.get("left_out", []),
    )


def _refuse(before: StoredEvaluation, after: StoredEvaluation, difference: str | None) -> None:
    if difference:
        raise InputError(f"'{before.folder}' and '{after.folder}' cannot be compared: {difference}")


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
    if unmatched := before.means.keys() ^ after.means.keys():
        return (
            f"their problems differ ({len(before.means):,} and {len(after.means):,}, of which "
            f"{len(unmatched):,} have no match). Evaluate both with the same --data and --limit."
        )
    if before.is_maths and before.extract != after.extract:
        return (
            f"their graders differ ({before.extract} and {after.extract}). Use the same --extract for both."
        )
    if (limits := (before.result.max_tokens, after.result.max_tokens))[0] != limits[1]:
        return "their token limits differ ({} and {}). Use the same --max-tokens for both.".format(*limits)
    return None
