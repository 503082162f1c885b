"""The verdict with which `shorten` and `demo` end."""

from dataclasses import dataclass, field
from pathlib import Path

from tersely.verdict.comparison import Comparison, Figures
from tersely.verdict.savings import Savings


@dataclass(frozen=True)
class _Controlled(Figures):
    """A base that keeps these two before `doubts`, in the order in which `Proof` was released."""

    controls: dict[str, Comparison]
    control_limit: int


@dataclass(frozen=True)
class Proof(Comparison, _Controlled):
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

    doubts: list[str] = field()
    folder: Path
    model: Path
    report: Path
    worth: Savings | None = field(default=None, kw_only=True)
