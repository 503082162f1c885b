"""The commands that measure a model."""

from typing import Annotated

from typer import Option

import tersely
from tersely.cli import flags, output
from tersely.config.layers import parse_assignments


def evaluate(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    samples: flags.Samples = None,
    max_tokens: flags.MaxTokens = None,
    limit: flags.Limit = None,
    temperature: Annotated[float | None, Option(help="0.6 by default; 0 is greedy.")] = None,
    url: Annotated[str | None, Option(help="An OpenAI-compatible server that has --model.")] = None,
    extract: flags.Extract = None,
    seed: flags.Seed = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Measure a model's accuracy and length."""
    output.present(
        lambda: tersely.evaluate(
            model,
            data,
            out,
            samples=samples,
            max_tokens=max_tokens,
            limit=limit,
            temperature=temperature,
            url=url,
            extract=extract,
            seed=seed,
            settings=parse_assignments(settings or ()),
        ),
        output.show_evaluation,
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
