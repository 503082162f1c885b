"""The prompts for critiques and refinements, which users can replace, and how one is cut to fit a context."""

import re
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

from pydantic import AfterValidator

from tersely.core.errors import suggest
from tersely.core.options import Options

# The braces of a LaTeX command, as in \boxed{answer}, are text.
_SLOT = re.compile(r"(\\[a-zA-Z]+)?\{([a-z_]{3,})\}")
_GAP = "\n[...]\n"

_VERDICT = re.compile(
    r"\b(?:verdict|conclusion)\b[^\n]{0,40}?\b(incorrect|not correct|wrong|correct|right)\b", re.I
)

_REVIEW = (
    "Go through the solution step by step, and say where it first goes wrong and why. "
    'End with the line "Verdict: correct" or "Verdict: incorrect".'
)
# For tasks where the whole reply is the answer, so that working in it would make it wrong.
ANSWER_AGAIN = "{response}\n\n{critique}\n\n{problem}\nAnswer in the form that was asked for."


def _template(*required: str, optional: Sequence[str] = ()) -> AfterValidator:
    """Make a validator which checks that a template has each required {name}, and no unknown one."""

    def check(text: str) -> str:
        known = [*required, *optional]
        for command, name in _SLOT.findall(text):
            if not command and name not in known:
                raise ValueError(f"nothing fills {{{name}}} here. {suggest(name, known)}")
        if missing := [name for name in required if f"{{{name}}}" not in text]:
            raise ValueError(f"the _template leaves out {{{missing[0]}}}. Add it.")
        return text

    return AfterValidator(check)


class Prompts(Options):
    """These templates say what the critic and the writer are told. {verdict} is `correct` or `incorrect`.

    Attributes:
        indicative: The critique that gives only the verdict.
        ground_truth: The critique that gives the verdict and the gold.
        verifier: The critique that gives the verdict and the verifier's reason.
        cot: The request for a critic's review, with the gold.
        cot_without_gold: The same request when `critic_sees_gold` is off.
        refinement: The request to answer again, given the earlier response and its critique.
    """

    indicative: Annotated[str, _template(optional=["verdict"])] = "This solution is {verdict}."
    ground_truth: Annotated[str, _template("gold", optional=["verdict"])] = (
        "This solution is {verdict}. The right answer is {gold}."
    )
    verifier: Annotated[str, _template("reason", optional=["verdict"])] = (
        "This solution is {verdict}. {reason}"
    )
    cot: Annotated[str, _template("problem", "response", optional=["gold", "verdict"])] = (
        "Review a solution to a problem.\n\nProblem:\n{problem}\n\nSolution:\n{response}\n\n"
        "The right answer is {gold}.\n\n" + _REVIEW
    )
    cot_without_gold: Annotated[str, _template("problem", "response", optional=["verdict"])] = (
        "Review a solution to a problem.\n\nProblem:\n{problem}\n\nSolution:\n{response}\n\n" + _REVIEW
    )
    # Small models echo headings and talk of an earlier attempt, so it has neither. The problem comes last.
    refinement: Annotated[str, _template("problem", "critique", optional=["response"])] = (
        "{response}\n\n{critique}\n\n{problem}\nShow the working briefly, and end with the answer."
    )


def stated_verdict(review: str) -> bool | None:
    """Tell whether a review ends by calling the solution correct. Return None if it does not say."""
    verdicts = _VERDICT.findall(review)
    return verdicts[-1].lower() in ("correct", "right") if verdicts else None


def fill(text: str, values: Mapping[str, str]) -> str:
    """Fill a _template in one pass, so that braces in a value are left alone."""
    return _SLOT.sub(lambda slot: (slot[1] or "") + _braced(slot, values), text)


def shorten_to_fit(
    values: Mapping[str, str], order: Sequence[str], fits: Callable[[Mapping[str, str]], bool]
) -> dict[str, str] | None:
    """Cut from the middle of the values in `order`, no more than `fits` needs. Return None if none fits."""
    values = dict(values)
    if fits(values):
        return values
    for name in order:
        text, values[name] = values[name], _GAP
        if fits(values):
            break
    else:
        return None

    def cut_by(characters: int) -> dict[str, str]:
        kept = len(text) - characters
        return {**values, name: text[: kept // 2] + _GAP + text[kept // 2 + characters :]}

    return cut_by(bisect_left(range(len(text)), True, lo=1, key=lambda characters: fits(cut_by(characters))))


def _braced(slot: re.Match[str], values: Mapping[str, str]) -> str:
    """Return what replaces one {name}. After a LaTeX command, or if nothing fills it, the braces stay."""
    value = values.get(slot[2], slot[2])
    return value if slot[2] in values and not slot[1] else f"{{{value}}}"
