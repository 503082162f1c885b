"""One run from start to end, of either method. A job is checked as it is made, before any weights load."""

import gc
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

from tersely.config.schema import SftConfig, TrainConfig
from tersely.engines.chat_format import ChatFormat
from tersely.engines.chat_models.chat_model import check_chat_model
from tersely.engines.cluster.ranks import Ranks
from tersely.engines.hardware import Hardware
from tersely.engines.learner import Trainable
from tersely.engines.models import has_fast_path, outline_model
from tersely.engines.policy import Policy
from tersely.engines.prompt_room import fitting_problems
from tersely.engines.vllm.server import Server
from tersely.errors import InputError
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.statistics import Evaluation
from tersely.problems.loading import load_problems
from tersely.problems.repeats import describe_repeats, find_repeats
from tersely.runs.files import scratch_folder, whole_folder
from tersely.runs.folder import RunFolder
from tersely.training.diagnosis import diagnose
from tersely.training.loop import Loop
from tersely.training.solve_rates import select_by_solve_rate
from tersely.training.step import ReinforcementStep
from tersely.training.supervised import SupervisedStep, worked_examples
from tersely.training.trackers import check_trackers
from tersely.types import Plan, Problem
from tersely.workflows.engines import Engines
from tersely.workflows.estimate import check_memory, workload
from tersely.workflows.run_record import check_same_run, describe_run

log = logging.getLogger(__name__)

C = TypeVar("C", TrainConfig, SftConfig)


@dataclass(frozen=True)
class Run:
    """A finished run. `metrics` holds the rows of its metrics.jsonl."""

    folder: Path
    model: Path
    metrics: list[dict[str, Any]]


class _Job(ABC, Generic[C]):
    def __init__(self, config: C, ranks: Ranks | None) -> None:
        self.config: C = config
        self._ranks = ranks
        graded = isinstance(config, TrainConfig)
        problems = load_problems(config.data, config.columns, purpose="train", graded=graded)
        held_out = load_problems(config.eval_data, config.columns, purpose="eval") if config.eval_data else []
        self.record = describe_run(config, problems)
        self._hardware = Hardware.detect(config.hardware)
        self._chat = ChatFormat.load(config.model)
        check_trackers(config)
        problems, held_out = self._hold_out(problems, held_out)
        self._evaluator = Evaluator(held_out, config, self._chat) if held_out else None
        longest = self._prepare(config.select.before_measuring(problems, config.seed))
        for warning in describe_repeats(find_repeats(problems), find_repeats(problems, held_out)):
            log.warning(warning)
        for url in config.sampler.servers:
            Server(url, config.sampler)
        self._work = workload(config, longest, self._evaluator.longest if self._evaluator else 0)
        check_memory(config, self._work)

    def run(self, out: Path, *, resume: bool, start: Path | None = None) -> Run:
        """`start` is the model of the stage before, which that stage has evaluated."""
        config, folder = self.config, RunFolder(out)
        model = str(start.resolve()) if start else config.model
        with folder.locked(), scratch_folder(Path(config.sampler.sync_folder or out), out) as scratch:
            if earlier := folder.earlier_record(resume=resume):
                check_same_run(earlier, self.record, config)
            gc.collect()  # the stage before must be gone before this one takes its memory
            engines = Engines.prepare(config, model, self._chat, self._ranks, self._work, earlier)
            learner = engines.open_learner(**self._scoring)
            if checkpoint := folder.begin(self.record | {"engine": engines.record}):
                learner.restore(checkpoint.folder)
                log.info("Resuming after step %d.", checkpoint.step)

            def open_policy() -> Policy:
                sampler = engines.open_sampler(learner, scratch, self._scoring.get("temperature", 1.0))
                return Policy(self._chat, sampler, config.extract)

            loop = self._loop(folder, learner, open_policy, started=checkpoint is not None)
            if checkpoint:
                loop.step.restore(checkpoint.state)
            loop.run(checkpoint.step if checkpoint else 0, evaluate_first=start is None)
            self._leave_model(folder, learner)
        return Run(out, folder.model, folder.metrics())

    def _hold_out(self, problems: list[Problem], given: list[Problem]) -> tuple[list[Problem], list[Problem]]:
        """The problems to train on, and those to evaluate on meanwhile."""
        return problems, given

    def _leave_model(self, folder: RunFolder, learner: Trainable) -> None:
        with whole_folder(folder.model) as draft:
            learner.export(draft)

    @property
    def _scoring(self) -> dict[str, Any]:
        return {}

    @abstractmethod
    def _prepare(self, problems: Sequence[Problem]) -> int:
        """Returns the tokens of the longest sequence that the run can meet."""

    @abstractmethod
    def _loop(
        self, folder: RunFolder, learner: Trainable, open_policy: Callable[[], Policy], *, started: bool
    ) -> Loop: ...

    def _announce(self, problems: int, batch: str) -> None:
        config = self.config
        ranks = f", {self._ranks.count} ranks" if self._ranks else ""
        log.info(
            f"Training with {config.recipe} on {problems:,} problems ({self._hardware}{ranks}; "
            f"profile {config.profile}): {batch}, rate {config.lr:g}."
        )


class ReinforcementJob(_Job[TrainConfig]):
    def _prepare(self, problems: Sequence[Problem]) -> int:
        config = self.config
        self._problems = fitting_problems(problems, self._chat, *prompt_room(config, self._chat))
        for part in config.parts:
            part.check(Plan(self._problems, config.max_tokens))
            for model in part.chat_models():
                check_chat_model(model)
        if (
            config.overlap
            and not config.sampler.servers
            and (self._ranks or not has_fast_path(outline_model(config.model).config))
        ):
            raise InputError(
                "With several ranks, or this architecture, the built-in sampler cannot run beside the "
                "learner. Switch `overlap` off, or sample from vLLM servers."
            )
        wordiest = max(self._problems, key=lambda problem: sum(len(m["content"]) for m in problem.messages))
        return len(self._chat.prompt(wordiest.messages).token_ids) + config.max_tokens

    @property
    def _scoring(self) -> dict[str, Any]:
        return {
            "temperature": self.config.sampling.temperature,
            "reference": self.config.loss.needs_reference,
        }

    def _loop(
        self, folder: RunFolder, learner: Trainable, open_policy: Callable[[], Policy], *, started: bool
    ) -> Loop:
        config, policy, evaluator = self.config, open_policy(), self._evaluator
        return Loop(
            config,
            folder,
            learner,
            self._step(folder, learner, policy, started=started),
            config.steps,
            config.stop_after_tokens,
            evaluate=(lambda step: evaluator.run(policy, folder.evaluation(step))) if evaluator else None,
            diagnose=partial(diagnose, config=config),
        )

    def _step(
        self, folder: RunFolder, learner: Trainable, policy: Policy, *, started: bool
    ) -> ReinforcementStep:
        config, problems = self.config, self._problems
        if config.select.measures:
            problems = select_by_solve_rate(problems, policy, config, folder.selection, started=started)
        self._announce(
            len(problems),
            f"{config.prompts} x {config.group_size} responses a step, up to {config.max_tokens} tokens",
        )
        return ReinforcementStep(config, problems, policy, learner)


class SupervisedJob(_Job[SftConfig]):
    def _prepare(self, problems: Sequence[Problem]) -> int:
        self._examples = worked_examples(problems, self._chat, self.config)
        return max(len(example.prompt_ids) + len(example.token_ids) for example in self._examples)

    def _loop(
        self, folder: RunFolder, learner: Trainable, open_policy: Callable[[], Policy], *, started: bool
    ) -> Loop:
        config, examples, evaluator = self.config, self._examples, self._evaluator
        size = min(config.batch_size, len(examples))
        steps = math.ceil(config.epochs * len(examples) / size)
        self._announce(len(examples), f"{size} solutions a step")

        def evaluate(step: int) -> Evaluation:
            assert evaluator
            return evaluator.run(open_policy(), folder.evaluation(step))

        return Loop(
            config,
            folder,
            learner,
            SupervisedStep(config, examples, learner),
            min(steps, config.steps or steps),
            evaluate=evaluate if evaluator else None,
        )


Job = ReinforcementJob | SupervisedJob


def prepare_job(config: TrainConfig | SftConfig, ranks: Ranks | None) -> Job:
    return SupervisedJob(config, ranks) if isinstance(config, SftConfig) else ReinforcementJob(config, ranks)


def prompt_room(config: TrainConfig, chat: ChatFormat) -> tuple[int, str]:
    """The tokens that a prompt may have, and how to get more."""
    context = chat.context_length
    if context and config.max_tokens >= context:
        raise InputError(
            f"A response of {config.max_tokens} tokens leaves no room for a prompt in the model's "
            f"context of {context}. Lower --max-tokens."
        )
    if context and context - config.max_tokens < config.max_prompt_tokens:
        return context - config.max_tokens, "Lower --max-tokens to fit more."
    return config.max_prompt_tokens, "Raise max_prompt_tokens with --set."
