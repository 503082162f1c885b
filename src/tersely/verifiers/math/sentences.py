"""Finding the answer in the sentence that follows a phrase such as "the answer is".

A number is always taken whole, with its sign, fraction or power, and counts only if the words around it leave
its value alone.
"""

import re
from collections.abc import Iterator

from tersely.core.values import ExtractMode
from tersely.verifiers.math.choices import begins_with_choice, listed_choices, named_choice

_DIGITS = (
    r"(?:\d{1,3}(?:(?:,(?:\\!)?|\{,\}|\\,|[ \u00a0\u202f\u2009])\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))"
    r"(?:\.\d+)?"
)
_FRACTION = r"\\[dt]?frac\{-?\d+\}\{\d+\}"
_POWER = r"(?:(?:\^|\*\*)(?:\{-?\d+\}|-?\d+)|⁻?[⁰¹²³⁴-⁹]+)"
NUMBER = re.compile(
    rf"""(?: (?<![\w)\]])[-−]\\?\$? | (?<![\d)]\ )\b(?i:negative|neg|minus)\ \$? )?
         (?: \d+(?:[-/.]\d+){{2,}} | \d+(?::\d+)+                      # a date, a time or a ratio
           | \d+\ \d{{1,2}}/\d+ | (?:\d+\ ?)?(?:{_FRACTION}|[½¼¾])     # a mixed number
           | {_DIGITS}(?: [eE][-+]?\d+ | /\d+ | (?:\ ?(?:[x×*]|\\times|\\cdot)\ ?10)?{_POWER} )?
         )
         (?: \\?% | (?:\ (?:hundred|thousand|[mb]illion|trillion)\b)+ )?""",
    re.VERBOSE,
)

_FUNCTION = r"(?:sqrt|cbrt|log|ln|exp|sin|cos|tan|frac|binom)"
# CO2, COVID-19, x_1, and the power of a unit
_IN_A_NAME = re.compile(
    r"(?:[a-zA-Z]{2}(?<!pi)-?|[A-Z]|\w_\{?|(?:\d ?[cdkm]?m|[a-z]{2}|\\text\{[^{}]*\})\^\{?)$"
)
_CHANGED_BY_WHAT_PRECEDES = re.compile(
    rf"""(?: [\w)\]}}%!]\ ?(?:[+*/×÷·]|\*\*|\\(?:times|cdot|div|pm))\ ?\\?\$? | [\^√∛]\{{? | \}}\{{
           | (?:[\d)π]|\b[a-z]|pi)\ ?[-−]\ ?\\?\$? | \d\ x\  | \b[a-z]\(?
           | (?<![a-z]){_FUNCTION}(?:\[\d\]|_\{{?\w+\}}?)?\ ?[({{]? | \(-?[\d.]+,\ ?
           | (?:\d\ (?:plus|minus|times|over|to)|(?:divided|multiplied)\ by|twice|power(?:\ of)?)\ \$?
           | (?:%|\b(?:half|(?:third|quarter|(?:four|fif|six|eigh|ten)th)s?|percent|root|square|cube))
             \ of\ \$?
           | (?:\b(?:more|greater|larger|bigger|higher|less|fewer|smaller|lower)\ than(?:\ or\ equal\ to)?
               | (?:^|\b(?:is|be)\ )(?:at\ least|at\ most|over|under|above|below|up\ to|not)
               | \ [<>] | [≤≥≠] | \\(?:[lgn]eq?|[lg]t) | \bbetween\ \S+\ and | 不是 )\ ?\$?
         )$""",
    re.VERBOSE | re.IGNORECASE,
)
_CHANGED_BY_WHAT_FOLLOWS = re.compile(
    r"""\ ?(?:[+*×÷·]\ ?[\w(\\] | /\ ?(?:[(\\π]|pi\b|[a-z]\b(?<![hsmgl])) | \^(?!\{?\\circ) | [π√万亿千百]
          | \\(?:pi|sqrt|times|cdot)(?![a-z]) | (?:pi|sqrt)\b )
       | [a-z]\b(?<![mgshl])
       | \ (?:squared|cubed|factorial|halves|thirds|and\ a\ half|or\ (?:more|less|fewer)
            |at\ (?:most|least)|below\ zero)\b""",
    re.VERBOSE,
)
_EMPHASIS = re.compile(r"(?<![\w)])\*\*(?!\ )|(?<!\ )\*\*(?![\w(]|-\d)")
_ONLY_A_NUMBER = re.compile(r"\$(-?[\d.]*\d)\$(?!\d)|\\\( ?(-?[\d.]*\d) ?\\\)")
_CONTEXT = 40

ALTERNATIVE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may)(?: also| well)? be)\b", re.I
)
REVISION = re.compile(r"\b(?:wait|actually|wrong|mistake|error|incorrect|correct(?:ed|ion)|instead)\b", re.I)

_MATH = re.compile(r"\$\$(.+?)\$\$|\$([^$]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_SENTENCE_END = re.compile(
    r"\n|[。！？；]|，(?!\d)|(?<![ap]\.m)\.(?=\s|$)|(?:(?<=[a-z]{2})|(?<=[ $]))!|[;?]\s+(?=[A-Za-z]{1,20}\s)"
    r"|,?\s(?:because|since|as|which)\s"
)
_PROSE_WORD = re.compile(
    r"(?<![\\\w])(?!(?:sqrt|cbrt|sin|cos|tan|log|ln|exp|pi|and|or)(?![^\W\d_]))[^\W\d_]{2,}"
)
_DENIAL = re.compile(r"\b(?:not|never|neither|cannot|either|or|maybe|perhaps)\b|n't\b", re.IGNORECASE)
_QUALIFIER = re.compile(r"\A(?:about|approximately|around|exactly|roughly) ", re.IGNORECASE)
_TRUTH = re.compile(r"(?:yes|no|true|false)[.!]?", re.IGNORECASE)
_REMARK = re.compile(
    r"(?:,| \(| ?[–—]| -) ?(?!(?:and|or|plus|minus|times|pi|sqrt)\b)(?=[a-zA-Z]{2,}\b|I )"
    r"|; (?=\S+ [a-z]{2})| (?=(?:after|once|when|where|given|assuming|using|so)(?: \S+){2})"
)
_ANOTHER_CASE = re.compile(r"\b(?:and|but|then)(?: \w+){0,3}? -?\$?\d|\b(?:depends|unless)\b")
_STATES = re.compile(r"(?:\b(?:is|are|was|were|be|equals)(?: equal to| exactly| about)?|=) ?$")
# Words of other languages that make another value of the number before them.
_FOREIGN_SCALE = re.compile(
    r"[万萬亿億千百多만억천]|以[上下]|\b(?:mil|bil|tausend|тыс|млн|мил)", re.IGNORECASE
)


def answer_in(sentence: str, mode: ExtractMode) -> str | None:
    """Find the answer in a sentence such as "Tom has 8 apples". Return None if it denies or hedges."""
    if begins_with_choice(sentence):
        return sentence if listed_choices(sentence) else named_choice(sentence)
    head, *remark = _REMARK.split(sentence, maxsplit=1)
    if remark and is_value(head) and head.count("$") != 3 and head.count("(") == head.count(")"):
        if ALTERNATIVE.search(remark[0]) or REVISION.search(remark[0]):
            return None
        sentence = sentence if _ANOTHER_CASE.search(remark[0]) else head
    words, formulas = words_in(sentence), [*_MATH.finditer(sentence)]
    if _TRUTH.fullmatch(sentence) or not (words or formulas):
        return sentence
    if not words:
        return _MATH.sub(_content, sentence)
    if _DENIAL.search(_MATH.sub(" ", sentence)):
        return None
    numbers = [
        n for n in _numbers_in(sentence) if not any(f.start() <= n.start() < f.end() for f in formulas)
    ]
    if not formulas and len(numbers) < 2 and not sentence.startswith(words[0]):
        return sentence  # a value with its unit
    values = sorted([*numbers, *formulas], key=lambda value: value.start())
    stated = [value for value in values if _STATES.search(sentence[: value.start()])]
    # In a chain of equals signs, the last value is the result.
    last_is_stated = stated and stated[-1] is values[-1]
    if last_is_stated and (len(stated) == 1 or not re.search(r", | and ", sentence[stated[0].end() :])):
        values = values[-1:]
    if values and (len(values) == 1 or not numbers):
        alone = all(_stands_alone(sentence, *value.span()) for value in values)
        return ", ".join(_content(v) if v.re is _MATH else v[0] for v in values) if alone else sentence
    return last_number(sentence) if mode == "last-number" else sentence


def leading_answer(sentence: str) -> str | None:
    """Find the value with which a sentence in another language begins.

    Only its first value is trusted, since the rules here recognise denials and hedges in English alone.
    """
    if choice := named_choice(sentence):
        return choice
    if (value := _MATH.match(sentence) or NUMBER.match(sentence)) is None:
        return sentence if " " not in sentence else None
    rest = sentence[value.end() :]
    if re.search(r"[\d$]", rest) or _FOREIGN_SCALE.search(rest) or not _stands_alone(sentence, *value.span()):
        return sentence if not words_in(sentence) else None
    if value.re is _MATH:
        return _content(value)
    return value[0] if not rest.isascii() else sentence


def without_markup(text: str) -> str:
    """Drop Markdown's bold, which is not the ** of a power, and the maths marks around a lone number."""
    return _ONLY_A_NUMBER.sub(r"\1\2", _EMPHASIS.sub("", text))


def last_number(text: str) -> str | None:
    """Return a text's last number, or None if it has none or that number does not stand alone."""
    text = without_markup(text)
    last = [*_numbers_in(text)][-1:]
    return last[0][0] if last and _stands_alone(text, *last[0].span()) else None


def sentence_length(text: str) -> int:
    """Return the length of the first sentence, or of the displayed formula with which the text begins."""
    if display := _DISPLAY.match(text):
        return display.end()
    # The ! of a factorial ends nothing.
    masked = _MATH.sub(lambda formula: formula[0].replace("!", "_"), text)
    return end.start() if (end := _SENTENCE_END.search(masked)) else len(text)


def words_in(text: str) -> list[str]:
    """List the words of prose in a text, leaving out formulas and the names of functions."""
    return _PROSE_WORD.findall(_MATH.sub(" ", text))


def is_in_words(text: str) -> bool:
    """Tell whether a text holds no number, formula or choice, and does not begin with a yes or a no."""
    return not (
        NUMBER.search(text)
        or _MATH.search(text)
        or begins_with_choice(text)
        or _TRUTH.fullmatch(_REMARK.split(text, maxsplit=1)[0])
    )


def is_value(text: str) -> bool:
    """Tell whether a text is a number, a formula, a choice or a yes, with at most a unit or a qualifier."""
    text = _QUALIFIER.sub("", text)
    words = words_in(text)
    if begins_with_choice(text) or _TRUTH.fullmatch(text):
        return len(words) <= 6
    if not words:
        return any(character.isalnum() or character in "∞∅" for character in text)
    has_value = NUMBER.search(text) or _MATH.search(text)
    return bool(has_value) and len(words) <= 3 and not text.startswith(words[0])


def _numbers_in(text: str) -> Iterator[re.Match[str]]:
    """Find the numbers in a text, except those within a name such as CO2."""
    for number in NUMBER.finditer(text):
        before = _before(text, number.start())
        if not _IN_A_NAME.search(before) or re.search(rf"(?:{_FUNCTION}|times|cdot|div|pi\^\{{?)$", before):
            yield number


def _stands_alone(text: str, start: int, end: int) -> bool:
    """Tell whether a value is meant as it is, unlike the 6 of `pi/6` or of `more than 6`."""
    return not (
        _CHANGED_BY_WHAT_PRECEDES.search(_before(text, start)) or _CHANGED_BY_WHAT_FOLLOWS.match(text, end)
    )


def _before(text: str, position: int) -> str:
    return text[max(0, position - _CONTEXT) : position].replace("\n", "\n ")


def _content(formula: re.Match[str]) -> str:
    return next(filter(None, formula.groups())).strip()
