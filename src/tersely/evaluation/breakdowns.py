"""An evaluation taken apart: by token limit, by difficulty, and by what its responses say."""

import re
from collections.abc import Sequence
from statistics import fmean, quantiles
from typing import Any

import numpy as np

from tersely.data.selection import read_rating
from tersely.rows import cell
from tersely.types import Group, Rollout

Table = list[dict[str, Any]]

_MOST_LEVELS = 10
_DOUBT = re.compile(r"\b(?:but|wait|alternatively|however|hmm+|not sure|backtrack|another)\b", re.IGNORECASE)


def by_limit(rollouts: Sequence[Rollout], token_limit: int) -> Table:
    """Tabulate what the same responses would score under tighter token limits, two to a doubling."""
    tokens = np.array([rollout.tokens for rollout in rollouts])
    correct = np.array([rollout.correct for rollout in rollouts])
    limits = {size * 2**power for power in range(1, token_limit.bit_length()) for size in (2, 3)}
    return [
        {
            "limit": tighter,
            "accuracy": float((correct & (tokens <= tighter)).mean()),
            "mean_tokens": float(tokens.clip(max=tighter).mean()),
        }
        for tighter in [*sorted(tighter for tighter in limits if tighter < token_limit), token_limit]
    ]


def by_difficulty(groups: Sequence[Group], columns: Sequence[str]) -> Table:
    """Tabulate the results by the first of `columns` that the data has, or else by the model's solve rate."""
    for column in columns:
        values = [cell(group.problem.columns, column) for group in groups]
        if any(value not in (None, "") for value in values):
            levels = _levels(values)
            break
    else:
        solved = "agreeing" if groups[0].problem.self_gold else "solved"
        names = {0.0: f"never {solved}", 1.0: f"always {solved}"}
        rates = [group.successes / len(group.rollouts) for group in groups]
        levels = [
            (-rate if rate in names else -0.5, names.get(rate, f"sometimes {solved}")) for rate in rates
        ]
    members: dict[tuple[float, str], list[Group]] = {}
    for level, group in zip(levels, groups, strict=True):
        members.setdefault(level, []).append(group)
    return [
        {
            "difficulty": level[1],
            "problems": len(members[level]),
            "accuracy": fmean(rollout.correct for group in members[level] for rollout in group.rollouts),
            "mean_tokens": fmean(rollout.tokens for group in members[level] for rollout in group.rollouts),
        }
        for level in sorted(members)
    ]


def traces(rollouts: Sequence[Rollout]) -> Table:
    """Tabulate DLER's statistics (arXiv 2510.15110): steps split at blank lines, and words of doubt."""
    kinds = {
        "all": rollouts,
        "correct": [rollout for rollout in rollouts if rollout.correct],
        "wrong": [rollout for rollout in rollouts if not rollout.correct],
    }
    return [
        {
            "responses": kind,
            "count": len(chosen),
            "steps": (steps := fmean(_steps(rollout.text) for rollout in chosen)),
            "tokens_per_step": fmean(rollout.tokens for rollout in chosen) / steps,
            "doubt_words": fmean(len(_DOUBT.findall(rollout.text)) for rollout in chosen),
        }
        for kind, chosen in kinds.items()
        if chosen
    ]


def _steps(text: str) -> int:
    return len(re.split(r"\n\s*\n", text.strip()))


def _levels(values: Sequence[object]) -> list[tuple[float, str]]:
    """Return each value's place in the order, and its name. Many distinct ratings are put into fifths."""
    ratings = [read_rating(value) for value in values]
    rated = [rating for rating in ratings if rating is not None]
    edges = [min(rated), *quantiles(rated, n=5), max(rated)] if len(set(rated)) > _MOST_LEVELS else []

    def level(value: object, rating: float | None) -> tuple[float, str]:
        if rating is None:
            return np.inf, "unrated" if value is None or value != value else str(value).strip() or "unrated"
        if not edges:
            return rating, f"{rating:g}"
        band = sum(rating > edge for edge in edges[1:-1])
        return band, f"{edges[band]:.3g} to {edges[band + 1]:.3g}"

    return [level(value, rating) for value, rating in zip(values, ratings, strict=True)]
