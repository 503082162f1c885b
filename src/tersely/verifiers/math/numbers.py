"""The numbers in a text, each taken whole, and whether one stands as a value by itself."""

import re
from collections.abc import Iterator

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


def without_markup(text: str) -> str:
    """Drop Markdown's bold, which is not the ** of a power, and the maths marks around a lone number."""
    return _ONLY_A_NUMBER.sub(r"\1\2", _EMPHASIS.sub("", text))


def numbers_in(text: str) -> Iterator[re.Match[str]]:
    """Find the numbers that are no part of a name."""
    for number in NUMBER.finditer(text):
        before = _before(text, number.start())
        if not _IN_A_NAME.search(before) or re.search(rf"(?:{_FUNCTION}|times|cdot|div|pi\^\{{?)$", before):
            yield number


def stands_alone(text: str, start: int, end: int) -> bool:
    """Tell whether a value is meant as it is, unlike the 6 of `pi/6` or of `more than 6`."""
    return not (
        _CHANGED_BY_WHAT_PRECEDES.search(_before(text, start)) or _CHANGED_BY_WHAT_FOLLOWS.match(text, end)
    )


def last_number(text: str) -> str | None:
    """Return a text's last number, unless the text around it makes something else of it."""
    text = without_markup(text)
    last = [*numbers_in(text)][-1:]
    return last[0][0] if last and stands_alone(text, *last[0].span()) else None


def _before(text: str, position: int) -> str:
    return text[max(0, position - _CONTEXT) : position].replace("\n", "\n ")
