"""The verdict with which `shorten` and `demo` end."""

from dataclasses import dataclass
from pathlib import Path

from tersely.evaluation.comparison import Comparison
from tersely.evaluation.verdict.worth import Worth


@dataclass(frozen=True)
class Proof(Comparison):
    """A proof is the verdict on a shortened model, with the fields of `Comparison`.

    Attributes:
        controls: The same comparison for each way of shortening the original without training.
        control_limit: The token limit of the controls that end a response.
        folder: The run folder.
        model: The folder of the model that was tested.
        report: The HTML report.
        worth: What the model saves, and what the run cost. verdict.json holds neither this nor the paths.
    """

    controls: dict[str, Comparison]
    control_limit: int
    folder: Path
    model: Path
    report: Path
    worth: Worth
