"""Model text as HTML: code stays code, LaTeX becomes MathML, and everything else stays text."""

import html
import re
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markupsafe import Markup, escape

from tersely.chat import thinking

_LONGEST_TEXT = 20_000
# Prices are no maths: as in pandoc, a single $ hugs its formula, and no digit follows the closing one.
_MATHS = re.compile(
    r"""\$\$(?P<block>.{1,2000}?)\$\$
    | \\\[(?P<bracketed>.{1,2000}?)\\\]
    | \\\((?P<inline>.{1,1000}?)\\\)
    | (?<![\\$])\$(?P<dollars>(?!\s)[^$\n]{1,1000}(?<![\s\\]))\$(?!\d)
    | (?P<environment>\\begin\{(?:align|equation)\*?\}.{1,2000}?\\end\{(?:align|equation)\*?\})
    | (?P<boxed>\\boxed\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\}){1,500}\})""",
    re.DOTALL | re.VERBOSE,
)
_CODE = re.compile(
    r"^[ \t]*```[^`\n]*\n(?P<block>.*?)(?:\n?[ \t]*```\n?|\Z)|`(?P<inline>[^`\n]{1,200})`", re.S | re.M
)
_BARE_PERCENT = re.compile(r"(?<!\\)((?:\\\\)*)%")  # which a model means as a sign, and LaTeX as a comment
_CODE_VERIFIERS = ("python", "sql", "json", "tool-call")
_TAG = re.compile("m[a-z]+")
_ATTRIBUTES = {"accent", "columnalign", "display", "displaystyle", "linethickness", "mathvariant", "stretchy"}


def render(text: str, verifier: str = "math") -> Markup:
    """Render a text. Only for maths is LaTeX looked for, since elsewhere a $ or a backslash is just that."""
    text = text.lstrip("\r\n").rstrip()
    if (excess := len(text) - _LONGEST_TEXT) > 0:
        half = _LONGEST_TEXT // 2
        text = f"{text[:half]}\n\n[{excess:,} characters left out]\n\n{text[-half:]}"
    prose = _with_formulas if verifier == "math" else escape
    pieces, done = [], 0
    for match in _CODE.finditer(text):
        form = Markup("<pre><code>{}</code></pre>" if match.lastgroup == "block" else "<code>{}</code>")
        pieces += [prose(text[done : match.start()]), form.format(match[str(match.lastgroup)])]
        done = match.end()
    return Markup().join([*pieces, prose(text[done:])])


def render_answer(text: str, verifier: str = "math") -> Markup:
    """Render a response or a gold, which is all code if the verifier takes code and no block marks it."""
    if verifier in _CODE_VERIFIERS and "```" not in text:
        thoughts, closed, reply = text.rpartition(thinking.format_in(text).close)
        code = reply.strip("\r\n")
        text = f"{thoughts}{closed}\n```\n{code}\n```" if code.strip() else text
    return render(text, verifier)


def _with_formulas(text: str) -> Markup:
    pieces, done = [], 0
    for match in _MATHS.finditer(text):
        pieces += [escape(text[done : match.start()]), _formula(match)]
        done = match.end()
    return Markup().join([*pieces, escape(text[done:])])


def _formula(match: re.Match[str]) -> Markup:
    display = "block" if match.lastgroup in ("block", "bracketed", "environment") else "inline"
    try:
        latex = _BARE_PERCENT.sub(r"\1\\%", match[str(match.lastgroup)])
        return _serialise(convert_to_element(latex, display=display))
    except Exception:  # models write broken LaTeX, on which the converter raises many unrelated types
        return escape(match[0])


def _serialise(element: Element) -> Markup:
    """Write MathML safely. The converter's own output is unescaped, and may hold the model's links and
    styles.
    """
    tag = element.tag if _TAG.fullmatch(element.tag) else "mrow"
    attributes = Markup().join(
        Markup(' {}="{}"').format(name, value) for name, value in element.items() if name in _ATTRIBUTES
    )
    inside = escape(html.unescape(element.text or "")) + Markup().join(map(_serialise, element))
    return Markup("<{0}{1}>{2}</{0}>").format(tag, attributes, inside)
