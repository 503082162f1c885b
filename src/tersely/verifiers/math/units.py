"""Separating a quantity from its unit."""

import re

from tersely.verifiers.math.latex import plain_text

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SPELLINGS = {
    "%": "percent pct", "degree": "deg", "radian": "rad", "second": "s sec", "minute": "min", "hour": "h hr",
    "day": "", "week": "", "month": "", "year": "yr", "mm": "millimeter millimetre",
    "cm": "centimeter centimetre", "m": "meter metre", "km": "kilometer kilometre", "inch": "in inche",
    "foot": "ft feet", "yard": "yd", "mile": "mi", "mg": "milligram", "g": "gram", "kg": "kilogram",
    "ounce": "oz", "pound": "lb", "ton": "tonne", "ml": "milliliter millilitre", "l": "liter litre",
    "gallon": "gal", "dollar": "usd", "cent": "", "am": "", "pm": "",
}  # fmt: skip
_MEASURES = {spelling: unit for unit, others in _SPELLINGS.items() for spelling in (unit, *others.split())}
_POWER_WORDS = {"square": "2", "sq": "2", "cubic": "3"}
_CHANGE_THE_VALUE = {
    "sin", "cos", "tan", "log", "ln", "exp", "sqrt", "pi", "or", "and", "not", "squared", "cubed",
    "factorial", "halves", "thirds", "fourths", "fifths", "tenths", "hundredths", "most", "least", "zero",
}  # fmt: skip

_POWER = r"(?:\^\{?-?\d\}?)?"
_UNIT = re.compile(
    rf"""(?P<value>.*?[\d}})a-z])
         (?P<unit>(?: \s?% | \s?/?\s?\\text\{{[^{{}}\d]*\}}{_POWER} | \s\([a-zA-Z\ ]{{3,}}\) )+)""",
    re.VERBOSE,
)
_BRACKETED = re.compile(r" \((?P<unit>(?:\\text\{ ?)?(?P<first>[a-zA-Z]+|%)[^()+-]*)\)$")
_PLAIN_UNIT = re.compile(
    rf"(?P<value>[^a-zA-Z]*?(?:(?:\\[a-z]+|e(?=[-\d]))[^a-zA-Z]*?)*)"
    rf"(?P<unit>\s(?:[a-zA-Z]{{2,}}|[mgshL])(?![a-zA-Z]){_POWER}(?:[ /][a-zA-Z'.]+{_POWER})*)"
)


def split_unit(answer: str) -> tuple[str, frozenset[str]]:
    """Return the quantity, and the known measures in its unit. A counted noun such as "apples" is dropped."""
    if (bracketed := _BRACKETED.search(answer)) and bracketed["first"].lower() in _MEASURES:
        answer = f"{answer[: bracketed.start()]} {bracketed['unit']}"
    match = len(answer) < 200 and (_UNIT.fullmatch(answer) or _PLAIN_UNIT.fullmatch(answer))
    if not match or not re.search(r"\d|\\pi", match["value"]):
        return answer, frozenset()
    words = re.findall(r"[a-z]+|%", plain_text(match["unit"]).lower().replace(".", ""))
    if _CHANGE_THE_VALUE & set(words):
        return answer, frozenset()
    value = match["value"].strip()
    for word in words:
        if word in _SCALES:
            value = rf"({value})\times 10^{{{_SCALES[word]}}}"
    # Past the first word, "in" and "s" are prose: "3 apples in Tom's bag".
    kept = [word for word in words if word not in _POWER_WORDS]
    named = kept[:1] + [word for word in kept[1:] if word not in ("in", "s")]
    measures = (_MEASURES.get(word) or _MEASURES.get(word.removesuffix("s")) for word in named)
    power = _unit_power(match["unit"], words)
    return value, frozenset(f"{measure}{power}" for measure in measures if measure)


def _unit_power(unit: str, words: list[str]) -> str:
    """Find the power of a unit, such as 2 in square cm. In a rate it is unclear, and is left out."""
    if "/" in unit or "per" in words:
        return ""
    written = re.search(r"\^\{?(\d)", unit)
    spoken = (_POWER_WORDS[word] for word in words if word in _POWER_WORDS)
    return written[1] if written else next(spoken, "")


def is_measure(word: str) -> bool:
    """Tell whether a word names a known unit or a scale, such as "miles" or "million"."""
    return len(word) > 2 and (word in _SCALES or word in _MEASURES or word.removesuffix("s") in _MEASURES)
