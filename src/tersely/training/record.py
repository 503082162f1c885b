"""What happened in one step, and the log rows and warnings that it amounts to."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from tersely.config.schema import TrainConfig
from tersely.training.updates import TrainedBatch
from tersely.types import Group, response_row


class StepRecord:
    """Accuracy, length and entropy cover every first sample: the kept groups are a biased choice."""

    def __init__(self, step: int, config: TrainConfig, ranks: int) -> None:
        self._ranks = ranks
        self.counts: Counter[str] = Counter()
        self.notes: Mapping[int, Mapping[str, Any]] = {}
        self.kept: list[Group] = []
        self.advantages: Sequence[Sequence[float]] = []
        self.updates: list[TrainedBatch] = []
        self._step = step
        self._config = config
        self._sampled: list[Group] = []
        self._scored: list[tuple[Group, bool]] = []
        self._passed = 0
        self._seconds: dict[str, float] = {}

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        key = f"seconds_{phase}"
        self._seconds[key] = self._seconds.get(key, 0.0) + time.perf_counter() - start

    def add_sampled(self, groups: Sequence[Group]) -> None:
        self._sampled += groups
        self.counts["sampled_tokens"] += sum(rollout.tokens for group in groups for rollout in group.rollouts)

    def add_scored(self, groups: Sequence[Group], passed: Sequence[bool]) -> None:
        """Groups that pass the filter are kept until the batch is full."""
        self._passed += sum(passed)
        for group, passes in zip(groups, passed, strict=True):
            kept = passes and len(self.kept) < self._config.prompts
            self._scored.append((group, kept))
            if kept:
                self.kept.append(group)

    def metrics(self) -> dict[str, Any]:
        rollouts = [rollout for group in self._sampled for rollout in group.rollouts]
        statuses = Counter(rollout.grade.status for rollout in rollouts)
        scored = [group for group, _ in self._scored]
        # Surplus groups got no advantages; they are taken to be as informative as the kept ones.
        informative = fmean([any(values) for values in self.advantages] or [0]) * self._passed / len(scored)
        return {
            **self.counts,
            "max_tokens": self._config.max_tokens,
            "accuracy": statuses["correct"] / len(rollouts),
            "mean_tokens": fmean(rollout.tokens for rollout in rollouts),
            "truncated": statuses["cut_off"] / len(rollouts),
            "no_answer": statuses["no_answer"] / len(rollouts),
            # The mean surprise of sampled tokens estimates the entropy without bias, and costs nothing.
            "entropy": -fmean(value for rollout in rollouts for value in rollout.log_probs or ()),
            "reward": fmean(reward for group in scored for reward in group.rewards),
            **{
                f"reward_{name}": fmean(value for group in scored for value in group.terms[name])
                for name in self._config.rewards
            },
            "constant_rewards": [
                name
                for name in self._config.rewards
                if len({v for group in scored for v in group.terms[name]}) == 1
            ],
            "informative": informative,
            "groups": len(scored),
            "groups_kept": len(self.kept),
            "groups_all_correct": sum(group.successes == len(group.rollouts) for group in scored),
            "groups_all_wrong": sum(group.successes == 0 for group in scored),
            "grader_timeouts": statuses["timeout"],
            "grader_errors": statuses["error"],
            **update_metrics(self.updates, self._ranks),
            **self._drift(),
            **self._seconds,
        }

    def rollouts(self) -> Iterator[dict[str, Any]]:
        advantages = iter(self.advantages)
        for index, (group, kept) in enumerate(self._scored[: self._config.logged_groups]):
            values = next(advantages) if kept else None
            for row, (rollout, reward) in enumerate(zip(group.rollouts, group.rewards, strict=True)):
                yield {
                    "step": self._step,
                    "group": index,
                    **response_row(group.problem, rollout),
                    "origin": rollout.origin,
                    "limit": group.limit,
                    "solve_rate": group.solve_rate,
                    "rewards": {name: term[row] for name, term in group.terms.items()},
                    "reward": reward,
                    "kept": kept,
                    "advantage": None if values is None else float(values[row]),
                    **rollout.notes,
                    **self.notes.get(id(rollout), {}),
                }

    def _drift(self) -> dict[str, float | None]:
        """How far the learner is from the sampler, before the first update, and from the reference."""
        gaps, divergences = [], []
        for index, batch in enumerate(self.updates):
            for example, log_probs in zip(batch.examples, batch.update.log_probs, strict=True):
                if index == 0 and example.sampler_log_probs is not None:
                    gaps.append(log_probs - example.sampler_log_probs)
                if example.reference_log_probs is not None:
                    divergences.append((log_probs - example.reference_log_probs).square() / 2)
        figures = {"sampler_gap": _finite_mean([gap.abs() for gap in gaps]), "kl": _finite_mean(divergences)}
        if cap := getattr(self._config.loss, "correction_cap", None):
            figures["correction_capped"] = _finite_mean([(gap.exp() > cap).float() for gap in gaps])
        return figures


def update_metrics(batches: Sequence[TrainedBatch], ranks: int) -> dict[str, Any]:
    applied = [batch.update for batch in batches if batch.update.applied]
    shares = [sum(batch.update.rank_tokens[rank] for batch in batches) for rank in range(ranks) if ranks > 1]
    return {
        **({"rank_tokens": shares} if shares else {}),
        "trained_tokens": sum(len(example.token_ids) for batch in batches for example in batch.examples),
        "loss": fmean([update.loss for update in applied] or [0]),
        "grad_norm": fmean([update.grad_norm for update in applied] or [0]),
        "updates": len(applied),
        "skipped_updates": len(batches) - len(applied),
    }


def _finite_mean(values: list[Tensor]) -> float | None:
    mean = torch.cat(values).mean() if values else None
    return mean.item() if mean is not None and mean.isfinite() else None
