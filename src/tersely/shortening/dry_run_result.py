"""The result of a dry run. This module must not import torch."""

from dataclasses import dataclass

from tersely.core.values import Measure
from tersely.inference.memory_plan import Memory
from tersely.verdict.power import Power


@dataclass(frozen=True)
class DryRun:
    """What `shorten` would do and take, judged by a short trial on validation problems.

    Attributes:
        split: The number of problems in `train`, `validation` and `test`.
        measure: `accuracy`, or `agreement` where the golds are the original's own answers.
        trial_responses: The number of responses that the figures rest on.
        accuracy: The share of those that are correct.
        mean_tokens: Their mean length.
        token_limit: The token limit that training would start with.
        likely_cut: The cut if the model came to answer as its correct responses within that limit do, or in
            `distill` as its teacher does. It is None if there is no such response.
        goal_cut: The goal's least cut.
        goal_max_loss: The goal's largest loss.
        power: What the test can show. `reach` is how far below a change its lower bound would lie, `chance`
            how often a model as good as the original would pass on accuracy, and `problems_needed` the test
            that brings `reach` within the goal.
        seconds: The likely time of the whole run, its test included.
        seconds_range: The time if the first validation meets the goal, and if every step is taken.
        memory: The memory plan.
        memory_in_trial_gb: The memory that the trial held after its step.
        disk_gb: The most disk space that the run folder takes.
    """

    split: dict[str, int]
    measure: Measure
    trial_responses: int
    accuracy: float
    mean_tokens: float
    token_limit: int
    likely_cut: float | None
    goal_cut: float
    goal_max_loss: float
    power: Power
    seconds: float
    seconds_range: tuple[float, float]
    memory: Memory
    memory_in_trial_gb: float
    disk_gb: float
