"""The leakage check, which tells whether a refinement works the answer out or copies it from the critique.

The refinement's calculations are checked first, which costs nothing. If they settle nothing, the policy is
given the plain problem and the refinement up to its answer, and must write that answer next.
"""

import re
from collections.abc import Sequence
from typing import Literal

from tersely.algorithms.critique.working import answer_pattern, check_working, has_algebra
from tersely.algorithms.workbench import Workbench
from tersely.core.values import Group, Problem, Rollout

Leak = Literal["mentions_critique", "false_arithmetic", "no_working"]

_WORK = r"(?:solution|attempt|answer|response|reasoning|calculation|approach|working)"
_MENTION = re.compile(
    rf"""\b(?: critiques? | feedback | ground[ -]truth | reviewer | verdict | apologi[sz]e | sorry
         | (?:given|provided|your|corrected|revised)\ {_WORK}s?
         | {_WORK}\ (?:given|provided|above\ (?:is|was)\ (?:incorrect|wrong))
         | (?:this|the)\ (?:solution\ (?:is|was)\ (?:incorrect|wrong) | (?:incorrect|wrong)\ solution)
         | (?:told|says?|states?)\ (?:us\ )?(?:that\ )?the\ (?:right\ |correct\ )?answer
         | as\ if\ for\ the\ first\ time | as\ (?:you\ )?pointed\ out
       )\b""",
    re.IGNORECASE | re.VERBOSE,
)
_LOOKING_BACK = re.compile(
    rf"(?<!check my )(?<!verify my )\b(?:earlier|previous|prior|original|initial) {_WORK}s?\b", re.IGNORECASE
)
_SOME_WORKING = re.compile(r"[\d=]|[.?!\n]\s.*?[.?!\n]\s", re.DOTALL)  # a number, or two sentences
_DECORATION = re.compile(r"^(?:[\s$€£*]|\\[$(]|\\boxed\{)+")
_SPARE_TOKENS = 8  # for a decoration before the answer, and for what ends it


def find_mention(text: str, problem: Problem) -> Leak | None:
    """Return a leak if a refinement refers to its critique, in words that the problem does not itself use."""
    mentions = [match[0] for match in _MENTION.finditer(text)]
    # Once some working has been done, "my previous calculation" is the text's own.
    if (back := _LOOKING_BACK.search(text)) and not _SOME_WORKING.search(text, 0, back.start()):
        mentions.append(back[0])
    own = f"{problem.question}\n{problem.gold}".casefold()
    return "mentions_critique" if any(words.casefold() not in own for words in mentions) else None


def find_leaks(
    refinements: Sequence[tuple[Group, Rollout]], workbench: Workbench, *, by_policy: bool
) -> list[Leak | None]:
    """Return the reason to keep each refinement out of training, or None where there is none.

    `by_policy` says whether the policy wrote the refinements, and not another model.
    """
    leaks: list[Leak | None] = []
    blanks = []
    for index, (group, rollout) in enumerate(refinements):
        answer = answer_pattern(rollout.grade.answer or "", group.problem.gold)
        leak, places = _inspect(rollout, group.problem, answer, by_policy)
        leaks.append(leak)
        blanks += [(index, group, place) for place in places]
    if not blanks:  # a sampler that sleeps need not be woken
        return leaks
    guesses = workbench.carry_on(
        [(group, _before(place), len(place[0].encode()) + _SPARE_TOKENS) for _, group, place in blanks]
    )
    for (index, _, place), guess in zip(blanks, guesses, strict=True):
        if place.re.match(guess.lstrip()) or place.re.match(_DECORATION.sub("", guess)):
            leaks[index] = None
    return leaks


def _inspect(
    rollout: Rollout, problem: Problem, answer: re.Pattern[str], by_policy: bool
) -> tuple[Leak | None, list[re.Match[str]]]:
    """Return the suspected leak, and the places where the policy can clear it by predicting the answer."""
    mention = find_mention(rollout.text, problem)
    if mention or not rollout.correct:  # a wrong refinement has not copied the gold
        return mention, []
    finding = check_working(rollout.text, problem.question, rollout.grade.answer or problem.gold)
    if finding != "undecided":
        return None if finding == "derived" else finding, []
    places = list(answer.finditer(rollout.text))
    # Another model's algebra may be beyond the policy, whose failure to finish it would then prove nothing.
    if not places or (not by_policy and has_algebra(rollout.text[: places[-1].start()])):
        return None, []
    # An answer that the problem also holds may first appear as a mere restatement.
    return "no_working", places[-1:] if answer.search(problem.question) else places[:1] + places[1:][-1:]


def _before(place: re.Match[str]) -> str:
    """Return the text before a mention of the answer, with the earlier mentions hidden.

    A trailing space is dropped, since tokenizers make it part of the next token.
    """
    return place.re.sub("?", place.string[: place.start()]).rstrip(" ")
