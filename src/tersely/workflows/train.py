"""`tersely train`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tersely.config.layers import given
from tersely.config.resolve import RewardSource, resolve_train
from tersely.config.schema import TrainConfig
from tersely.engines.chat_format import ChatFormat
from tersely.engines.hardware import Hardware, detect_profile
from tersely.engines.learner import Learner
from tersely.engines.models import load_model
from tersely.engines.policy import Policy, fitting_problems
from tersely.engines.samplers import build_sampler
from tersely.errors import InputError
from tersely.evaluation.evaluator import Evaluator
from tersely.problems.loading import load_problems
from tersely.runs.folder import RunFolder
from tersely.runs.progress import show_messages
from tersely.training.diagnosis import diagnose
from tersely.training.loop import Loop
from tersely.training.step import ReinforcementStep
from tersely.types import ExtractMode, Problem
from tersely.workflows.run_record import check_same_run, describe_run, locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. `metrics` holds the rows of its metrics.jsonl."""

    folder: Path
    model: Path
    metrics: list[dict[str, Any]]


def train(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    recipe: str | Path = "dler",
    profile: str | None = None,
    eval_data: str | Path | None = None,
    seed: int | None = None,
    steps: int | None = None,
    stop_after_tokens: int | None = None,
    prompts: int | None = None,
    group_size: int | None = None,
    max_tokens: int | None = None,
    lr: float | None = None,
    extract: ExtractMode | None = None,
    rewards: Sequence[RewardSource] = (),
    save_every: int | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Train `model` on the problems in `data`, and write the run to the folder `out`.

    An argument left at None comes from the recipe, as scaled by the hardware profile. `rewards` adds
    functions with TRL's signature, given directly or as "FILE.py:FUNCTION". `settings` reaches every
    other setting by its dotted key, such as {"loss.kl": 0}. Bad input raises `InputError`.
    """
    show_messages()
    flags = given(
        model=locate(model),
        data=locate(data),
        eval_data=eval_data and locate(eval_data),
        profile=profile,
        seed=seed,
        steps=steps,
        stop_after_tokens=stop_after_tokens,
        prompts=prompts,
        group_size=group_size,
        max_tokens=max_tokens,
        lr=lr,
        extract=extract,
        save_every=save_every,
    )
    config = resolve_train(str(recipe), {**flags, **(settings or {})}, rewards, detect_profile=detect_profile)
    return reinforce(config, Path(out), resume=resume)


def reinforce(config: TrainConfig, out: Path, *, resume: bool) -> Run:
    """Everything that can be refused is checked before the weights load or a file is written."""
    folder = RunFolder(out)
    folder.earlier_record(resume=resume)
    problems = load_problems(config.data, config.columns, purpose="train")
    held_out = load_problems(config.eval_data, config.columns, purpose="eval") if config.eval_data else None
    hardware = Hardware.detect(config.hardware)
    chat = ChatFormat.load(config.model)
    record = describe_run(config, problems)
    problems = _trainable(problems, chat, config)
    evaluator = Evaluator(held_out, config, chat) if held_out else None

    with folder.locked():
        if earlier := folder.earlier_record(resume=resume):
            check_same_run(earlier, record)
        learner = Learner(
            load_model(config.model, torch.float32),
            chat,
            config.learner,
            hardware,
            temperature=config.sampling.temperature,
            reference=config.loss.needs_reference,
            seed=config.seed,
        )
        if checkpoint := folder.begin(record):
            learner.restore(checkpoint.folder)
            log.info("Resuming after step %d.", checkpoint.step)
        policy = Policy(chat, build_sampler(learner.model, chat, config.sampler, hardware), config.extract)
        step = ReinforcementStep(config, problems, policy, learner)
        if checkpoint:
            step.restore(checkpoint.state)
        log.info(
            f"Training with {config.recipe} on {len(problems):,} problems "
            f"({hardware}; profile {config.profile}): "
            f"{config.prompts} x {config.group_size} responses a step, up to {config.max_tokens} tokens, "
            f"rate {config.lr:g}."
        )
        Loop(
            config,
            folder,
            learner,
            step,
            config.steps,
            config.stop_after_tokens,
            evaluate=(lambda number: evaluator.run(policy, out / "eval" / f"step-{number:06d}"))
            if evaluator
            else None,
            diagnose=partial(diagnose, config=config),
        ).run(checkpoint.step if checkpoint else 0)
    return Run(out, folder.model, folder.metrics())


def _trainable(problems: Sequence[Problem], chat: ChatFormat, config: TrainConfig) -> list[Problem]:
    context = chat.context_length
    if context and config.max_tokens >= context:
        raise InputError(
            f"A response of {config.max_tokens} tokens leaves no room for a prompt in the model's context of "
            f"{context}. Lower --max-tokens."
        )
    if context and context - config.max_tokens < config.max_prompt_tokens:
        return fitting_problems(
            problems, chat, context - config.max_tokens, "Lower --max-tokens to fit more."
        )
    return fitting_problems(problems, chat, config.max_prompt_tokens, "Raise max_prompt_tokens with --set.")
