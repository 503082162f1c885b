"""Problems that occur twice: within the data, or in both the data and the evaluation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tersely.types import Problem
from tersely.verifiers.math.equivalence import equivalent


@dataclass(frozen=True)
class Repeat:
    """A repeat is a problem `id` that asks what `same_as` does. With a `conflict`, their golds differ."""

    id: str
    same_as: str
    conflict: bool


def find_repeats(problems: Sequence[Problem], among: Sequence[Problem] | None = None) -> list[Repeat]:
    """Find repeats of an earlier problem, or of one `among` others. Case and spacing make no difference."""
    seen = {_key(problem): problem for problem in reversed(among or ())}
    repeats = []
    for problem in problems:
        key = _key(problem)
        first = seen.setdefault(key, problem) if among is None else seen.get(key, problem)
        if first is not problem:
            agree = equivalent(first.gold, problem.gold, symbolic=lambda *_: False)
            repeats.append(Repeat(problem.id, first.id, not agree))
    return repeats


def describe_repeats(duplicates: Sequence[Repeat], overlap: Sequence[Repeat]) -> Iterator[str]:
    if duplicates:
        yield f"Repeated problems, which weigh more in training ({len(duplicates):,}): {_listed(duplicates)}."
    if conflicts := [repeat for repeat in duplicates if repeat.conflict]:
        yield f"Repeats with another gold ({len(conflicts):,}): {_listed(conflicts)}. Fix one of each."
    if overlap:
        yield (
            f"Problems that are also in the evaluation data ({len(overlap):,}): {_listed(overlap)}. "
            "Remove them, or the evaluation will flatter the model."
        )


def _key(problem: Problem) -> str:
    turns = (message["content"] for message in problem.messages if message["role"] != "system")
    return "".join(" ".join(turns).casefold().split()).rstrip(".?")


def _listed(repeats: Sequence[Repeat]) -> str:
    return ", ".join(f"line {r.id} (as {r.same_as})" for r in repeats[:5]) + ", ..." * (len(repeats) > 5)
