"""Labelling each line of a response with an activity, by cue phrases or by a chat model."""

import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from tersely.algorithms.process_mining.conformance import MOST_ACTIVITIES
from tersely.chat import thinking
from tersely.chat.models import ChatModelSettings, NamedChatModel, Question, Reply
from tersely.chat.thinking import CLOSE, OPEN, format_in
from tersely.core.options import Options
from tersely.core.values import Message

# A bullet, a number, a heading mark or bold type says nothing about the step.
_DECORATION = re.compile(r"^(?:[-*•]\s+|\d+[.)]\s+|#{1,3}\s+|\*\*)+")
_SCAFFOLDING = re.compile(r"(?:\\(?:begin|end)\{\w+\*?\}(?:\{[^{}]*\})?|\\hline|[\W_])*")
_MATH = re.compile(r"\$[^$]*\$|\\\(.*?\\\)|\\text\{[^{}]*\}|\\[a-z]+")
_WORD = re.compile(r"[a-z]{3,}")
_CALCULATION = re.compile(r"\d[^=]{0,30}(?:[-+*/×x]|\\times|\\cdot|\\div|\\frac)[^=]{0,40}=")
_ANSWER = re.compile(r"\\boxed|^####")
_DONE_BY_A_FORMULA = ("Apply Known Formula", "Apply Theorem", "Change of Variable", "Check Validity")
_LINE_START = 300  # the characters of a line that are searched for cues

Ask = Callable[[ChatModelSettings, Sequence[Question]], list[Reply]]
Tag = Annotated[str, Field(min_length=1)]

_STANDARD: dict[str, Any] = tomllib.loads(Path(__file__).with_name("activities.toml").read_text("utf-8"))
_LONGEST_LINE = 400
_REPLY_LINE = re.compile(r"^\W*(\d+)\W+(.+)$", re.MULTILINE)
_PROMPT = (
    "Label each numbered line of this reasoning with one of these activities.\n\n{activities}\n\n"
    "Reasoning:\n{lines}\n\n"
    'Reply with exactly {count} lines of the form "number: activity", and nothing else.'
)


class Labelling(Options):
    """These options say how each non-empty line of reasoning is labelled with an activity.

    Attributes:
        labeller: A chat model that labels the lines. Without one, they are labelled offline by cue phrases.
        activities: Replaces PM4GRPO's twenty activities. It is a list of names, or for offline use a table
            that gives each name its cue phrases.
        tags: The opening and closing tags of the thinking, whose lines are the reasoning.
        lines_a_call: The number of lines that the chat model labels in one call.
    """

    labeller: NamedChatModel | None = None
    activities: dict[str, tuple[str, ...]] | None = None
    tags: tuple[Tag, Tag] = (OPEN, CLOSE)
    lines_a_call: PositiveInt = 40

    @field_validator("activities", mode="before")
    @classmethod
    def _names_alone(cls, value: Any) -> Any:
        return dict.fromkeys(map(str, value), ()) if isinstance(value, list | tuple) else value

    @field_validator("labeller")
    @classmethod
    def _check_labeller(cls, model: ChatModelSettings | None) -> ChatModelSettings | None:
        if model and not model.model:
            raise ValueError("it names no model, and a policy that labelled itself could cheat. Name one.")
        return model

    @model_validator(mode="after")
    def _check_activities(self) -> Self:
        if self.activities is None:
            return self
        distinct = len({_key(name) for name in self.activities} - {""})
        if distinct < len(self.activities) or not 2 <= distinct <= MOST_ACTIVITIES:
            raise ValueError(f"the activities need distinct names. List 2 to {MOST_ACTIVITIES} of them.")
        uncued = [name for name, cues in self.activities.items() if not cues and name not in _STANDARD]
        if uncued and not self.labeller:
            raise ValueError(
                f"the offline labeller knows no cue for '{uncued[0]}'. Give activities as a table of "
                'NAME = ["phrase", ...], or name a labeller.'
            )
        return self

    @property
    def names(self) -> list[str]:
        return list(self.activities or _STANDARD)

    def traces(self, texts: Sequence[str], ask: Ask) -> list[list[str] | None]:
        """Return each text's activities, one for each line, or None if the chat model failed to label it.

        `ask` puts questions to the chat model, and is not called when labelling offline.
        """
        lines = {text: reasoning_lines(text, self.tags) for text in texts}
        if self.labeller is None:
            offline = _offline_labeller(tuple((self.activities or {}).items()))
            labelled = {text: offline.label(own) for text, own in lines.items()}
            return [labelled[text] for text in texts]
        size = self.lines_a_call
        calls = [(text, own[i : i + size]) for text, own in lines.items() for i in range(0, len(own), size)]
        replies = ask(self.labeller, [self._question(chunk) for _, chunk in calls])
        found: dict[str, list[str] | None] = {text: [] for text in lines}
        for (text, chunk), reply in zip(calls, replies, strict=True):
            before, labels = found[text], self._parse(reply.text, len(chunk))
            found[text] = None if before is None or labels is None else before + labels
        return [found[text] for text in texts]

    def _question(self, lines: Sequence[str]) -> Question:
        activities = "\n".join(
            f"- {name}" + (f": {_STANDARD[name]['means']}" if name in _STANDARD else "")
            for name in self.names
        )
        numbered = "\n".join(f"{number}: {line[:_LONGEST_LINE]}" for number, line in enumerate(lines, 1))
        prompt = _PROMPT.format(activities=activities, lines=numbered, count=len(lines))
        return Question([Message(role="user", content=prompt)], accept=partial(self._is_valid, len(lines)))

    def _is_valid(self, count: int, reply: str) -> bool:
        return self._parse(reply, count) is not None

    def _parse(self, reply: str, count: int) -> list[str] | None:
        """Read a reply's labels, if it numbers every line once, in order, and names only known activities."""
        known = {_key(name): name for name in self.names}
        rows = _REPLY_LINE.findall(thinking.reply(reply) or "")
        if [number for number, _ in rows] != [str(number) for number in range(1, count + 1)]:
            return None
        keys = [_key(name) for _, name in rows]
        return [known[key] for key in keys] if all(key in known for key in keys) else None


def reasoning_lines(text: str, tags: tuple[str, str] = (OPEN, CLOSE)) -> list[str]:
    """Return the lines that count as a text's reasoning, which are the non-empty lines of its thinking.

    If the thinking is absent or empty, they are those of the whole text.
    """
    opening, closing = tags
    text = format_in(text).in_think_tags(text) if tags == (OPEN, CLOSE) else text
    thoughts, _, reply = text.replace(opening, "").partition(closing)
    return [line for raw in (thoughts.strip() or reply).splitlines() if (line := raw.strip())]


class CueLabeller:
    """Labels a line by its earliest cue phrase, with no model. A line with none keeps the last activity."""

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
        announced = ""  # the activity of a line that ends in a colon, which its formula carries out
        for index, line in enumerate(lines):
            if _SCAFFOLDING.fullmatch(line[:_LINE_START]):
                trace.append(trace[-1] if trace else "Start Problem")
                continue
            cued = self._cued(line)
            in_words = len(_WORD.findall(_MATH.sub(" ", line[:_LINE_START].lower()))) >= 2
            if _ANSWER.search(line) or cued == "Conclude Final Result":
                activity = "Conclude Final Result"
            elif not in_words:
                activity = cued or (announced if announced in _DONE_BY_A_FORMULA else "Simplify Expression")
            elif index == 0 and _restates_task(line, cued):
                activity = "Start Problem"
            elif index == len(lines) - 1 and cued in (None, "Interpret Result"):
                activity = "End Problem" if "Conclude Final Result" in trace[-2:] else "Conclude Final Result"
            else:
                activity = cued or _uncued(line[:_LINE_START], index)
            announced = activity if line.rstrip("*").endswith(":") else ""
            trace.append(activity)
        return trace


def _restates_task(line: str, cued: str | None) -> bool:
    """Tell whether a first line only restates the task."""
    opening = re.match(r"to |okay|ok,|alright|we are|we need|the problem|i need|let.s", line, re.IGNORECASE)
    return opening is not None or (cued is None and not _CALCULATION.search(line[:_LINE_START]))


def _uncued(line: str, index: int) -> str:
    """Label a line of prose that has no cue phrase, by its shape."""
    if "=" in line:
        return "Simplify Expression"
    if line.rstrip("*").endswith(":"):
        return "Formulate Strategy" if index < 3 or line.endswith("**") else "Simplify Expression"
    return "Identify Known Results"


@cache
def _offline_labeller(activities: tuple[tuple[str, tuple[str, ...]], ...]) -> CueLabeller:
    if not activities:
        return MathLabeller({name: entry["cues"] for name, entry in _STANDARD.items()})
    own = {name: [re.escape(cue.lower()) for cue in cues if cue] for name, cues in activities}
    return CueLabeller({name: cues or _STANDARD.get(name, {}).get("cues", ()) for name, cues in own.items()})


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
