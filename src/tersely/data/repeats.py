"""Problems that occur twice: within the data, or in both the data and the evaluation."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tersely.data.wording import Wording, plainly
from tersely.types import Problem


@dataclass(frozen=True)
class Repeat:
    """A repeat is a problem `id` that asks what `same_as` does. With a `conflict`, their golds differ."""

    id: str
    same_as: str
    conflict: bool


def find_repeats(
    problems: Sequence[Problem],
    among: Sequence[Problem] | None = None,
    same: Callable[[str, str], bool] = operator.eq,
) -> list[Repeat]:
    """Find repeats of an earlier problem, or of one `among` others. Case and spacing make no difference."""
    others = among or ()
    keys = [plain._replace(gold="") for plain in plainly([*map(Wording.of, (*others, *problems))])]
    seen = dict(reversed([*zip(keys, others, strict=False)]))
    repeats = []
    for key, problem in zip(keys[len(others) :], problems, strict=True):
        first = seen.setdefault(key, problem) if among is None else seen.get(key, problem)
        if first is not problem:
            agree = first.gold == problem.gold or same(first.gold, problem.gold)
            repeats.append(Repeat(problem.id, first.id, not agree))
    return repeats


def describe_repeats(duplicates: Sequence[Repeat], overlap: Sequence[Repeat] = ()) -> Iterator[str]:
    if duplicates:
        yield f"Repeated problems, which weigh more in training ({len(duplicates):,}): {_listed(duplicates)}."
    if conflicts := [repeat for repeat in duplicates if repeat.conflict]:
        yield f"Repeats with another gold ({len(conflicts):,}): {_listed(conflicts)}. Fix one of each."
    if overlap:
        yield (
            f"Problems that are also in the evaluation data ({len(overlap):,}): {_listed(overlap)}. "
            "Training leaves them out, if it has others."
        )


def _listed(repeats: Sequence[Repeat]) -> str:
    return ", ".join(f"line {r.id} (as {r.same_as})" for r in repeats[:5]) + ", ..." * (len(repeats) > 5)
