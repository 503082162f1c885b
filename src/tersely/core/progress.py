"""Live progress on standard error. It follows the `tersely` logger: above INFO there is none."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from threading import Lock
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tersely.core.text import PlainConsole

log = logging.getLogger(__name__)
console = PlainConsole(stderr=True, soft_wrap=True)

_bars_lock = Lock()
_bars = Progress(
    TextColumn("{task.description}", markup=False),
    BarColumn(20),
    MofNCompleteColumn(),
    TextColumn("{task.fields[figures]}"),
    TimeElapsedColumn(),
    console=console,
    transient=True,
    refresh_per_second=2,
)

_FIGURES = {
    "accuracy": "{measure} {:4.0%}",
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
    """Print the package's messages, unless the program has set up logging for itself.

    Transformers' warnings advise on calls that the user never made, so they are off unless its own variable
    asks for them. It reads that when it is imported, which may be before or after this.
    """
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        os.environ["TRANSFORMERS_VERBOSITY"] = "error"
        logging.getLogger("transformers").setLevel(logging.ERROR)
    logger = logging.getLogger("tersely")
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
        logger.setLevel(logger.level or logging.INFO)


@contextmanager
def without_messages() -> Iterator[None]:
    """Keep the package quiet during a first try at something, whose messages would come again."""
    logger = logging.getLogger("tersely")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def progress_task(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a bar below any that are open, on any thread. Yields rich's `update` for it."""
    if not (console.is_terminal and log.isEnabledFor(logging.INFO)):
        yield lambda **_: None
        return
    with _bars_lock:
        task = _bars.add_task(description, total=total, figures="")
        _bars.start()
    try:
        yield partial(_bars.update, task)
    finally:
        with _bars_lock:
            _bars.remove_task(task)
            if not _bars.tasks:
                _bars.stop()


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Show a bar, and yield the function that advances it by one, whatever it is given."""
    with progress_task(description, total) as update:
        yield lambda *_: update(advance=1)


def report_step(
    metrics: Mapping[str, Any], steps: int, seconds_left: float, measure: str = "accuracy"
) -> None:
    figures = [
        form.format(metrics[key], measure=measure)
        for key, form in _FIGURES.items()
        if metrics.get(key) is not None
    ]
    if metrics["accuracy"] is None:  # nothing is graded, and the loss says how training goes
        figures.insert(0, f"loss {metrics['loss']:.3f}")
    step = f"step {metrics['step']:>{len(str(steps))}}/{steps}"
    log.info("  ".join([step, *figures, f"{duration(seconds_left)} left"]))


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s"
