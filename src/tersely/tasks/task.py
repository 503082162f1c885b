"""A task: a set of problems, with its own verifier, prompt settings and source of golds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from tersely.chat.messages import PromptSettings
from tersely.core.values import Problem, Status
from tersely.data.columns import Columns
from tersely.data.loading import GoldSource, Reading, read_problems
from tersely.data.sources.lookup import Purpose, Sources
from tersely.verifiers.catalogue import build_verifier
from tersely.verifiers.verifier import Verifier

if TYPE_CHECKING:
    from tersely.inference.settings import Sampling


@dataclass(frozen=True, eq=False)
class Task:
    """A run has a list of tasks, and each problem knows its own. A batch may therefore mix them.

    Attributes:
        name: The name by which messages and verdicts call it.
        data: Where its rows come from.
        verifier: What decides whether a response to one of its problems is correct.
        prompt: What is added to each of its prompts.
        columns: The names of its columns, where they are not guessed.
        encoding: The encoding of its text files, where that is not detected.
        gold: `data`, or else `self` or an earlier evaluation's folder if the original's answers are the
            golds.
        weight: How often each of its problems is trained on in an epoch. A guard has 0, and is only tested.
    """

    name: str = ""
    data: Sources = ()
    verifier: Verifier = field(default_factory=lambda: build_verifier("math"))
    prompt: PromptSettings = field(default_factory=PromptSettings)
    columns: Columns = field(default_factory=Columns)
    encoding: str | None = None
    gold: str = "data"
    weight: int = 1

    def read(self, purpose: Purpose, *, graded: bool = True, golds_optional: bool = False) -> Reading:
        """Read the task's rows into problems.

        Args:
            purpose: Which split to take, where the data has several.
            graded: Whether a row is unusable without a gold.
            golds_optional: Read data that has no golds at all as prompts alone, and do not refuse it.

        Raises:
            InputError: The data cannot be read, or has no usable row.
        """
        gold: GoldSource = "self" if self.gold != "data" else "either" if golds_optional else "data"
        reading = read_problems(
            self.data,
            self.columns,
            purpose=purpose,
            graded=graded,
            verifier=self.verifier,
            gold=gold,
            encoding=self.encoding,
        )
        reading.problems = self.adopt(reading.problems)
        return reading

    def adopt(self, problems: Iterable[Problem]) -> list[Problem]:
        """Make these problems the task's own."""
        return [replace(problem, task=self) for problem in problems]


_PLAIN_MATHS = Task()


def task_of(problem: Problem) -> Task:
    """Return a problem's task. One that was built without any is maths, with nothing added to its prompt."""
    return problem.task or _PLAIN_MATHS


@dataclass(frozen=True)
class Variant:
    """A way to ask a task's problems. Each control is one, and one batch may mix several.

    Attributes:
        sampling: How the tokens are drawn.
        token_limit: The most tokens of a response. It shrinks to what the context holds after the prompt.
        instruction: Text to add to the question, beside the task's own instruction.
        thinking: Whether the model may think. If not, its chat template's switch is turned off.
        stop_at: A lower limit, at which sampling stops.
        ask_to_answer: A response with this status is asked for its final answer, within `token_limit`.
    """

    sampling: Sampling
    token_limit: int
    instruction: str | None = None
    thinking: bool = True
    stop_at: int | None = None
    ask_to_answer: Status | None = None

    @property
    def first_limit(self) -> int:
        """The limit at which sampling stops, before any response is asked for its answer."""
        return min(self.token_limit, self.stop_at or self.token_limit)
