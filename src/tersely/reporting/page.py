"""Putting the report together."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from tersely.config.goal import Goal, Price
from tersely.config.layers import flatten
from tersely.core.errors import InputError
from tersely.core.text import printable
from tersely.evaluation.stored import StoredEvaluation
from tersely.reporting import charts, excerpts, markup
from tersely.reporting.charts import Chart, Line
from tersely.reporting.subjects import Subject, read_subjects, side_by_side
from tersely.storage.files import check_writable, whole_file
from tersely.storage.records import EvaluationRecord, RunRecord
from tersely.verdict.bill import describe_bill, money
from tersely.verdict.comparison import describe_agreement, describe_control, describe_left_out
from tersely.verdict.savings import describe_savings

# By title: the axis, and the metrics that are drawn on it.
_CURVES = {
    "{} while training": ("{}", {"accuracy": "training, within the limit", "eval_pass_at_1": "evaluation"}),
    "Length while training": (
        "tokens",
        {"mean_tokens": "training", "eval_mean_tokens": "evaluation", "max_tokens": "limit"},
    ),
    "Entropy": ("nats a token", {"entropy": ""}),
    "Groups that teach something": ("share of groups", {"informative": ""}),
    "Gradient norm": ("norm", {"grad_norm": ""}),
    "Conformance": ("reward", {"reward_conformance": ""}),
    "Groups rescued by a critique": ("groups", {"groups_rescued": ""}),
    "Supervised loss": ("nats a token", {"supervised_loss": ""}),
    "Divergence from the teacher": ("nats a token", {"teacher_kl": ""}),
}


def write_report(
    folders: Sequence[Path], file: Path, goal: Goal, price: Price, intended: Sequence[str] = ()
) -> None:
    subjects = read_subjects(folders, goal, intended)
    rows = side_by_side(subjects)
    measured = {
        f"{subject.name}: {label}" if subject.run and len(subjects) > 1 else label: evaluation
        for subject in subjects
        for label, evaluation in subject.measured.items()
    }
    plain = {label: one for label, one in measured.items() if not one.settings.get("control")}
    measure = " or ".join(sorted(set().union(*(subject.measures for subject in subjects)))) or "accuracy"
    write_page(
        "report.html",
        file,
        subjects=subjects,
        measured=measured,
        plain=plain,
        measure=measure,
        rows=rows,
        price=price,
        results=list(_results(subjects, measured, plain, measure)),
        curves=list(_curves([subject for subject in subjects if subject.metrics], measure)),
    )


def write_page(template: str, file: Path, **values: Any) -> None:
    """Fill one of the templates, and write it as a page that needs no other file."""
    text = _templates().get_template(template).render(**values)
    file.parent.mkdir(parents=True, exist_ok=True)
    with whole_file(file) as out:
        out.write(printable(text))  # a direction override in a response would reorder the text around it


def check_replaceable(file: Path) -> None:
    """Refuse to write a page where it cannot go, or over anything but an earlier page of ours."""
    if file.is_file() and file.stat().st_size:
        with file.open("rb") as page:
            in_the_way = b"<title>Tersely " not in page.read(1000)
    else:
        in_the_way = file.is_dir()
    if in_the_way:
        raise InputError(f"'{file}' exists and is no report of Tersely's. Give --out another name.")
    check_writable(file.parent)


def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tersely.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "text": markup.render,
        "answer": markup.render_answer,
        "percent": "{:.1%}".format,
        "points": lambda share: f"{100 * share:+z.1f}",
        "number": "{:,.1f}".format,
        "grouped": "{:,}".format,
        "money": money,
        "settings": _settings,
    }
    helpers = (describe_bill, describe_savings, describe_agreement, describe_control, describe_left_out)
    templates.globals |= {helper.__name__: helper for helper in helpers} | {"excerpts": excerpts}
    return templates


def _results(
    subjects: Sequence[Subject],
    measured: Mapping[str, StoredEvaluation],
    plain: Mapping[str, StoredEvaluation],
    measure: str,
) -> Iterator[Chart]:
    if not measured:
        return
    corners = {
        ((1 - v.goal_cut) * v.tokens_before, v.accuracy_before - v.goal_max_loss)
        for subject in subjects
        if (v := subject.verdict)
    }
    results = {label: evaluation.result for label, evaluation in measured.items()}
    yield charts.accuracy_and_length(results, corners.pop() if len(corners) == 1 else None, measure)
    plain = plain or measured
    yield charts.histogram({label: [tokens for tokens, _ in one.lengths] for label, one in plain.items()})
    by_limit = {label: _line(results[label].by_limit, "limit", "accuracy") for label in plain}
    title = f"{measure.capitalize()} under a token limit"
    yield charts.lines(title, "token limit", measure, by_limit, doubling=True)
    if timed := {
        f"{label}: {name}": _line(result.parallel, "seconds", key)
        for label, result in results.items()
        for key, name in (("pass_at_k", "Pass@K"), ("majority", "majority"))
        if result.parallel
    }:
        yield charts.lines(
            "Parallel thinking: 1, 2, 4, … samples at once", "seconds a problem", measure, timed
        )


def _curves(runs: Sequence[Subject], measure: str) -> Iterator[Chart]:
    rows = {run.name: _steps(run) for run in runs}
    for title, (axis, metrics) in _CURVES.items():
        series = {
            ": ".join(filter(None, (name if len(runs) > 1 else "", label))): line
            for name, steps in rows.items()
            for key, label in metrics.items()
            if (line := _line(steps, "step", key))[0]
        }
        if series:
            yield charts.lines(title.format(measure.capitalize()), "step", axis.format(measure), series)


def _steps(subject: Subject) -> list[dict[str, Any]]:
    """List the first evaluation and each step's metrics. A run with no reward shows its loss."""
    steps = [dict(row) for row in subject.metrics]
    for row in steps:
        if row.get("informative") is None and row["updates"]:
            is_taught = row["sampled_tokens"] and "probes" not in row
            row["teacher_kl" if is_taught else "supervised_loss"] = row["loss"]
    if subject.run and (first := subject.run.evaluations().get(0)):
        start = StoredEvaluation(first).result
        steps.insert(0, {"step": 0, "eval_pass_at_1": start.pass_at_1, "eval_mean_tokens": start.mean_tokens})
    return steps


def _line(rows: Sequence[Mapping[str, Any]], across: str, up: str) -> Line:
    rows = [row for row in rows if row.get(up) is not None]
    return [row[across] for row in rows], [row[up] for row in rows]


def _settings(record: RunRecord | EvaluationRecord) -> dict[str, Any]:
    settings = flatten({**record.config, "version": record.versions})
    return {key: value for key, value in settings.items() if value not in (None, [])}
