"""The studies' results file, which has a row for each run, and the tables that the manual shows of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from studies.designs import Figures, Study

from tersely.storage.files import read_lines

RESULTS = Path(__file__).with_name("results.jsonl")


@dataclass(frozen=True)
class Result:
    study: str
    name: str
    seed: int
    sampled: int
    accuracy: float
    tokens: float
    figures: Figures


def read_results(file: Path, study: Study) -> list[Result]:
    return [Result(**row) for row in read_lines(file) if row["study"] == study.name] if file.exists() else []


def table(results: Sequence[Result], study: Study) -> str:
    """Give each figure's mean over seeds. Accuracy also has its lowest and its highest seed."""
    columns = [*dict.fromkeys(column for one in results for column in one.figures)]
    header = ["Model", "Accuracy, in %", "Tokens", *columns]
    lines = [f"| {' | '.join(header)} |", "|---" * len(header) + "|"]
    for name in study.arms:
        if own := [one for one in results if one.name == name]:
            accuracies = [100 * one.accuracy for one in own]
            cells = (
                name,
                f"{fmean(accuracies):.1f} ({min(accuracies):.1f} to {max(accuracies):.1f})",
                f"{fmean(one.tokens for one in own):.1f}",
                *(_mean(own, column) for column in columns),
            )
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _mean(seeds: Sequence[Result], column: str) -> str:
    values = [one.figures[column] for one in seeds if column in one.figures]
    partial = f", on {len(values)} of {len(seeds)} seeds" * (len(values) < len(seeds))
    return f"{fmean(values):.1f}{partial}" if values else ""
