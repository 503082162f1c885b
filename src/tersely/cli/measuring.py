"""The commands that measure a model."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import tersely
from tersely.cli import evaluations, flags, output, verdicts
from tersely.config.layers import parse_assignments
from tersely.types import Control

_TIMED_PROBLEMS = 8


def evaluate(
    model: flags.Model,
    out: flags.Out,
    data: Annotated[list[str] | None, Option(help=f"{flags.DATA.help} May be repeated.")] = None,
    preset: Annotated[
        str | None, Option(help="A paper's settings, and its sets: dler, lead, pm4grpo or critique.")
    ] = None,
    samples: flags.Samples = None,
    max_tokens: flags.MaxTokens = None,
    limit: flags.Limit = None,
    temperature: Annotated[float | None, Option(help="0.6 by default; 0 is greedy.")] = None,
    control: Annotated[Control | None, Option(help="Shorten the model without training it.")] = None,
    control_limit: Annotated[int | None, Option(help="Where `cut` and `forced` end a response.")] = None,
    parallel: Annotated[bool, Option("--parallel", help="Also time 1, 2, 4, ... samples at once.")] = False,
    url: Annotated[str | None, Option(help="An OpenAI-compatible server that has --model.")] = None,
    extract: flags.Extract = None,
    seed: flags.Seed = None,
    resume: Annotated[bool, Option("--resume", help="Accept a finished evaluation too.")] = False,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a model's accuracy and length. After an interruption, the same command goes on."""
    options: dict[str, Any] = {
        "preset": preset,
        "samples": samples,
        "max_tokens": max_tokens,
        "limit": limit,
        "temperature": temperature,
        "control": control,
        "control_limit": control_limit,
        "parallel": _TIMED_PROBLEMS if parallel else None,
        "url": url,
        "extract": extract,
        "seed": seed,
        "resume": resume,
        "settings": parse_assignments(settings or ()),
    }
    if data and len(data) == 1:
        output.present(lambda: tersely.evaluate(model, data[0], out, **options), evaluations.show, as_json)
    else:
        output.present(
            lambda: tersely.evaluate_sets(model, data or (), out, **options), evaluations.show_sets, as_json
        )


def compare(
    before: Annotated[Path, Argument(help="The folder of the original model's evaluation.")],
    after: Annotated[Path, Argument(help="That of the changed model's.")],
    cut: flags.Cut = None,
    max_loss: flags.MaxLoss = None,
    as_json: flags.Json = False,
) -> None:
    """Judge two evaluations against a goal. Exits with 3 unless it is met."""
    verdicts.present(
        lambda: tersely.compare(before, after, cut=cut, max_loss=max_loss), verdicts.show_comparison, as_json
    )


def report(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs and evaluations.")],
    out: Annotated[Path | None, Option(metavar="FILE", help="report.html by default.")] = None,
    cut: flags.Cut = None,
    max_loss: flags.MaxLoss = None,
    as_json: flags.Json = False,
) -> None:
    """Write one HTML file, which opens offline, on runs and evaluations."""
    output.present(
        lambda: {"report": tersely.report(*folders, out=out, cut=cut, max_loss=max_loss)},
        lambda result: print(f"The report is in {result['report']}"),
        as_json,
    )


def rescue(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    critique: Annotated[
        list[str] | None, Option(help="indicative, ground-truth or cot. All by default.")
    ] = None,
    critic: Annotated[str | None, Option(help="The model for cot critiques. By default, --model.")] = None,
    critic_url: Annotated[str | None, Option(help="An OpenAI-compatible server that has --critic.")] = None,
    samples: flags.Samples = None,
    max_tokens: flags.MaxTokens = None,
    limit: flags.Limit = None,
    extract: flags.Extract = None,
    seed: flags.Seed = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Measure how many of a model's persistent failures each kind of critique rescues."""
    output.present(
        lambda: tersely.rescue(
            model,
            data,
            out,
            critiques=critique or (),
            critic=critic,
            critic_url=critic_url,
            samples=samples,
            max_tokens=max_tokens,
            limit=limit,
            extract=extract,
            seed=seed,
            settings=parse_assignments(settings or ()),
        ),
        output.show_rescue,
        as_json,
    )
