"""Checking all that can be checked of a run before any weights load."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tersely.config.schema import SftConfig, TrainConfig
from tersely.data.loading import load_problems
from tersely.data.repeats import describe_repeats, find_repeats
from tersely.errors import InputError
from tersely.evaluation.evaluator import Evaluator
from tersely.hardware.device import rank_counts
from tersely.inference.vllm.server import Server
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import has_fast_path, outline_model
from tersely.rollout.chat_models import check_chat_model
from tersely.rollout.prompt_length import fitting_problems, prompt_room
from tersely.startup.memory_plan import Workload
from tersely.trainer.monitoring.trackers import check_trackers
from tersely.trainer.setup.memory import check_memory, workload
from tersely.trainer.setup.run_record import describe_run
from tersely.trainer.supervised import worked_examples
from tersely.types import Example, Plan, Problem

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    """The problems to train on and to evaluate on, and the `record` for run.json that fingerprints them."""

    train: list[Problem]
    held_out: list[Problem]
    record: dict[str, Any]


@dataclass(frozen=True)
class PreparedRun:
    """A run that has passed its checks. It trains on `problems`, or in fine-tuning on `examples`."""

    config: TrainConfig | SftConfig
    record: dict[str, Any]
    chat: ChatFormat
    problems: Sequence[Problem]
    examples: Sequence[Example]
    evaluator: Evaluator | None
    workload: Workload


def read_data(config: TrainConfig | SftConfig) -> RunData:
    train = load_problems(
        config.data, config.columns, purpose="train", graded=isinstance(config, TrainConfig)
    )
    held_out = load_problems(config.eval_data, config.columns, purpose="eval") if config.eval_data else []
    return RunData(train, held_out, describe_run(config, train))


def prepare_run(config: TrainConfig | SftConfig, data: RunData) -> PreparedRun:
    """Check the model's files, the prompts, the parts, the servers and the memory."""
    chat = ChatFormat.load(config.model)
    check_trackers(config)
    evaluator = Evaluator(data.held_out, config, chat) if data.held_out else None
    problems, examples = config.select.before_measuring(data.train, config.seed), []
    if isinstance(config, SftConfig):
        examples = worked_examples(problems, chat, config)
        longest = max(len(example.prompt_ids) + len(example.token_ids) for example in examples)
    else:
        room = prompt_room(chat, config.max_tokens, config.max_prompt_tokens)
        problems = fitting_problems(problems, chat, *room)
        _check_parts(config, problems)
        wordiest = max(problems, key=lambda problem: sum(len(m["content"]) for m in problem.messages))
        longest = len(chat.prompt(wordiest.messages).token_ids) + config.max_tokens
    for warning in describe_repeats(find_repeats(data.train), find_repeats(data.train, data.held_out)):
        log.warning(warning)
    for url in config.sampler.servers:
        Server(url, config.sampler)
    work = workload(config, longest, evaluator.longest if evaluator else 0)
    check_memory(config, work)
    return PreparedRun(config, data.record, chat, problems, examples, evaluator, work)


def _check_parts(config: TrainConfig, problems: Sequence[Problem]) -> None:
    for part in config.parts:
        part.check(Plan(problems, config.max_tokens))
        for model in part.chat_models():
            check_chat_model(model)
    local_overlap = config.overlap and not config.sampler.servers
    if local_overlap and (rank_counts()[0] > 1 or not has_fast_path(outline_model(config.model).config)):
        raise InputError(
            "With several ranks, or this architecture, the built-in sampler cannot run beside the "
            "learner. Switch `overlap` off, or sample from vLLM servers."
        )
