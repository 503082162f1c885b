"""Selecting problems by how often the model solves them."""

import logging
from collections.abc import Sequence
from pathlib import Path

from tersely.algorithms.filters import KeepAll
from tersely.config.schema import TrainConfig
from tersely.core.errors import InputError
from tersely.core.progress import progress_bar
from tersely.core.seeds import derive_seed
from tersely.core.values import Problem
from tersely.data.loading import fingerprint
from tersely.models.saved.identity import identify
from tersely.rollout.policy import Policy, Task
from tersely.storage.files import read_record, write_record
from tersely.tasks.selection import ShuffledEpochs

log = logging.getLogger(__name__)

_SMALLEST_ROUND, _LARGEST_ROUND = 8, 1024
_DECIDING_SETTINGS = {"model", "seed", "extract", "verifier", "prompt", "max_tokens", "sampling", "select"}


def select_by_solve_rate(
    problems: Sequence[Problem], policy: Policy, config: TrainConfig, record: Path, *, started: bool
) -> list[Problem]:
    """Measure problems in a seeded order until there are as many as the run can draw.

    The rates go to `record` as they come. Once training has `started`, the model that they describe is gone,
    so the record alone decides.
    """
    key = config.model_dump(mode="json", include=_DECIDING_SETTINGS) | {"data": fingerprint(problems)}
    key["model"] = identify(config.model)
    saved = read_record(record) if started or record.exists() else None
    rates: dict[str, float] = saved["solve_rates"] if saved and (started or saved["of"] == key) else {}
    order = ShuffledEpochs(problems, derive_seed(config.seed, "selection")).take(len(problems))
    refills = 1 if isinstance(config.filter, KeepAll) else 2 * config.max_rounds

    def chosen() -> list[Problem]:
        return [
            problem for problem in problems if problem.id in rates and config.select.admits(rates[problem.id])
        ]

    while not started and len(rates) < len(order):
        if (missing := config.steps * config.prompts * refills - len(chosen())) <= 0:
            break
        batch = order[len(rates) :][: min(max(missing, _SMALLEST_ROUND), _LARGEST_ROUND)]
        sizes = config.select.samples, config.token_limit
        tasks = [
            Task(problem, derive_seed(config.seed, "selection", problem.id), *sizes) for problem in batch
        ]
        with progress_bar("Measuring solve rates", len(batch)) as advance:
            groups = policy.sample(tasks, config.sampling, advance)
        rates |= {group.problem.id: group.solve_rate for group in groups}
        write_record(record, {"of": key, "solve_rates": rates})
    if not chosen():
        raise InputError(
            f"No problem is selected: the solve rates run from {min(rates.values()):g} to "
            f"{max(rates.values()):g}. Change select.min_solve_rate or select.max_solve_rate."
        )
    log.info(f"Selected {len(chosen()):,} of the {len(rates):,} problems whose solve rate was measured.")
    return chosen()
