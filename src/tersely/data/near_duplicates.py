"""Finding the problems that count as one: copies, even reworded ones, and the steps of a conversation.

Two problems with one gold are copies if they differ only in case and spacing, or if they have the same
numbers and mostly the same words. Problems from one template with other numbers are thus not copies.
"""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from tersely.data.wording import Wording, folded, plainly

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+")  # CJK has no spaces
_OPERATOR = re.compile(r"[+*/^<>×÷]|(?<![^\W\d])-")
# The share of their words that copies have in common. Where several numbers agree too, less will do.
_ALIKE, _ALIKE_WITH_NUMBERS = 0.7, 0.5
_MOST_COMPARED = 32  # of the earlier problems with a word, which bounds the time for templated data
# A short opening that goes on in many ways, such as "Hi", belongs to no one conversation.
_MOST_BRANCHES, _SHORT_OPENING = 5, 40


def cluster(problems: Sequence[Wording], *, conversations: bool = True) -> list[int]:
    """Give each problem the index of the first that it counts as one with, directly or through others."""
    firsts: dict[Wording, int] = {}
    leaders = [firsts.setdefault(plain, index) for index, plain in enumerate(plainly(problems))]

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index], index = leaders[leaders[index]], leaders[index]
        return index

    distinct = {i: plain._replace(question=folded(problems[i].question)) for plain, i in firsts.items()}
    for first, second in chain(_rewordings(distinct), _steps(problems) if conversations else ()):
        low, high = sorted((leader(first), leader(second)))
        leaders[high] = low
    return [leader(index) for index in range(len(problems))]


def shared_with(problems: Sequence[Wording], others: Sequence[Wording]) -> list[bool]:
    """Tell for each problem whether one of the `others` is a copy of it."""
    return [leader < len(others) for leader in cluster([*others, *problems])[len(others) :]]


def _steps(problems: Sequence[Wording]) -> Iterator[tuple[int, int]]:
    """Yield pairs of which the second goes on from the whole prompt of the first."""
    places = {problem.steps[-1]: index for index, problem in enumerate(problems) if problem.steps}
    branches = defaultdict(set)
    for problem in problems:
        for step, following in pairwise(problem.steps):
            branches[step].add(following)
    for index, problem in enumerate(problems):
        for step in problem.steps[:-1]:
            if step in places and (
                len(branches[step]) <= _MOST_BRANCHES or len(problems[places[step]].question) > _SHORT_OPENING
            ):
                yield places[step], index


def _rewordings(problems: dict[int, Wording]) -> Iterator[tuple[int, int]]:
    """Yield pairs with mostly the same words. Only those that share one of their rarest are compared."""
    blocks = defaultdict(list)
    for index, (text, gold, context, system, _) in problems.items():
        operators = () if gold else tuple(_OPERATOR.findall(text))  # which the gold would tell apart
        blocks[tuple(sorted(_NUMBER.findall(text))), operators, gold, context, system].append(index)
    if len(blocks) == len(problems):
        return
    counts, boilerplate = _common_words(list(problems.values()))
    for (numbers, *_), members in blocks.items():
        least = _ALIKE_WITH_NUMBERS if sum(n not in boilerplate for n in numbers) > 1 else _ALIKE
        earlier: dict[str, deque[tuple[int, set[str]]]] = defaultdict(lambda: deque(maxlen=_MOST_COMPARED))
        for index in members if len(members) > 1 else ():
            words = {*_TOKEN.findall(problems[index].question)} - boilerplate
            rarest = sorted(words, key=lambda word: (counts[word], word))
            rarest = rarest[: len(words) - math.ceil(least * len(words)) + 1]
            for other, theirs in dict(entry for word in rarest for entry in earlier[word]).items():
                if len(words & theirs) >= least * len(words | theirs):
                    yield other, index
            for word in rarest:
                earlier[word].append((index, words))


def _common_words(problems: Sequence[Wording]) -> tuple[Counter[str], set[str]]:
    """Count the problems that have each word, and find the words of an instruction that most of them share.

    A word that always comes with one gold belongs to a problem, however often that was copied.
    """
    counts: Counter[str] = Counter()
    gold_of: dict[str, str] = {}
    for text, gold, *_ in problems:
        counts.update(words := {*_TOKEN.findall(text)})
        gold_of.update({word: gold if gold_of.get(word, gold) == gold else "" for word in words})
    return counts, {word for word, count in counts.items() if 2 * count > len(problems) and not gold_of[word]}
