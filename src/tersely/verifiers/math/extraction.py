"""Finding the one answer that a response commits to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from tersely.types import ExtractMode
from tersely.verifiers.math.latex import closing_brace

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_TAG = re.compile(
    r"<(?:answer|boxed)>((?:(?!<answer>|<boxed>).){0,2000}?)</(?:answer|boxed)>", re.DOTALL | re.IGNORECASE
)
_PHRASE = re.compile(
    r"""(?: (?<!\#)\#{4}(?!\#)
          | \banswer\b[*_ ]{0,4}[:：=]
          | \bfinal\ answer\b[*_ ]{0,4}(?=\n)
          | \b(?:the|my|our|final|correct|right)\ answer\b
            (?:\ to\ (?:the|this|your)\ (?:question|problem))?
            \ (?:is|would\ be|should\ be|must\ be|will\ be)\b
          | \b(?:correct|right|best)\ (?:choice|option)\ is\b
        )[:*_\s]{0,20}""",
    re.IGNORECASE | re.VERBOSE,
)
_DISPLAY = re.compile(r"\\\[.*?\\\]|\$\$.*?\$\$", re.DOTALL)
_SENTENCE_END = re.compile(
    r"\n|(?<![ap]\.m)\.(?=\s|$)|(?<=[a-z ])!|[;?]\s+(?=[A-Za-z]{1,20}\s)|,?\s(?:because|since|as|which)\s"
)
_MATH = re.compile(r"\$\$(.+?)\$\$|\$([^$]+)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
_NUMBER = re.compile(
    r"(?:(?<![\w)\]])[-−]\$?)?(?:\\[dt]?frac\{\d+\}\{\d+\}"
    r"|(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:[eE][-+]?\d+|/\d+)?)(?:\\?%)?"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}")
_CHOICE = re.compile(r"(?:(?:option|choice)\s+)?(?:\(([A-J])\)|([A-J])(?:[.):]|$))(?=\s|$)")

# What may stand between the boxes of one list, such as `, $x =` or ` and `.
_JOINER = re.compile(r"(?:[\s,;$]|\\[()\[\], ]|\\q?quad|\\text|[{}]|and|or|\w(?:_\{?\w\}?)?\s*=)*")
_ALTERNATIVE = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|alternatively|otherwise|(?:could|might|may)(?: also| well)? be)\b", re.I
)
_REVISION = re.compile(r"\b(?:wait|actually|wrong|mistake|error|incorrect|correct(?:ed|ion)|instead)\b", re.I)
_DENIAL = re.compile(r"\b(?:not|never|neither|cannot|either|or|maybe|perhaps)\b|n't\b", re.IGNORECASE)
_DENIED_BOX = re.compile(r"(?:\bnot|n't|\bnever)(?: be| equal(?: to)?)?[\s$]*(?:\\[(\[])?\s*$", re.IGNORECASE)
_OTHER_GUESS = re.compile(r"[\s$,.]*(?:\\[)\]])?[\s,(]*or(?: maybe| perhaps| possibly)\b", re.IGNORECASE)
_WITHDRAWAL = re.compile(
    r"\b(?:(?:that|this|which|it)(?: answer)?(?:'s| is| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|(?:that|this) can(?:not|'t) be (?:right|correct)|I made (?:a mistake|an error)"
    r"|scratch that|I (?:withdraw|retract)|wait,? no\b|no,? wait)",
    re.IGNORECASE,
)
_LABEL = re.compile(r"<|#|(?:final )?answer\b[*_ ]{0,4}[:：=\n]", re.IGNORECASE)
_PROSE_WORD = re.compile(r"(?<![\\\w])(?!(?:sqrt|sin|cos|tan|log|ln|exp|pi|and|or)\b)[^\W\d_]{2,}")
_QUALIFIER = re.compile(r"\A(?:about|approximately|around|exactly|roughly) ", re.IGNORECASE)
_LONGEST_PHRASE = 400


@dataclass(frozen=True)
class _Commitment:
    """A place where a response states an answer. `answer` is None if it did not give exactly one there.

    `text` is all that stands there, after the box, tag or phrase that marks it.
    """

    start: int
    end: int
    answer: str | None
    boxed: bool = False
    text: str = ""


def extract_answer(reply: str, mode: ExtractMode = "committed") -> str | None:
    """Return the last answer that a reply commits to, unless it is one of several guesses or is withdrawn."""
    if not (found := _commitments(reply, mode)):
        return last_number(reply) if mode == "last-number" else None
    last = found[-1]
    if _WITHDRAWAL.search(reply, last.end) or _OTHER_GUESS.match(reply, last.end):
        return None
    if last.answer is None or (
        last.boxed and _DENIED_BOX.search(reply[max(0, last.start - 30) : last.start])
    ):
        return None

    # Joined to its neighbours, an answer is one of a list, and only a gold that is that list matches.
    answers = [last.answer]
    for later, earlier in pairwise(reversed(found)):
        between = reply[earlier.end : later.start]
        if earlier.answer is None or len(between) > 60 or _REVISION.search(between):
            break
        if not (
            _ALTERNATIVE.search(between) or (earlier.boxed and later.boxed and _JOINER.fullmatch(between))
        ):
            break
        answers.append(earlier.answer)
    return ", ".join(dict.fromkeys(reversed(answers)))


def commits_to_short_answer(reply: str) -> bool:
    """Tell whether a reply is a value, or commits to one. That is stricter than `extract_answer`.

    In a reply that nobody wrote as a gold, "the answer is" may be plain speech, as in "in your inbox".
    """
    if not (found := _commitments(reply, "committed")):
        return "\n" not in reply.strip() and _is_value(reply.strip())
    last = found[-1]
    most_words = 6 if last.boxed else 2 if _LABEL.match(reply, last.start) else -1
    return extract_answer(reply) is not None and (
        _is_value(last.text) or len(_words(last.text)) <= most_words
    )


def bare_choice(reply: str) -> str | None:
    """Return the letter of a reply that is one choice and nothing more, such as `D) yolk sac`."""
    line = reply.strip().strip("*")
    choice = _CHOICE.match(line)
    if (
        choice is None
        or "\n" in line
        or re.search(r"\b[A-J]\)|\b(?:or|and) \(?[A-J]\b", line[choice.end() :])
    ):
        return None
    return choice[1] or choice[2]


def last_number(text: str) -> str | None:
    numbers = _NUMBER.findall(text)
    return numbers[-1] if numbers else None


def _commitments(reply: str, mode: ExtractMode) -> list[_Commitment]:
    boxes = list(_boxes(reply))
    return sorted([*boxes, *_statements(reply, boxes, mode)], key=lambda commitment: commitment.start)


def _words(text: str) -> list[str]:
    return _PROSE_WORD.findall(_MATH.sub(" ", text))


def _is_value(text: str) -> bool:
    """Tell whether a text is a number, a formula, a choice or a yes, with at most a unit or a qualifier."""
    text = _QUALIFIER.sub("", text)
    words = _words(text)
    if _CHOICE.match(text) or text.lower().rstrip(".!") in ("yes", "no", "true", "false"):
        return len(words) <= 6
    if not words:
        return any(character.isalnum() or character in "∞∅" for character in text)
    return (
        bool(_NUMBER.search(text) or _MATH.search(text)) and len(words) <= 3 and not text.startswith(words[0])
    )


def _boxes(reply: str) -> Iterator[_Commitment]:
    position = 0
    while match := _BOX.search(reply, position):
        if reply.startswith("{", match.end()):
            end = closing_brace(reply, match.end())
            if end is None:
                yield _Commitment(match.start(), len(reply), None)
                return
            content, position = reply[match.end() + 1 : end], end + 1
        else:
            content = re.split(r"[\s$]", reply[match.end() : match.end() + _LONGEST_PHRASE], maxsplit=1)[0]
            position = match.end() + len(content)
        if content.strip():  # an empty box only repeats the instruction
            yield _Commitment(match.start(), position, content.strip(), boxed=True, text=content)


def _statements(reply: str, boxes: list[_Commitment], mode: ExtractMode) -> Iterator[_Commitment]:
    """Find answers given in a tag or after a phrase. Where one holds a box, the box speaks for it."""
    spans = [(tag.start(), tag.start(1), tag.end(1)) for tag in _TAG.finditer(reply)]
    for phrase in list(_PHRASE.finditer(reply))[-20:]:
        rest = reply[phrase.end() : phrase.end() + _LONGEST_PHRASE]
        if display := _DISPLAY.match(rest):
            length = display.end()
        elif phrase[0].startswith("#") and _WORD.match(rest) and "\n" in rest.strip():
            continue  # a Markdown heading
        else:
            length = end.start() if (end := _SENTENCE_END.search(rest)) else len(rest)
        spans.append((phrase.start(), phrase.end(), phrase.end() + length))
    for start, begin, finish in spans:
        text = reply[begin:finish].replace("**", "").strip(" \n*_`")
        if not text or text.endswith(":") or _BOX.search(text) or _PHRASE.search(text):
            continue
        in_words = not (_NUMBER.search(text) or _MATH.search(text) or _CHOICE.match(text))
        # "The answer is correct" and "The answer is as follows" are remarks, not answers.
        if in_words and (any(box.start < start for box in boxes) or len(text.split()) > 4):
            continue
        if in_words and mode == "last-number" and _NUMBER.search(reply):
            continue
        yield _Commitment(start, finish, text if in_words else _answer_in(text, mode), text=text)


def _answer_in(sentence: str, mode: ExtractMode) -> str | None:
    """Find the answer inside a sentence such as "Tom has 8 apples"."""
    prose = _MATH.sub(" ", sentence)
    if choice := _CHOICE.match(sentence):
        others = re.search(r"\b(?:or|and) \(?[A-J]\b", sentence)
        return None if others else choice[1] or choice[2]
    if _DENIAL.search(prose):
        return None
    formulas = [next(filter(None, match.groups())).strip() for match in _MATH.finditer(sentence)]
    if formulas and not _NUMBER.search(prose):
        return ", ".join(formulas)
    if not _WORD.match(sentence) and not (_WORD.search(prose) and len(_NUMBER.findall(sentence)) > 1):
        return sentence
    after_equals = sentence.rpartition("=")[2]
    numbers = _NUMBER.findall(after_equals)
    if len(numbers) == 1 and not formulas and not re.search(r"[\\^(√]", after_equals):
        return str(numbers[0])
    return last_number(sentence) if mode == "last-number" else sentence
