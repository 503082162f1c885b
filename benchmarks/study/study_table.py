"""Write the study's tables into the manual, and draw its plot. Both come from the results file alone."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy import stats
from study_results import (
    CONTROLS,
    FULL,
    RATES,
    RECIPES,
    RESULTS,
    SEEDS,
    TUNED,
    WITHOUT,
    Measurement,
    at_tuned_rate,
    rate_trials,
    read_results,
)

from tersely.evaluation.intervals import Z
from tersely.reporting.charts import accuracy_and_length

PAGE, PLOT = RESULTS.with_name("results.md"), RESULTS.with_suffix(".svg")


@dataclass(frozen=True)
class Summary:
    """The mean over seeds. Its figures have an evaluation's names, so that the report's chart draws it."""

    rows: Sequence[Measurement]
    pass_at_1: float
    pass_at_1_ci: tuple[float, float]
    mean_tokens: float
    mean_tokens_ci: tuple[float, float]

    @classmethod
    def of(cls, rows: Sequence[Measurement]) -> "Summary":
        return cls(
            rows,
            *_mean_and_interval([(row.accuracy, row.accuracy_error) for row in rows], most=1),
            *_mean_and_interval([(row.tokens, row.tokens_error) for row in rows]),
        )

    def cells(self) -> list[str]:
        low, high = (100 * share for share in self.pass_at_1_ci)
        return [
            f"{self.pass_at_1:.1%} ({low:.1f} to {high:.1f})",
            "{:.1f} ({:.1f} to {:.1f})".format(self.mean_tokens, *self.mean_tokens_ci),
        ]


def _mean_and_interval(
    seeds: Sequence[tuple[float, float]], most: float = math.inf
) -> tuple[float, tuple[float, float]]:
    """All seeds meet the same problems, so more seeds do not shrink the problems' share of the error."""
    values, errors = zip(*seeds, strict=True)
    between = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else 0
    mean, half = fmean(values), math.hypot(between, Z * fmean(errors))
    return mean, (max(0, mean - half), min(most, mean + half))


def summaries(rows: Sequence[Measurement], task: str, split: str, names: Iterable[str]) -> dict[str, Summary]:
    found = {
        name: [r for r in at_tuned_rate(rows, name) if (r.task, r.split) == (task, split)] for name in names
    }
    return {name: Summary.of(own) for name, own in found.items() if own}


def recipes(rows: Sequence[Measurement], task: str) -> dict[str, Summary]:
    return summaries(rows, task, "test", (*CONTROLS, *RECIPES, FULL))


def tables(rows: Sequence[Measurement]) -> dict[str, str]:
    """By the name under which the manual asks for each."""
    return {
        "demo": _recipe_table(rows, "demo"),
        "rates": _rates_table(rows),
        "parts": _parts_table(rows),
        "mawps": _recipe_table(rows, "mawps"),
    }


def _recipe_table(rows: Sequence[Measurement], task: str) -> str:
    lines = []
    for name, summary in recipes(rows, task).items():
        training = [name, "", "", ""]
        if name not in CONTROLS:
            first, spent = summary.rows[0], fmean(row.sampled_tokens for row in summary.rows)
            untuned = " (untuned)" if len(rate_trials(rows, name)) < len(RATES) else ""
            training = [f"`{name}`", str(first.limit), _rate(first) + untuned, f"{spent:,.0f}"]
        lines.append([*training, str(len(summary.rows)), *summary.cells()])
    return _table(
        ["Recipe", "Token limit", "Learning rate", "Sampled tokens", "Seeds", "Accuracy", "Tokens"], lines
    )


def _rates_table(rows: Sequence[Measurement]) -> str:
    trials = [row for name in TUNED for row in sorted(rate_trials(rows, name), key=lambda row: row.rate)]
    lines = [[f"`{row.name}`", _rate(row), *Summary.of([row]).cells()] for row in trials]
    return _table(["Recipe", "Learning rate", "Accuracy on validation", "Tokens"], lines)


def _rate(row: Measurement) -> str:
    return f"{row.rate:g}".replace("e-0", "e-")


def _parts_table(rows: Sequence[Measurement]) -> str:
    labels = {FULL: "nothing"} | {f"{FULL} less {part}": part for part in WITHOUT}
    first_seed = [row for row in rows if row.seed == SEEDS[0]]
    validation, test = (summaries(first_seed, "demo", split, labels) for split in ("validation", "test"))
    lines = [[labels[name], *validation[name].cells(), *test[name].cells()] for name in test]
    header = ["Left out", "Accuracy on validation", "Tokens", "Accuracy on the test", "Tokens"]
    return _table(header, lines if len(lines) > 1 else [])


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    if not lines:
        return "Not measured yet.\n"
    head, *body = (f"| {' | '.join(cells)} |\n" for cells in (header, *lines))
    return "".join([head, "|---" * len(header) + "|\n", *body])


def filled(page: str, rows: Sequence[Measurement]) -> str:
    """The page with each table between its `<!-- study NAME -->` and the next `<!-- end -->`."""
    found = tables(rows)
    place = re.compile(r"(<!-- study (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
    return place.sub(lambda match: f"{match[1]}\n{found[match[2]]}\n", page)


def main() -> None:
    rows = read_results(RESULTS)
    PAGE.write_text(filled(PAGE.read_text("utf-8"), rows), "utf-8")
    PLOT.write_text(accuracy_and_length(recipes(rows, "demo"), None).svg, "utf-8")


if __name__ == "__main__":
    main()
