"""What `shorten` stores of its result: the candidates in search.json, and the verdict in verdict.json."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from tersely.core.values import Measure
from tersely.verdict.comparison import Comparison
from tersely.verdict.power import Size
from tersely.verdict.savings import Savings

SURE = 0.95  # the chance of a pass at which nothing more is tried

Ending = Literal["met", "stalled", "fell", "budget"]


@dataclass(frozen=True)
class Forecast:
    """A candidate's validation results, with the chances that its accuracy and its cut pass the test.

    It `fell` if its accuracy lies below what training allows, by more than noise explains, and is `doubted`
    if noise is merely unlikely to. It `holds` if neither is so, and the test is large enough to prove that.
    """

    accuracy_change: float
    token_cut: float
    accuracy_chance: float
    cut_chance: float
    fell: bool
    short_enough: bool
    measure: Measure = "accuracy"
    doubted: bool = False
    holds: bool = False

    def __str__(self) -> str:
        return f"{self.measure} {100 * self.accuracy_change:+z.1f} points, tokens {-self.token_cut:+z.1%}"

    @property
    def chance(self) -> float:
        return self.accuracy_chance * self.cut_chance

    @property
    def is_sound(self) -> bool:
        return not (self.fell or self.doubted)

    @property
    def meets_the_goal(self) -> bool:
        return self.cut_chance >= SURE and (self.holds or self.chance >= SURE)

    @property
    def rank(self) -> tuple[float, float, float]:
        """A key by which better candidates sort higher. A ruined model is worth less than a long one."""
        if self.fell:
            return 0, self.accuracy_change, self.token_cut
        if self.doubted:
            return 0.5, self.token_cut, self.accuracy_change
        if self.short_enough:
            return 2, 1 if self.meets_the_goal else self.chance, self.token_cut
        return 1, self.token_cut, self.accuracy_change


@dataclass(frozen=True)
class Candidate:
    """The model after `step`, trained under the token limit `limit`, and what was done about it."""

    step: int
    limit: int
    forecast: Forecast
    action: str


@dataclass(frozen=True)
class MergeCandidate:
    """The selective merge of the model after `step` with the original, and its validation."""

    step: int
    forecast: Forecast


@dataclass(frozen=True)
class Choice:
    """The model that is tested: that of `step` or its merge. `limit` was its token limit."""

    step: int
    merged: bool
    limit: int


@dataclass(frozen=True)
class Search:
    """search.json: the chosen model, the others, why training ended, and the size of the `test`.

    `doubts` are those that were known before training. Without a size, the test takes all its problems.
    """

    chosen: Choice
    doubts: list[str]
    candidates: list[Candidate]
    merges: list[MergeCandidate]
    ending: Ending = "budget"
    test: Size | None = None


@dataclass(frozen=True, kw_only=True)
class RunVerdict(Comparison):
    """verdict.json: the comparison of a run's model with its original, and the same for each control."""

    controls: dict[str, Comparison] = field(default_factory=dict)
    control_limit: int = 0


@dataclass(frozen=True, kw_only=True)
class Proof(RunVerdict):
    """A proof is the verdict on a shortened model, with the fields of `Comparison`.

    Attributes:
        controls: The same comparison for each way of shortening the original without training.
        control_limit: The token limit of the controls `cut` and `forced`. It gives `forced` about the trained
            model's mean length.
        doubts: What speaks against the test, and after a miss also the warnings from before training.
        folder: The run folder.
        model: The folder of the model that was tested.
        report: The HTML report.
        worth: What the model saves, and what the run cost. verdict.json holds neither this nor the paths.
    """

    folder: Path
    model: Path
    report: Path
    worth: Savings | None = None
