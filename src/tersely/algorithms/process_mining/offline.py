"""Labelling lines by cues, with no model."""

import re
from collections.abc import Mapping, Sequence

# A bullet, a number, a heading mark or bold type says nothing about the step.
_DECORATION = re.compile(r"^(?:[-*•]\s+|\d+[.)]\s+|#{1,3}\s+|\*\*)+")
_SCAFFOLDING = re.compile(r"(?:\\(?:begin|end)\{\w+\*?\}(?:\{[^{}]*\})?|\\hline|[\W_])*")
_MATH = re.compile(r"\$[^$]*\$|\\\(.*?\\\)|\\text\{[^{}]*\}|\\[a-z]+")
_WORD = re.compile(r"[a-z]{3,}")
_CALCULATION = re.compile(r"\d[^=]{0,30}(?:[-+*/×x]|\\times|\\cdot|\\div|\\frac)[^=]{0,40}=")
_ANSWER = re.compile(r"\\boxed|^####")
_LINE_START = 300


class CueLabeller:
    """Labels a line by its earliest cue phrase. A line with none continues the activity before."""

    def __init__(self, cues: Mapping[str, Sequence[str]]) -> None:
        self._names = list(cues)
        groups = (f"(?P<a{i}>{'|'.join(own)})" for i, own in enumerate(cues.values()) if own)
        self._cues = re.compile(f"(?<![a-z])(?:{'|'.join(groups) or '(?!)'})")

    def label(self, lines: Sequence[str]) -> list[str]:
        trace: list[str] = []
        for line in lines:
            trace.append(self._cued(line) or (trace[-1] if trace else self._names[0]))
        return trace

    def _cued(self, line: str) -> str | None:
        match = self._cues.search(_DECORATION.sub("", line[:_LINE_START]).lower())
        return self._names[int(match.lastgroup[1:])] if match and match.lastgroup else None


class MathLabeller(CueLabeller):
    """Labels lines with PM4GRPO's activities, by their place and their shape as well as their words."""

    def label(self, lines: Sequence[str]) -> list[str]:
        trace: list[str] = []
        announced = None  # the activity of a line that ends in a colon, which its formula carries out
        for index, line in enumerate(lines):
            if _SCAFFOLDING.fullmatch(line[:_LINE_START]):
                trace.append(trace[-1] if trace else "Start Problem")
                continue
            cued = self._cued(line)
            in_words = len(_WORD.findall(_MATH.sub(" ", line[:_LINE_START].lower()))) >= 2
            if _ANSWER.search(line) or cued == "Conclude Final Result":
                activity = "Conclude Final Result"
            elif not in_words:
                carried = announced in (
                    "Apply Known Formula",
                    "Apply Theorem",
                    "Change of Variable",
                    "Check Validity",
                )
                activity = cued or (announced if announced and carried else "Simplify Expression")
            elif index == 0 and _restates_task(line, cued):
                activity = "Start Problem"
            elif index == len(lines) - 1 and cued in (None, "Interpret Result"):
                activity = "End Problem" if "Conclude Final Result" in trace[-2:] else "Conclude Final Result"
            else:
                activity = cued or _uncued(line[:_LINE_START], index)
            announced = activity if line.rstrip("*").endswith(":") else None
            trace.append(activity)
        return trace


def _restates_task(line: str, cued: str | None) -> bool:
    opening = re.match(r"to |okay|ok,|alright|we are|we need|the problem|i need|let.s", line, re.IGNORECASE)
    return opening is not None or (cued is None and not _CALCULATION.search(line[:_LINE_START]))


def _uncued(line: str, index: int) -> str:
    if "=" in line:
        return "Simplify Expression"
    if line.rstrip("*").endswith(":"):
        return "Formulate Strategy" if index < 3 or line.endswith("**") else "Simplify Expression"
    return "Identify Known Results"
