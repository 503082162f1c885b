"""Reducing the many ways of writing an answer to one, and taking it apart at its brackets."""

import re

_SIGNS = str.maketrans(
    {
        "−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ",
        "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "∪": r"\cup ", "∅": r"\emptyset ",
        "°": r"^\circ ", "′": "'", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}",
        "，": ",", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "~": " ", "€": "", "£": "", "¥": "",
    }
    | {chr(code + 0xFEE0): chr(code) for code in range(ord("!"), ord("~"))}  # the full-width forms
)  # fmt: skip
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻ⁿ"
_LOWERED = str.maketrans(_SUPERSCRIPTS, "0123456789+-n")
_IN_BRACKETS = r"\(((?:[^()]|\([^()]*\))*)\)"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<![\\a-zA-Z])sqrt(?![a-zA-Z])", "√"),
        (rf"√\s*{_IN_BRACKETS}", r"\\sqrt{\1}"),
        (r"√\s*(\d+(?:\.\d+)?|\w)", r"\\sqrt{\1}"),
        (r"√", r"\\sqrt"),
        (rf"(?:∛|\bcbrt)\s*(?:{_IN_BRACKETS}|(\d+|\w))", r"\\sqrt[3]{\1\2}"),
        (r"(?<![\\a-zA-Z])pi(?![a-zA-Z])", r"\\pi "),
        (r"(?<![\\a-zA-Z])(sin|cos|tan|log|ln|exp)(?=[(_^]| ?\d| [a-z]\b)", r"\\\1"),
        (r"(?<=[\w)}]) ?\*\* ?(?=[\w(\\-])", "^"),
        (rf"\^(?:{_IN_BRACKETS}|(-\d+|\d\d+))", r"^{\1\2}"),
        (r"(?i)^(?:\\text\{)?(?:negative|neg|minus)\s*\}?\s*(?=[\d$\\])", "-"),
        (r"\^\{?\\prime\}?", "'"),
        (r"\\lt(?![a-zA-Z])", "<"),
        (r"\\gt(?![a-zA-Z])", ">"),
        (r"\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|[bB]igg?[lr]?|displaystyle|boxed)(?![a-zA-Z])", ""),
        (r"(?<=\d)(?:,\\!|\{,\}|\\,)\s*(?=\d{3}(?!\d))", ""),
        (r"(?<!\\)\\[,;:! ]|\\q?quad", " "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(le|ge|ne)q(?:slant)?(?![a-zA-Z])", r"\\\1"),
        (r"<=", r"\\le "),
        (r">=", r"\\ge "),
        (r"\\(?:varnothing|emptyset)|\\\{\s*\\\}", r"\\emptyset"),
        (r"\\(begin|end)\{[bpB]?matrix\}", r"\\\1{pmatrix}"),
        (r"\\(?:mathrm|mathbf|mathit|boldsymbol)\s*\{\s*([eid]|[\d.]+)\s*\}", r" \1"),
        (r"\\(?:text(?:bf|it|rm|normal)?|mathrm|mathbf|mbox)\s*\{", r"\\text{"),
        (r"\\text\{\s*(and|or|,)\s*\}", r" \1 "),
        (r"\\text\{\s*([-\d.,]*)\s*\}", r"\1"),
        (r"\\frac\s*(\w)", r"\\frac{\1}"),
        (r"(\\frac\{[^{}]*\})\s*(\w)", r"\1{\2}"),
        (r"(\\sqrt(?:\[\w+\])?)\s*(\w)", r"\1{\2}"),
        # The set of all reals that meet an inequality is that inequality.
        (
            r"\\\{\s*[a-z]\s*(?:\\in\s*\\mathbb\s*\{?R\}?\s*)?(?:\\mid|[|:])([^,|]*?(?:[<>]|\\[lg]e)[^,|]*?)\\\}",
            r"\1",
        ),
        (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree", " degrees"),
        (r"\\%", "%"),
        (r"\s+", " "),
    ]
]
PLAIN_NUMBER = re.compile(r"-?(?:[0-9]+(?:\.[0-9]+)?|\\frac\{[0-9]+\}\{[0-9]+\})")
_QUOTED = re.compile(r"""\A(?:["“„]([^"“”]+?)\.?["”“]|['‘]([^'‘’]+?)\.?['’]|`([^`]+)`)\Z""")
_BRACKET_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)


def normalise(answer: str) -> str:
    """Rewrite an answer in one standard form of LaTeX, without the markup that only changes its looks."""
    if PLAIN_NUMBER.fullmatch(answer):
        return answer
    text = re.sub(f"[{_SUPERSCRIPTS}]+", lambda raised: f"^{{{raised[0].translate(_LOWERED)}}}", answer)
    text = text.translate(_SIGNS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _QUOTED.sub(r"\1\2\3", text.strip().removesuffix(".").strip())
    # Bare braces group, unless they hold a list.
    while text.startswith("{") and closing_brace(text, 0) == len(text) - 1:
        text = text[1:-1].strip()
    return text


def plain_text(answer: str) -> str:
    """Unwrap LaTeX's text commands, and reduce each run of white space to one space."""
    return re.sub(r"\s+", " ", re.sub(r"\\text\{([^{}]*)\}", r" \1 ", answer)).strip()


def as_words(text: str) -> str:
    """Drop the case, quotes and leading article of some words. "Yes" becomes "true", and "no" "false"."""
    words = re.sub(r"^(?:the|an?) ", "", _QUOTED.sub(r"\1\2\3", text).casefold())
    return {"yes": "true", "no": "false"}.get(words, words)


def closing_brace(text: str, opening: int) -> int | None:
    """Return the position of the brace that closes the one at `opening`, or None if none does."""
    depth = 0
    for match in _BRACKET_OR_ESCAPE.finditer(text, opening):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split at a regular expression, but not inside brackets of any kind."""
    pieces, depth, start = [], 0, 0
    for match in re.finditer(rf"(?P<separator>{separator})|[(\[{{]|[)\]}}]", text):
        if match["separator"] is None:
            depth += 1 if match[0] in "([{" else -1
        elif depth == 0:
            pieces.append(text[start : match.start()].strip())
            start = match.end()
    return [*pieces, text[start:].strip()]


def is_enclosed(text: str) -> bool:
    """Tell whether the first character opens a round or square bracket that the last one closes."""
    if len(text) < 2 or text[0] not in "([" or text[-1] not in ")]":
        return False
    depth = 0
    for character in text[:-1]:
        depth += (character in "([{") - (character in ")]}")
        if depth == 0:
            return False
    return True


def is_only_brackets(text: str) -> bool:
    """Tell whether a text is an answer like `] ) }`, whose brackets need not match."""
    return re.fullmatch(r"[()\[\]{}<> ]+", text) is not None
