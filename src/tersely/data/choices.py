"""Multiple-choice problems: listing the choices, and finding the gold's letter."""

import logging
import random
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any, Literal

from tersely.core.errors import InputError
from tersely.core.rows import UnusableRowError, cell, encodable, unpack
from tersely.core.seeds import derive_seed
from tersely.data.columns import Layout
from tersely.verifiers.math.choices import listed_choices

log = logging.getLogger(__name__)

_TOO_FEW_TO_TELL = 2  # in so few rows, the lack of a gold 0 does not suggest counting from 1
_LETTERS = ascii_uppercase[:10]
_OWN_LABEL = re.compile(r"\(?([A-Ja-j])\s?(?:\)|[.:](?![A-Z]\.))\s*")


@dataclass(frozen=True)
class ChoiceStyle:
    """How a file names the right choice.

    `first` is the number that stands for the first choice, or None if a number is a choice's own text.
    `several` says whether a problem can have more than one right choice.
    """

    first: int | None = None
    several: bool = False


def read_choices(
    row: Mapping[str, Any], layout: Layout, style: ChoiceStyle, *, with_gold: bool = True
) -> tuple[list[str], str] | None:
    """Return the choices' texts and the gold's letter, or None if the row has no choices.

    It raises `UnusableRowError` if the choices are malformed, or the gold is none of them.
    """
    answer = cell(row, layout.answer)
    if layout.distractors:
        wrong = [text for name in layout.distractors if (text := _text(cell(row, name)))]
        texts = [_text(answer), *wrong]
        if not texts[0] or not 2 <= len(texts) <= len(_LETTERS):
            raise UnusableRowError("it lacks its right choice or its wrong ones")
        # Shuffling keeps any letter from being right more often, and the seed gives every machine one order.
        order = random.Random(derive_seed("choices", *texts)).sample(range(len(texts)), len(texts))
        return [texts[index] for index in order], _LETTERS[order.index(0)]
    if not (listed := _listed(row, layout)):
        return None
    labels, texts = listed
    golds = _golds(answer, texts) if with_gold else []
    return texts, ", ".join(sorted({_letter(gold, labels, texts, style.first) for gold in golds}))


def listing(texts: Sequence[str], style: ChoiceStyle) -> str:
    """Write the lettered choices for a prompt, and the instruction on how to answer."""
    listed = "\n".join(f"{letter}) {text}" for letter, text in zip(_LETTERS, texts, strict=False))
    wanted = "the letters of all the right choices" if style.several else "the letter of the right choice"
    return f'{listed}\n\nEnd with "Answer:" and {wanted}.'


def find_style(
    rows: Sequence[Mapping[str, Any]], layout: Layout, chosen: Literal[0, 1, "text"] | None, file: str
) -> ChoiceStyle:
    """Work out from all rows how a file names the right choice, or raise `InputError` if that is unclear.

    `chosen` is the setting `first_choice`, which says what a numeric gold means if the rows do not show it.
    """
    numbered, several = [], False
    for row in rows if layout.choices else ():
        with suppress(UnusableRowError):
            labels, texts = _listed(row, layout) or ([], [])
            if texts:
                golds = [_text(gold).removesuffix(".0") for gold in _golds(cell(row, layout.answer), texts)]
                several |= len(golds) > 1
                numbered += [(g, texts) for g in golds if g not in labels and re.fullmatch("[0-9]{1,9}", g)]
    are_texts = all(gold in texts for gold, texts in numbered)
    if are_texts and (chosen == "text" or any(int(gold) > len(texts) for gold, texts in numbered)):
        return ChoiceStyle(None, several)
    from_0 = any(int(gold) == 0 for gold, _ in numbered)
    from_1 = any(int(gold) == len(texts) for gold, texts in numbered)
    if not numbered or from_0 != from_1:
        return ChoiceStyle(int(from_1), several)
    if isinstance(chosen, int):
        return ChoiceStyle(chosen, several)
    if not from_0 and len(layout.choices) > 1 and layout.choices[0][-1] in "01":  # as in option1, option2
        return ChoiceStyle(int(layout.choices[0][-1]), several)
    golds_say = "one gold is 0 and another is" if from_0 else "no gold is 0 or"
    or_text = ", or =text if a gold is its choice's own text" * are_texts
    doubt = (
        f"In '{file}', {golds_say} the number of choices, so it is unclear whether the choices count from 0 "
        f"or from 1. Say which with --set columns.first_choice=0 or =1{or_text}."
    )
    if from_0 or len(rows) > _TOO_FEW_TO_TELL:
        raise InputError(doubt)
    log.warning(f"{doubt} They are taken to count from 0, as is usual.")
    return ChoiceStyle(0, several)


def _golds(value: Any, texts: Sequence[str]) -> list[Any]:
    """Take apart a gold that names several choices, as a list, as `A, C` or as `AC`."""
    if isinstance(value := unpack(value), list):
        return value or [None]
    text = _text(value)
    joined = re.fullmatch("[A-J]{2,}", text) and set(text)
    return [value] if text in texts else sorted(joined or listed_choices(text) or ()) or [value]


def _split_at_labels(text: str) -> list[str]:
    """Split `a ) 48 , b ) 54`. Only the next letter in turn begins a choice."""
    starts = [0]
    for letter in _LETTERS[1:]:
        label = re.compile(rf"(?<![^\s,;])\(?{letter}\s?[).:]", re.IGNORECASE).search(text, starts[-1] + 1)
        if label is None:
            break
        starts.append(label.start())
    pieces = zip(starts, [*starts[1:], len(text)], strict=True)
    return [text[start:end].strip(" ,;\n") for start, end in pieces] if _OWN_LABEL.match(text) else []


def _listed(row: Mapping[str, Any], layout: Layout) -> tuple[list[str], list[str]] | None:
    """Read the choices' own labels, if they have any, and their texts. They fill one column, or one each."""
    values = [unpack(cell(row, column)) for column in layout.choices]
    if len(values) > 1:
        while values and not _text(values[-1]):
            values.pop()
    value: Any = values[0] if len(layout.choices) == 1 else values
    if not value:
        return None
    labels: Any = []
    if isinstance(value, str):
        value = _split_at_labels(value)
    elif _has_label_and_text(value):
        labels, value = value["label"], value["text"]
    elif isinstance(value, list) and all(map(_has_label_and_text, value)):
        labels, value = [one["label"] for one in value], [one["text"] for one in value]
    elif isinstance(value, Mapping):
        labels, value = value, [*value.values()]
    if not isinstance(value, list) or not 2 <= len(value) <= len(_LETTERS):
        raise UnusableRowError(f"its choices are not a list of 2 to {len(_LETTERS)} entries")
    texts = [_text(text) for text in value]
    marks = [mark for text in texts if (mark := _OWN_LABEL.match(text))]
    if "".join(mark[1].upper() for mark in marks) == _LETTERS[: len(texts)]:
        texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True)]
    return [str(label).upper() for label in labels], texts


def _has_label_and_text(value: Any) -> bool:
    return isinstance(value, Mapping) and "label" in value and "text" in value


def _letter(gold: Any, labels: Sequence[str], texts: Sequence[str], first_index: int | None) -> str:
    text = _text(gold).removesuffix(".0")
    letters = list(_LETTERS[: len(texts)])
    positions = [] if first_index is None else [str(first_index + i) for i in range(len(texts))]
    label = text.strip("().").upper()
    for wanted, names in ((label, labels), (text, positions), (label, letters), (text, texts)):
        if wanted in names:
            return letters[names.index(wanted)]
    raise UnusableRowError(f"its gold {text!r:.40} is none of its {len(texts)} choices")


def _text(value: Any) -> str:
    return "" if value is None else encodable(str(value).strip())
