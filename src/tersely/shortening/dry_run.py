"""`shorten --dry-run`: what a run would do and take, from a short timed trial that leaves nothing behind."""

import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from tersely.chat.messages import with_instruction
from tersely.config.schema import ShortenConfig
from tersely.core.values import Group
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.hardware.memory import in_use_gb
from tersely.hardware.ranks import Ranks
from tersely.rollout.policy import Task, TokenPolicy
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.dry_run_result import DryRun
from tersely.shortening.setup import Shortening, set_up
from tersely.storage.run_folder import RunFolder
from tersely.trainer.reinforcement import ReinforcementStep
from tersely.trainer.run import OpenRun, open_run
from tersely.trainer.setup.disk import disk_gb
from tersely.trainer.setup.golds import problems_to_vote_on
from tersely.trainer.setup.memory import plan_on_this_machine
from tersely.trainer.setup.preparation import PreparedRun
from tersely.trainer.setup.token_limit import check_limit
from tersely.verdict.power import power_of

_TRIAL_SAMPLES = 2
_STEADY_SHARE = 0.75  # of the trial's problems; after them the batch is too empty to tell its speed


@dataclass(frozen=True)
class _Sampled:
    """The trial's responses, a full batch's tokens a second, and the wait for its last responses."""

    groups: list[Group]
    speed: float
    tail: float

    @property
    def lengths(self) -> list[tuple[int, bool]]:
        return [(rollout.tokens, rollout.correct) for group in self.groups for rollout in group.rollouts]

    @property
    def length(self) -> float:
        return fmean(tokens for tokens, _ in self.lengths)


def dry_run(config: ShortenConfig, ranks: Ranks | None) -> DryRun:
    """Sample one batch of validation problems, and take two steps. The test problems stay unseen."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = RunFolder(Path(scratch, "run")), time.perf_counter()
        work = set_up(config, folder, None)
        count = max(1, min(config.sampler.rows // _TRIAL_SAMPLES, len(work.validator.problems)))
        trial = work.validator.first(count)
        with folder.locked():
            folder.write_record(work.run.record)
            trial.find_golds()
            sampled, taught, loading = _measure(work, trial, start)
            if not config.max_tokens:
                work = work.sized_for(sampled.lengths)
            config, memory = work.config, plan_on_this_machine(work.config, work.run.workload)
            limit, shortened = config.token_limit, taught
            if not config.teacher:
                limit = ControllerState.begin(sampled.lengths, config.goal.cut / 100, limit).limit
                fitting = [tokens for tokens, correct in sampled.lengths if correct and tokens <= limit]
                shortened = fmean(fitting) if fitting else None
            prepared = _without_the_vote(work, trial)
            with open_run(prepared, folder, ranks, resume=False, start=work.start) as run:
                (first, step), peak = _time_steps(run, config, limit), in_use_gb()
    loading += max(0, first - step)
    least, most = (
        _seconds(work, sampled, shortened or sampled.length, step, n) + loading for n in _steps(config)
    )
    outcomes = [[rollout.correct for rollout in group.rollouts] for group in sampled.groups]
    return DryRun(
        split={name: len(part) for name, part in vars(work.split).items()},
        measure=work.test.measure,
        trial_responses=len(sampled.lengths),
        accuracy=fmean(correct for _, correct in sampled.lengths),
        mean_tokens=sampled.length,
        token_limit=limit,
        likely_cut=None if shortened is None else 1 - shortened / sampled.length,
        goal_cut=config.goal.cut / 100,
        goal_max_loss=config.goal.max_loss / 100,
        power=power_of(outcomes, len(work.test.problems), config.eval.samples, config.goal),
        seconds=math.sqrt(least * most),
        seconds_range=(least, most),
        memory=memory,
        memory_in_trial_gb=peak,
        disk_gb=disk_gb(work.run),
    )


def _measure(work: Shortening, trial: Evaluator, start: float) -> tuple[_Sampled, float | None, float]:
    """Sample the original. Also gives the mean length of its teacher, if any, and the seconds of loading."""
    policy, teacher = load_policy(work.config, work.start), work.config.teacher
    loading = time.perf_counter() - start
    # The first batch also compiles kernels and captures graphs, which a run does only once.
    policy.sample([Task(problem, 0, _TRIAL_SAMPLES, 2) for problem in trial.problems[:1]], work.config.eval)
    sampled = _sample(trial, policy)
    return sampled, _sample(trial, policy, teacher.instruction).length if teacher else None, loading


def _without_the_vote(work: Shortening, trial: Evaluator) -> PreparedRun:
    """Cut the run down to the trial's problems, so that only those are voted on, and any answer will do."""
    vote = work.config.vote.model_copy(update={"problems": 2 * work.config.prompts, "majority": 0})
    config = work.config.model_copy(update={"vote": vote})
    return replace(work.run, config=config, evaluator=trial)


def _sample(evaluator: Evaluator, policy: TokenPolicy, instruction: str | None = None) -> _Sampled:
    told = [replace(p, messages=with_instruction(p.messages, instruction)) for p in evaluator.problems]
    limits = (min(evaluator.max_tokens, policy.chat.room_after(p.messages, p.tools)) for p in told)
    tasks = [Task(told[i], evaluator.seed_of(i), _TRIAL_SAMPLES, limit) for i, limit in enumerate(limits)]
    ends: list[tuple[float, int]] = []
    start = time.perf_counter()
    groups = policy.sample(
        tasks,
        evaluator.config.eval,
        lambda group: ends.append((time.perf_counter() - start, max(r.tokens for r in group.rollouts))),
    )
    seconds, reach = ends[int(_STEADY_SHARE * (len(ends) - 1))]
    lengths = [rollout.tokens for group in groups for rollout in group.rollouts]
    speed = sum(min(length, reach) for length in lengths) / seconds
    return _Sampled(groups, speed, max(0, time.perf_counter() - start - sum(lengths) / speed))


def _time_steps(run: OpenRun, config: ShortenConfig, limit: int) -> list[float]:
    """Time two steps. The first also compiles and makes the optimiser's state, so the second is the usual."""
    policy, seconds = run.open_policy(), []
    if not run.prepared.limit_measured:
        check_limit(policy, run.prepared.problems, config)
    step = ReinforcementStep(
        config.model_copy(update={"steps": 2}), run.prepared.problems, policy, run.learner
    )
    step.set_token_limit(limit)
    for number in (1, 2):
        start = time.perf_counter()
        step(number, config.lr)
        seconds.append(time.perf_counter() - start)
    return seconds


def _steps(config: ShortenConfig) -> tuple[int, int]:
    """Give the fewest steps, should the first validation meet the goal, and the most."""
    return min(config.eval_every, config.steps), config.steps


def _seconds(work: Shortening, sampled: _Sampled, shortened: float, step: float, steps: int) -> float:
    config, original = work.config, sampled.length
    validations = math.ceil(steps / config.eval_every)
    tokens = work.validation_tokens(original + validations * shortened) + work.test_tokens(
        original, shortened
    )
    voted = len(problems_to_vote_on(work.run)) + len(work.validator.problems) * (
        work.validator.measure == "agreement"
    )
    tokens += voted * work.run.vote.samples * original
    long_evaluations = 2 + len(work.guards)  # of the original, whose longest responses end a batch alone
    return steps * step + tokens / sampled.speed + long_evaluations * sampled.tail
