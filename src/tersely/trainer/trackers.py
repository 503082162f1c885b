"""Copies of a run's metrics for TensorBoard and W&B. metrics.jsonl stays the record."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tersely.config.schema import RunConfig
from tersely.core.errors import InputError, first_line

log = logging.getLogger(__name__)

Send = Callable[[Mapping[str, float]], object]


def check_trackers(config: RunConfig) -> None:
    for name in config.track:
        if find_spec(name) is None:
            raise InputError(
                f"The setting `track` needs {name}. Install it with: pip install 'tersely[{name}]'"
            )


@contextmanager
def tracking(config: RunConfig, folder: Path, done: int) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Open the trackers, and yield the function that sends them metrics. One that fails is dropped."""
    sinks: dict[str, Send] = {}

    @contextmanager
    def dropped_on_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # their clients raise many unrelated types
            sinks.pop(name, None)
            log.warning("Training goes on without %s, which failed: %s.", name, first_line(error))

    def send(metrics: Mapping[str, Any]) -> None:
        for name, sink in list(sinks.items()):
            with dropped_on_failure(name):
                sink({key: value for key, value in metrics.items() if isinstance(value, int | float)})

    with ExitStack() as stack:
        for name in config.track:
            with dropped_on_failure(name):
                opened = _tensorboard(folder, done) if name == "tensorboard" else _wandb(config, folder)
                sinks[name] = stack.enter_context(opened)
        yield send


@contextmanager
def _tensorboard(folder: Path, done: int) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(figures: Mapping[str, float]) -> None:
        for name in figures.keys() - {"step"}:
            writer.add_scalar(name, figures[name], figures["step"])
        writer.flush()

    # Steps after the checkpoint run again, so their first results are purged.
    with SummaryWriter(folder / "tensorboard", purge_step=done + 1) as writer:
        yield send


@contextmanager
def _wandb(config: RunConfig, folder: Path) -> Iterator[Send]:
    import wandb

    identity = folder / ".wandb-id"
    if not identity.exists():
        identity.write_text(secrets.token_hex(8))
    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "tersely"),
        id=identity.read_text(),
        resume="allow",
        name=folder.resolve().name,
        dir=folder,
        config=config.model_dump(mode="json"),
    ) as run:
        run.define_metric("*", step_metric="step")
        yield lambda figures: run.log(dict(figures))
