"""Recognising the letter of a multiple-choice answer, however it is written."""

import re
from collections.abc import Sequence

from tersely.verifiers.math.latex import as_words, normalise, plain_text

_NOUN = r"(?i:(?:the )?(?:option|choice|letter|answer)s? )"
_LETTER = rf"{_NOUN}?[(\[]?([A-J])[)\]]?"
_ONE = re.compile(
    rf"{_NOUN}?(?:\(([A-J])\)|\[([A-J])\]|([A-J])(?:[.):]|$|(?= \((?:\d|\w\w)|(?: [-–—]|,) [a-zA-Z]{{2}})))"
    r"(?=[\s,.:]|$)"
)
_ANOTHER = re.compile(
    rf"\b(?:or|and) {_LETTER}(?!\w)|(?<![\w°] )(?<!\w)[A-J][).:](?!\w)|\([A-J]\)|{_NOUN}[A-J]\b"
)
_SEVERAL = re.compile(rf"{_LETTER}(?:(?:[,;] ?(?:and )?| and | ?& ?| ){_LETTER})+")
_LONGEST_CHOICE = 1000


def begins_with_choice(text: str) -> bool:
    return bool(_ONE.match(text) or _SEVERAL.fullmatch(text))


def named_choice(text: str) -> str | None:
    """Return the letter if a text names exactly one choice, as `(B)` and `B) argon` do, or else None."""
    if re.fullmatch(rf"{_NOUN}?[(\[]?[a-j][.)\]]?", text):
        text = text.upper()
    choice = _ONE.match(text)
    if choice is None or _ANOTHER.search(text, choice.end()):
        return None
    return choice[1] or choice[2] or choice[3]


def listed_choices(text: str) -> set[str] | None:
    """Return the letters of a list such as `A, C and D`, or None if the text is no such list."""
    return set(re.findall(r"\b[A-J]\b", text)) if _SEVERAL.fullmatch(text) else None


def bare_choice(reply: str) -> str | None:
    """Return the letter of a reply that is one choice and nothing more, such as `D) yolk sac`."""
    line = reply.strip().strip("*")
    return None if "\n" in line or not _ONE.match(line) else named_choice(line)


def letter_of(answer: str, choices: Sequence[str]) -> str | None:
    """Return the letter of the one choice whose text is the answer.

    It returns None if no choice or several match, or if the answer is a letter already.
    """

    def key(text: str) -> str:
        return as_words(plain_text(normalise(text[:_LONGEST_CHOICE]))).replace(" ", "")

    if not choices or re.fullmatch(r"\(?[a-j]\)?", key(answer)):
        return None
    letters = [chr(ord("A") + index) for index, choice in enumerate(choices) if key(choice) == key(answer)]
    return letters[0] if len(letters) == 1 else None
