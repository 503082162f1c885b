"""`tersely status` and `tersely clean`."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from tersely.core.errors import InputError
from tersely.evaluation.statistics import Evaluation
from tersely.evaluation.stored import SUMMARY
from tersely.hardware.settings import GB
from tersely.storage.files import disk_bytes, read_record
from tersely.storage.run_folder import RunFolder

Phase = Literal["preparing", "training", "testing", "done"]


@dataclass(frozen=True)
class Status:
    """Where a run stands.

    Attributes:
        state: `running` while a process holds the folder, and otherwise `finished` or `stopped`.
        command: The command that began it, and that would resume it.
        phase: What it is doing, or was: `preparing`, `training`, `testing` or `done`.
        step: The number of steps that it has logged.
        steps: The most steps that it takes, if that is known.
        seconds_left: The time that those further steps would take at the recent pace.
        metrics: The last row of metrics.jsonl.
        evaluations: The `step`, `pass_at_1` and `mean_tokens` of each evaluation during training.
        verdict: The content of verdict.json, if there is one.
        model: The folder of its model, which until it has finished is the best so far.
        disk_gb: The space that the folder takes.
        reclaimable_gb: The part of that which `clean` would free.
    """

    state: Literal["running", "finished", "stopped"]
    command: str
    phase: Phase
    step: int
    steps: int | None
    seconds_left: float | None
    metrics: dict[str, Any] | None
    evaluations: list[dict[str, Any]]
    verdict: dict[str, Any] | None
    model: Path | None
    disk_gb: float
    reclaimable_gb: float


@dataclass(frozen=True)
class Cleaned:
    """What `clean` did.

    Attributes:
        removed: The folders that it deleted.
        freed_gb: The space that this freed.
        disk_gb: The space that the run still takes.
    """

    removed: list[Path]
    freed_gb: float
    disk_gb: float


def status(run: str | Path) -> Status:
    """Say where a run stands. It only reads, so the run may be going on.

    Args:
        run: The run folder.

    Example:
        >>> print(tersely.status("runs/dler").state)
    """
    folder = RunFolder(Path(run).expanduser())
    configs, finished = folder.record().configs, folder.has_finished()
    rows = [row for stage in folder.stages() or [folder] for row in stage.metrics()]
    limits = [config.get("steps") or 0 for config in configs]
    steps = sum(limits) if all(limits) else None
    begun: Phase = "training" if rows else "preparing"
    phase: Phase = "done" if finished else "testing" if folder.search.exists() else begun
    trainer = "sft" if [config["method"] for config in configs] == ["sft"] else "train"
    pace = fmean(row["seconds"] for row in rows[-5:]) if phase == "training" and steps else None
    summaries = {step: read_record(path / SUMMARY, Evaluation) for step, path in folder.evaluations().items()}
    return Status(
        state="running" if folder.is_in_use() else "finished" if finished else "stopped",
        command="shorten" if "goal" in configs[0] else trainer,
        phase=phase,
        step=len(rows),
        steps=steps,
        seconds_left=pace and pace * max(0, (steps or 0) - len(rows)),
        metrics=rows[-1] if rows else None,
        evaluations=[
            {"step": step, "pass_at_1": own.pass_at_1, "mean_tokens": own.mean_tokens}
            for step, own in summaries.items()
        ],
        verdict=read_record(folder.verdict, dict) if folder.verdict.exists() else None,
        model=folder.model if folder.model.exists() else None,
        disk_gb=disk_bytes([folder.path]) / GB,
        reclaimable_gb=disk_bytes(folder.training_state()) / GB if finished else 0.0,
    )


def clean(run: str | Path) -> Cleaned:
    """Delete a finished run's checkpoints. It keeps the model, the unrounded weights and every record.

    The run cannot be resumed afterwards, but can be exported, merged, reported on and given to `--from`.

    Args:
        run: The run folder.

    Example:
        >>> print(tersely.clean("runs/dler").freed_gb)
    """
    folder = RunFolder(Path(run).expanduser())
    folder.record()  # a folder that holds no run is refused, and not created by its lock
    with folder.locked():
        if not folder.has_finished():
            raise InputError(
                f"The run in '{run}' has not finished, and needs its checkpoints to go on. Finish it with "
                "--resume, or delete the whole folder."
            )
        size, removed = disk_bytes([folder.path]), folder.training_state()
        for path in removed:
            shutil.rmtree(path)
    left = disk_bytes([folder.path])
    return Cleaned(removed, (size - left) / GB, left / GB)
