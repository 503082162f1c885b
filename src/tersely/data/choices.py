"""Multiple-choice problems: listing the choices, and finding the gold's letter."""

import random
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from string import ascii_uppercase
from typing import Any

from tersely.data.columns import Layout
from tersely.rows import UnusableRowError, cell, encodable, unpack
from tersely.seeds import derive_seed

_LETTERS = ascii_uppercase[:10]
_OWN_LABEL = re.compile(r"\(?([A-Ja-j])\s?[).:]\s+")


def read_choices(
    row: Mapping[str, Any], layout: Layout, first_index: int | None, *, with_gold: bool = True
) -> tuple[list[str], str] | None:
    """Read the choices' texts and the gold's letter, or None if the row has no choices."""
    answer = cell(row, layout.answer)
    if layout.distractors:
        texts = [
            _text(answer),
            *(_text(value) for name in layout.distractors if _text(value := cell(row, name))),
        ]
        if not texts[0] or not 2 <= len(texts) <= len(_LETTERS):
            raise UnusableRowError("it lacks its right choice or its wrong ones")
        # The same order on every machine, and no letter more often right than another.
        order = random.Random(derive_seed("choices", *texts)).sample(range(len(texts)), len(texts))
        return [texts[index] for index in order], _LETTERS[order.index(0)]
    if not (listed := _listed(row, layout)):
        return None
    labels, texts = listed
    return texts, _letter(answer, labels, texts, first_index) if with_gold else ""


def listing(texts: Sequence[str]) -> str:
    listed = "\n".join(f"{letter}) {text}" for letter, text in zip(_LETTERS, texts, strict=False))
    return f'{listed}\n\nEnd with "Answer:" and the letter of the right choice.'


def first_index(rows: Sequence[Mapping[str, Any]], layout: Layout) -> int | None:
    """Find the number that stands for the first choice.

    Numeric golds are positions from 0, unless the whole file shows that they count from 1 or are texts.
    """
    numbered = []
    for row in rows if layout.choices else ():
        gold = _text(cell(row, layout.answer)).removesuffix(".0")
        with suppress(UnusableRowError):
            if re.fullmatch("[0-9]{1,9}", gold) and (listed := _listed(row, layout)):
                numbered.append((gold, listed[1]))
    beyond = any(int(gold) > len(texts) for gold, texts in numbered)
    if beyond and all(gold in texts for gold, texts in numbered):
        return None
    reaches_last = any(int(gold) == len(texts) for gold, texts in numbered)
    return int(reaches_last and all(int(gold) > 0 for gold, _ in numbered))


def _listed(row: Mapping[str, Any], layout: Layout) -> tuple[list[str], list[str]] | None:
    """Read the choices' own labels, if they have any, and their texts. They fill one column, or one each."""
    values = [unpack(cell(row, column)) for column in layout.choices]
    if len(values) > 1:
        while values and not _text(values[-1]):
            values.pop()
    value = values[0] if len(layout.choices) == 1 else values
    if not value:
        return None
    labels: Any = []
    if isinstance(value, Mapping):
        labels, value = (
            (value["label"], value["text"]) if {"label", "text"} <= {*value} else (value, [*value.values()])
        )
    if not isinstance(value, list) or not 2 <= len(value) <= len(_LETTERS):
        raise UnusableRowError(f"its choices are not a list of 2 to {len(_LETTERS)} entries")
    texts = [_text(text) for text in value]
    marks = [mark for text in texts if (mark := _OWN_LABEL.match(text))]
    if "".join(mark[1].upper() for mark in marks) == _LETTERS[: len(texts)]:
        texts = [text[mark.end() :] for text, mark in zip(texts, marks, strict=True)]
    return [str(label).upper() for label in labels], texts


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
