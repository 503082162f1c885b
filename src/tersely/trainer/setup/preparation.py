"""Checking all that can be checked of a run before any weights load."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tersely.config.schema import SftConfig, TrainConfig
from tersely.data.repeats import describe_repeats, find_repeats
from tersely.errors import InputError
from tersely.evaluation.agreement.vote import Vote
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.evaluation.problem_sets import ProblemSet, load_set
from tersely.hardware.device import rank_counts
from tersely.inference.vllm.launch import find_interpreter
from tersely.inference.vllm.server import Server
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import has_fast_path, outline_model
from tersely.models.saved.model import SavedModel
from tersely.models.saved.original import open_original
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
    held_out: ProblemSet
    record: dict[str, Any]


@dataclass(frozen=True)
class PreparedRun:
    """A run that has passed its checks. It trains on `problems`, or in fine-tuning on `examples`.

    The `vote` has not been held yet, so problems that take the original's answers still lack them.
    """

    config: TrainConfig | SftConfig
    record: dict[str, Any]
    chat: ChatFormat
    problems: Sequence[Problem]
    examples: Sequence[Example]
    evaluator: Evaluator | None
    workload: Workload
    original: SavedModel
    vote: Vote


def read_data(config: TrainConfig | SftConfig, earlier: Mapping[str, Any] | None = None) -> RunData:
    """Read the run's data. `earlier` is the record of the run to resume."""
    known = earlier and earlier.get("failing_rows")
    graded = isinstance(config, TrainConfig)
    optional = isinstance(config, TrainConfig) and not config.needs_grades
    train = load_set(config.data, config, "train", graded=graded, golds_optional=optional, known=known)
    held_out = load_set(
        config.eval_data, config, "eval", golds_optional=optional, known=known, most=config.eval.limit
    )
    about = {"left_out": train.left_out, "failing_rows": {**train.failing, **held_out.failing}}
    about |= {"vote": earlier["vote"]} if earlier and "vote" in earlier else {}
    return RunData(train.problems, held_out, describe_run(config, train.problems) | about)


def prepare_run(config: TrainConfig | SftConfig, data: RunData, votes: Path) -> PreparedRun:
    """Check the model's files, the prompts, the parts, the servers and the memory."""
    chat = ChatFormat.load(config.model, config.prompt)
    chat.warn_of_unused_variables()
    for judge in config.verifier.chat_models():
        check_chat_model(judge)
    check_trackers(config)
    held_out, record = data.held_out.problems, data.record
    vote = Vote(config, chat, lambda: load_policy(config), votes, record.get("vote", {}).get("plan"))
    evaluator = (
        Evaluator(held_out, config, chat, data.held_out.left_out, "the evaluation", vote)
        if held_out
        else None
    )
    problems, examples = config.select.before_measuring(data.train, config.seed), []
    if isinstance(config, SftConfig):
        examples = worked_examples(problems, chat, config)
        longest = max(len(example.prompt_ids) + len(example.token_ids) for example in examples)
    else:
        teacher = config.teacher  # whose prompt is longer by its instruction
        told = len(chat.encode(f"\n\n{teacher.instruction}")) + 1 if teacher else 0
        room = prompt_room(chat, config.max_tokens + told, config.max_prompt_tokens)
        problems, overlong = fitting_problems(problems, chat, *room, "training")
        record = record | {"left_out": record["left_out"] + overlong}
        _check_parts(config, problems)
        # A judge would be paid for grades that nothing learns from.
        if not config.needs_grades and config.verifier.chat_models():
            problems = [replace(problem, gold="", self_gold=True) for problem in problems]
        wordiest = max(problems, key=lambda problem: len(str((problem.messages, problem.tools))))
        longest = len(chat.prompt(wordiest.messages, wordiest.tools).token_ids) + config.max_tokens
    for warning in describe_repeats(
        find_repeats(data.train, same=config.verifier.same_answer), find_repeats(data.train, held_out)
    ):
        log.warning(warning)
    for url in config.sampler.servers:
        Server(url, config.sampler)
    if config.sampler.starts_vllm:
        find_interpreter(config.sampler.vllm_python, "sampler.vllm_python")
        if rank_counts()[0] > 1:
            raise InputError(
                "sampler.engine=vllm is for one GPU. With several, start `tersely serve` on some of them, "
                "and name it in sampler.servers."
            )
    work = workload(config, longest, evaluator.longest if evaluator else 0)
    check_memory(config, work)
    return PreparedRun(
        config, record, chat, problems, examples, evaluator, work, open_original(config.model), vote
    )


def _check_parts(config: TrainConfig, problems: Sequence[Problem]) -> None:
    for part in config.parts:
        part.check(Plan(problems, config.max_tokens))
        for model in part.chat_models():
            check_chat_model(model)
    if not config.needs_grades and (unread := [name for name in config.rewards if name != "correct"]):
        log.warning(f"The loss `distill` reads no reward, so these are only logged: {', '.join(unread)}.")
    local_overlap = config.overlap and not config.sampler.servers
    if local_overlap and (rank_counts()[0] > 1 or not has_fast_path(outline_model(config.model).config)):
        raise InputError(
            "With several ranks, or this architecture, the built-in sampler cannot run beside the "
            "learner. Switch `overlap` off, or sample from vLLM servers."
        )
