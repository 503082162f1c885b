"""Live progress on standard error. It follows the `tersely` logger: above INFO there is none."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

log = logging.getLogger(__name__)
console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

_FIGURES = {
    "accuracy": "accuracy {:4.0%}",
    "mean_tokens": "length {:5.1f}",
    "entropy": "entropy {:.2f}",
    "informative": "informative {:4.0%}",
    "groups_rescued": "rescued {}",
    "grad_norm": "grad {:5.2f}",
}


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        console.print(
            ("Warning: " if warning else "") + record.getMessage(), style="yellow" if warning else ""
        )


def show_messages() -> None:
    """Print the package's messages, unless the program has set up logging for itself."""
    logger = logging.getLogger("tersely")
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.setLevel(logger.level or logging.INFO)


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Yields the function that advances the bar by one, whatever it is given."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    hidden = not (console.is_terminal and log.isEnabledFor(logging.INFO))
    with Progress(*columns, console=console, transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task(description, total=total)
        yield lambda *_: bar.advance(task)


def report_step(metrics: Mapping[str, Any], steps: int, seconds_left: float) -> None:
    figures = [form.format(metrics[key]) for key, form in _FIGURES.items() if metrics.get(key) is not None]
    if metrics["accuracy"] is None:  # only a supervised loss says how training goes
        figures.insert(0, f"loss {metrics['loss']:.3f}")
    step = f"step {metrics['step']:>{len(str(steps))}}/{steps}"
    log.info("  ".join([step, *figures, f"{duration(seconds_left)} left"]))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s"
