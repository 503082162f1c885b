"""The commands."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tersely
from tersely.cli import flags, output
from tersely.config.layers import parse_assignments

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(tersely.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Train a reasoning model to be right more often in far fewer tokens."""


@app.command()
def demo(
    out: Annotated[Path | None, Option(help="The run folder. By default, a new one under runs/.")] = None,
    recipe: flags.Recipe = "dler",
    seed: flags.Seed = None,
    stop_after_tokens: flags.StopAfterTokens = None,
    resume: flags.Resume = False,
    as_json: flags.Json = False,
) -> None:
    """Shorten a small real model on word problems, and show it before and after."""
    output.present(
        lambda: tersely.demo(
            out, recipe=recipe, seed=seed or 0, stop_after_tokens=stop_after_tokens, resume=resume
        ),
        output.show_demo,
        as_json,
    )


@app.command()
def train(
    out: flags.Out,
    model: Annotated[str | None, flags.MODEL] = None,
    data: Annotated[str | None, flags.DATA] = None,
    recipe: flags.Recipe = "dler",
    profile: flags.Profile = None,
    eval_data: flags.EvalData = None,
    seed: flags.Seed = None,
    steps: flags.Steps = None,
    stop_after_tokens: flags.StopAfterTokens = None,
    prompts: Annotated[int | None, Option(help="Problems a step.")] = None,
    group_size: Annotated[int | None, Option(help="Responses a problem.")] = None,
    max_tokens: flags.MaxTokens = None,
    lr: flags.LearningRate = None,
    extract: flags.Extract = None,
    reward: Annotated[
        list[str] | None, Option(metavar="FILE.py:FUNCTION", help="Add a reward with TRL's signature.")
    ] = None,
    save_every: flags.SaveEvery = None,
    resume: flags.Resume = False,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Train a model on problems with reinforcement learning. Unset flags come from the recipe."""
    output.present(
        lambda: tersely.train(
            model,
            data,
            out,
            recipe=recipe,
            profile=profile,
            eval_data=eval_data,
            seed=seed,
            steps=steps,
            stop_after_tokens=stop_after_tokens,
            prompts=prompts,
            group_size=group_size,
            max_tokens=max_tokens,
            lr=lr,
            extract=extract,
            rewards=reward or (),
            save_every=save_every,
            resume=resume,
            settings=parse_assignments(settings or ()),
        ),
        output.show_run,
        as_json,
    )


@app.command()
def sft(
    model: flags.Model,
    data: flags.Data,
    out: flags.Out,
    profile: flags.Profile = None,
    eval_data: flags.EvalData = None,
    seed: flags.Seed = None,
    epochs: Annotated[float | None, Option(help="Passes over the data, 1 by default.")] = None,
    steps: flags.Steps = None,
    batch_size: Annotated[int | None, Option(help="Solutions a step.")] = None,
    lr: flags.LearningRate = None,
    extract: flags.Extract = None,
    save_every: flags.SaveEvery = None,
    resume: flags.Resume = False,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Fine-tune a model on worked solutions, thinking included."""
    output.present(
        lambda: tersely.sft(
            model,
            data,
            out,
            profile=profile,
            eval_data=eval_data,
            seed=seed,
            epochs=epochs,
            steps=steps,
            batch_size=batch_size,
            lr=lr,
            extract=extract,
            save_every=save_every,
            resume=resume,
            settings=parse_assignments(settings or ()),
        ),
        output.show_run,
        as_json,
    )


@app.command()
def merge(
    base: Annotated[str, Option(help="The model that training started from.")],
    trained: Annotated[str, Option(help="A model, a run folder or a LoRA adapter.")],
    out: flags.Out,
    keep: Annotated[float, Option(help="The share of the update to keep; 1 is plain interpolation.")] = 0.25,
    scale: Annotated[float, Option(help="The factor on what is kept.")] = 0.7,
    per_tensor: Annotated[bool, Option("--per-tensor", help="Take the share in each tensor apart.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Add the largest part of a training update to its base model, to win back lost accuracy."""
    output.present(
        lambda: tersely.merge(base, trained, out, keep=keep, scale=scale, per_tensor=per_tensor),
        output.show_merge,
        as_json,
    )


@app.command("eval")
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


@app.command()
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


@app.command()
def recipes(
    name: Annotated[str | None, Argument(help="A recipe whose settings to print.")] = None,
    as_json: flags.Json = False,
) -> None:
    """List the recipes, or print one."""
    show = output.show_settings if name else output.show_recipe_list
    output.present(lambda: tersely.recipes(name), show, as_json)
