"""The commands that make a model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tersely
from tersely.cli import flags, output, verdicts
from tersely.config.layers import parse_assignments


def demo(
    out: Annotated[Path | None, Option(help="The run folder. By default, a new one under runs/.")] = None,
    recipe: flags.ShortenRecipe = None,
    seed: flags.Seed = None,
    stop_after_tokens: flags.StopAfterTokens = None,
    resume: flags.Resume = False,
    as_json: flags.Json = False,
) -> None:
    """Shorten a small real model on word problems, and show it before and after."""
    output.present(
        lambda: tersely.demo(
            out, recipe=recipe, seed=seed, stop_after_tokens=stop_after_tokens, resume=resume
        ),
        verdicts.show_demo,
        as_json,
    )


def shorten(
    out: flags.Out,
    model: Annotated[str | None, flags.MODEL] = None,
    data: Annotated[str | None, flags.DATA] = None,
    cut: flags.Cut = None,
    max_loss: flags.MaxLoss = None,
    recipe: flags.ShortenRecipe = None,
    profile: flags.Profile = None,
    eval_data: Annotated[str | None, Option(help="The test. By default, a quarter of --data.")] = None,
    seed: flags.Seed = None,
    steps: Annotated[int | None, Option(help="The most training steps.")] = None,
    stop_after_tokens: flags.StopAfterTokens = None,
    prompts: flags.Prompts = None,
    group_size: flags.GroupSize = None,
    max_tokens: Annotated[int | None, Option(help="The loosest limit that training may use.")] = None,
    lr: flags.LearningRate = None,
    extract: flags.Extract = None,
    reward: flags.Rewards = None,
    save_every: flags.SaveEvery = None,
    resume: flags.Resume = False,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Train a model towards a goal, and test whether it got there. Exits with 3 unless it did."""
    verdicts.present(
        lambda: tersely.shorten(
            model,
            data,
            out,
            cut=cut,
            max_loss=max_loss,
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
        verdicts.show_proof,
        as_json,
    )


def train(
    out: flags.Out,
    model: Annotated[str | None, flags.MODEL] = None,
    data: Annotated[str | None, flags.DATA] = None,
    recipe: flags.TrainRecipe = None,
    profile: flags.Profile = None,
    eval_data: flags.EvalData = None,
    seed: flags.Seed = None,
    steps: flags.Steps = None,
    stop_after_tokens: flags.StopAfterTokens = None,
    prompts: flags.Prompts = None,
    group_size: flags.GroupSize = None,
    max_tokens: flags.MaxTokens = None,
    lr: flags.LearningRate = None,
    extract: flags.Extract = None,
    reward: flags.Rewards = None,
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


def sft(
    out: flags.Out,
    model: Annotated[str | None, flags.MODEL] = None,
    data: Annotated[str | None, flags.DATA] = None,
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


def recipes(
    name: Annotated[str | None, Argument(help="A recipe whose settings to print.")] = None,
    as_json: flags.Json = False,
) -> None:
    """List the recipes, or print one."""
    show = output.show_settings if name else output.show_recipe_list
    output.present(lambda: tersely.recipes(name), show, as_json)
