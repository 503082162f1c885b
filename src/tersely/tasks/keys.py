"""The one definition of "the same problem", which splits, verdicts, votes and trained models all go by."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tersely.chat.messages import reply_text
from tersely.core.seeds import derive_seed
from tersely.core.values import Problem

_UNSEEN = re.compile(r"[\u00ad\u200b-\u200f\u2060\ufeff]")
_NUMBERING = re.compile(
    r"\s*(?:(?:q|question|problem|exercise|task|no\.)\s*#?\d+\s*[.:)]|\d+[.)]|#\d+[.:]?|[(\[]\d+[)\]])"
    r"\s+(?=[^\W\d])"
)
_NUMBER_STYLE = re.compile(r"[,.](?:(?<=\d,)(?=\d{3}(?!\d))|(?<=\d\.)0+(?!\.?\d))")
_DOLLARS = re.compile(r"\$ ?(\d+(?:\.\d+)?)")


class ProblemKey(NamedTuple):
    """A problem's key is what tells it from another: its messages, its tools, its tests and its gold.

    Attributes:
        question: The last user message.
        gold: The data's gold. It is empty where a vote finds it, since that is no part of the problem.
        context: A hash of its earlier turns, its tools and its tests.
        system: A hash of its system messages.
        steps: A hash of the conversation up to each of the model's turns. The last is of the whole prompt.
    """

    question: str
    gold: str
    context: str
    system: str = ""
    steps: tuple[str, ...] = ()

    @classmethod
    def of(cls, problem: Problem) -> "ProblemKey":
        systems, steps, so_far = [], [], ""
        for turn in problem.messages:
            text = _bare(reply_text(turn))
            systems += [text] * (turn["role"] == "system")
            steps += [so_far] * (turn["role"] == "assistant")
            so_far = digest(so_far, turn["role"], text)
        gold, system = "" if problem.self_gold else problem.gold, digest(*systems) if systems else ""
        return cls(problem.question, gold, problem.context, system, (*steps, so_far))

    @classmethod
    def stored_in(cls, row: Mapping[str, Any]) -> "ProblemKey":
        """Read the key from a stored row, which leaves out the hashes that are empty."""
        hashes = row.get("context", ""), row.get("system", ""), tuple(row.get("steps", ()))
        return cls(row["problem"], row["gold"], *hashes)

    def to_store(self) -> dict[str, Any]:
        hashes = {"context": self.context, "system": self.system, "steps": [*self.steps]}
        return {"problem": self.question, "gold": self.gold} | {k: v for k, v in hashes.items() if v}

    @property
    def prompt(self) -> tuple[str, str]:
        """The part that decides the original's answer. A voted gold's `context` has the system message."""
        return self.question, self.context

    @property
    def plain(self) -> "ProblemKey":
        """The key without case, spacing, list numbers or number style. Two plain copies share it."""
        return ProblemKey(_bare(self.question), folded(self.gold), self.context, self.system)


def plain_keys(problems: Sequence[ProblemKey]) -> list[ProblemKey]:
    """Give the plain wordings, with a system message only where it may be the problem.

    A question that always has one gold is the same under any system message. Otherwise, as with "Classify
    the ticket.", that message tells problems apart.
    """
    plain, golds = [problem.plain for problem in problems], defaultdict(set)
    for one in plain:
        golds[one.prompt].add(one.gold)
    return [one._replace(system="") if one.gold and len(golds[one.prompt]) == 1 else one for one in plain]


def training_marks(trained: Sequence[ProblemKey]) -> set[str]:
    """Hash training problems, so that a test can be checked for them with none of their text at hand."""
    marks = {digest(*plain[:3]) for plain in plain_keys(trained) if not plain.system}
    return marks.union(*(problem.steps for problem in trained))


def marks_of(tested: ProblemKey) -> Iterator[str]:
    """Yield the hashes that training on this problem, or on a later step of it, would leave."""
    yield from tested.steps[-1:]
    if tested.gold or not tested.system:
        yield digest(*tested.plain[:3])


def digest(*texts: str) -> str:
    return f"{derive_seed(*texts):x}"


def folded(text: str) -> str:
    """Drop a text's case and its number in a list, and write its numbers in one style."""
    text = unicodedata.normalize("NFKC", text).casefold()
    text = text[number.end() :] if (number := _NUMBERING.match(text)) else text
    return _DOLLARS.sub(r"\1 dollars", _NUMBER_STYLE.sub("", text))


@lru_cache(maxsize=1 << 17)  # a split asks for each text several times
def _bare(text: str) -> str:
    return _UNSEEN.sub("", "".join(folded(text).split())).rstrip(".?!")
