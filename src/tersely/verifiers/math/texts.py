"""Answers that are compared as they are written, and never worked out: choices, words, times and codes."""

import re

from tersely.verifiers.math.arithmetic import is_grouped_number
from tersely.verifiers.math.choices import listed_choices, named_choice
from tersely.verifiers.math.latex import as_words

_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-]+[^\W\d_]+)*")
_LETTERS = re.compile(r"[^\W\d_]+(?: [^\W\d_]+)*")
_CLOCK = re.compile(r"0?(\d{1,2}:\d\d) ?(?:([ap])\.?m\.?)?", re.IGNORECASE)
# A date, a version, a telephone number, a score or a row of numbers.
_FIELDS = re.compile(r"\d+(?:-\d+)+|\d+(?:/\d+){2,}|\d+(?:\.\d+){2,}|\d+(?: \d+)+")
# Maths never writes a digit straight after a letter, except in 1e5.
_CODE = re.compile(r"(?!\d+[eE]\d+$)(?=.*[a-zA-Z]\d|[A-Z]{2,}-\d)[a-zA-Z\d-]+")


def same_text(gold: str, answer: str, *, marked_as_text: bool) -> bool | None:
    """Compare two answers, or return None if they are for arithmetic or algebra to settle."""
    if re.fullmatch(r"[A-J]|\([A-Ja-j]\)", gold):
        return named_choice(answer) == gold.strip("()").upper()
    if any(map(listed_choices, (gold, answer))) and None not in (letters := [*map(_choices, (gold, answer))]):
        return letters[0] == letters[1]
    if (gold_time := _CLOCK.fullmatch(gold)) and (time := _CLOCK.fullmatch(answer)):
        halves = {half.lower() for half in (gold_time[2], time[2]) if half}
        return gold_time[1] == time[1] and len(halves) < 2
    if _CLOCK.fullmatch(gold) and re.fullmatch(r"\d+:\d+", answer):  # 10:30 is not 1:3
        return False
    if _has_fields(gold) or (_has_fields(answer) and not re.fullmatch(r"\d+-\d+", answer)):
        return _fields(gold) == _fields(answer)
    if _CODE.fullmatch(gold) or _CODE.fullmatch(answer):
        return gold.casefold() == answer.casefold()
    if _WORDS.fullmatch(gold) and (len(gold) > 3 or marked_as_text or gold.lower() in ("yes", "no")):
        return as_words(gold) == as_words(answer)
    if len(gold) > 1 and _LETTERS.fullmatch(gold) and _LETTERS.fullmatch(answer) and not _is_product(gold):
        return as_words(gold) == as_words(answer)
    return None


def _choices(text: str) -> set[str] | None:
    """Read `A, C and D`, or `ACD`. Letters in another order, as in `CAD`, are a word or a sequence."""
    joined = re.fullmatch("[A-J]+", text) and list(text) == sorted(set(text))
    return set(text) if joined else listed_choices(text)


def _has_fields(text: str) -> bool:
    return _FIELDS.fullmatch(text) is not None and not is_grouped_number(text)


def _fields(text: str) -> list[str] | str:
    """Split a date or the like at any separator. Two fields stay whole, since 3-4, 3/4 and 3.4 differ."""
    fields = [field.lstrip("0") for field in re.split(r" ?[-/.] ?|,? |,", text)]
    return fields if len(fields) > 2 else re.sub(" ?- ?", "-", text)


def _is_product(letters: str) -> bool:
    """Tell whether letters are a product of variables, like xy, and not a word, like "on"."""
    return letters.islower() and (letters in ("ab", "ba", "uv", "vu") or not re.search("[aeiou]", letters))
