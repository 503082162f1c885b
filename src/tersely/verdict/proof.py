"""What `shorten` stores of its result: the candidates in search.json, and the verdict in verdict.json."""

from dataclasses import dataclass, field
from pathlib import Path

from tersely.core.values import Measure
from tersely.verdict.comparison import Comparison
from tersely.verdict.savings import Savings


@dataclass(frozen=True)
class Forecast:
    """A candidate's validation results, with the chances that its accuracy and its cut pass the test.

    It `fell` if its accuracy lies more than a standard error below what the goal allows.
    """

    accuracy_change: float
    token_cut: float
    accuracy_chance: float
    cut_chance: float
    fell: bool
    short_enough: bool
    measure: Measure = "accuracy"

    def __str__(self) -> str:
        return f"{self.measure} {100 * self.accuracy_change:+.1f} points, tokens {-self.token_cut:+.1%}"

    @property
    def chance(self) -> float:
        return self.accuracy_chance * self.cut_chance

    @property
    def rank(self) -> tuple[int, float, float]:
        """A key by which better candidates sort higher. A ruined model is worth less than a long one."""
        if self.fell:
            return 0, self.accuracy_change, self.token_cut
        if self.short_enough:
            return 2, self.chance, self.token_cut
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
    """search.json: the chosen model, the others, and the `doubts` known before training."""

    chosen: Choice
    doubts: list[str]
    candidates: list[Candidate]
    merges: list[MergeCandidate]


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
        control_limit: The token limit of the controls that end a response.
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
