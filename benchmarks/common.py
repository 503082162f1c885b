"""What the benchmarks share."""

import json
import multiprocessing
import resource
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import tersely

T = TypeVar("T")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, GROUP_SIZE, MAX_TOKENS, LR = 8, 8, 192, 1e-6


def in_own_process(function: Callable[..., T], *arguments: Any) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_gb() -> float:
    """A child starts from its parent's peak, so a parent must stay small."""
    return (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def read_rows(data: str, count: int) -> list[dict[str, Any]]:
    # Imported here, since against_commit.py runs the rest of this file on commits that lack these modules.
    from tersely.data.columns import Columns
    from tersely.data.loading import read_problems

    problems = read_problems(data, Columns(), purpose="train").problems[:count]
    return [{"prompt": list(problem.messages), "answer": problem.gold} for problem in problems]


def parity(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [float(sum(ids) % 2) for ids in completion_ids]


def last_step(
    model: str, rows: list[dict[str, Any]], steps: int, max_tokens: int, precision: str = "auto"
) -> dict[str, Any]:
    """Train all weights on exactly these rows each step, with no KL and a reward that skips no group."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "problems.jsonl")
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        run = tersely.train(
            model,
            data,
            Path(folder, "run"),
            recipe="grpo",
            steps=steps,
            prompts=len(rows),
            group_size=GROUP_SIZE,
            max_tokens=max_tokens,
            lr=LR,
            rewards=[parity],
            settings={
                "loss.kl": 0,
                "loss.average": "tokens",
                "rewards.correct": False,
                "hardware.precision": precision,
            },
        )
    return run.metrics[-1] | {"peak_gb": peak_gb()}
