"""Reducing the many ways of writing an answer to one, and taking it apart at its brackets."""

import re

_SIGNS = str.maketrans(
    {
        "−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ",
        "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "±": r"\pm ", "∪": r"\cup ", "∅": r"\emptyset ",
        "°": r"^\circ ", "²": "^2", "³": "^3", "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}",
        "，": ",", "\u00a0": " ", "\u202f": " ", "\u2009": " ", "~": " ", "€": "", "£": "", "¥": "",
    }
)  # fmt: skip
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"√\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"√\s*(\d+(?:\.\d+)?|\w)", r"\\sqrt{\1}"),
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
        (r"\\sqrt\s*(\w)", r"\\sqrt{\1}"),
        (r"\^\s*\{\s*\\circ\s*\}|\^\s*\\circ|\\degree", " degrees"),
        (r"\\%", "%"),
        (r"\s+", " "),
    ]
]
_BRACKET_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)


def normalise(answer: str) -> str:
    text = answer.translate(_SIGNS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = text.strip().removesuffix(".").strip()
    # Bare braces group, unless they hold a list.
    while text.startswith("{") and closing_brace(text, 0) == len(text) - 1:
        text = text[1:-1].strip()
    return text


def plain_text(answer: str) -> str:
    return re.sub(r"\s+", " ", re.sub(r"\\text\{([^{}]*)\}", r" \1 ", answer)).strip()


def closing_brace(text: str, opening: int) -> int | None:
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
