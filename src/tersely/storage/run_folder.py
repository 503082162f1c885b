"""The run folder: its record, its logs and its checkpoints."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tersely.core.errors import InputError
from tersely.storage.files import (
    check_writable,
    exclusive,
    is_locked,
    json_line,
    naming,
    read_record,
    whole_file,
    whole_folder,
    whole_lines,
    write_record,
)

METRICS, ROLLOUTS = "metrics.jsonl", "rollouts.jsonl"
_LOCK = ".lock"


@dataclass(frozen=True)
class Checkpoint:
    """A saved step: the folder of its tensors, and the `state` of everything else."""

    folder: Path
    step: int
    state: dict[str, Any]


class RunFolder:
    """Knows where each file of a run lies, and keeps its logs and checkpoints consistent."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"
        self.master = path / "master"
        self.selection = path / "selection.json"
        self.votes = path / "votes.jsonl"
        self.data = path / "data"
        self.inherited_validation = path / "eval" / "original"
        self.candidates = path / "candidates"
        self.search = path / "search.json"
        self.split = path / "split.json"
        self.tests = path / "test"
        self.verdict = path / "verdict.json"
        self.report = path / "report.html"
        self.vllm_log = path / "vllm.log"
        self._record = path / "run.json"
        self._trained_on = path / "trained_on.jsonl"
        self._checkpoints = path / "checkpoints"

    @property
    def unrounded(self) -> Path:
        """The trained model in fp32. A run of format version 1 has only `model`, which is that."""
        return self.master if self.master.exists() else self.model

    @property
    def original_validation(self) -> Path:
        """The original's evaluation, which is the first unless the run goes on from another."""
        return self.inherited_validation if self.inherited_validation.exists() else self.evaluation(0)

    def exists(self) -> bool:
        return self._record.exists()

    def configs(self) -> list[dict[str, Any]]:
        """List the stored config of each stage, or the run's only one."""
        config = read_record(self._record)["config"]
        return list(config.get("stages", {"": config}).values())

    def earlier_record(self, *, resume: bool) -> dict[str, Any] | None:
        """Return the record of the run to continue, if any. Refuse a folder that would be overwritten."""
        check_writable(self.path)
        if (record := self.record()) is None:
            if self.path.exists() and any(not entry.name.startswith(".") for entry in self.path.iterdir()):
                raise InputError(f"'{self.path}' holds other files. Choose an empty or new folder for --out.")
            return None
        if not self.has_trained():
            return None
        if not resume:
            raise InputError(f"'{self.path}' holds a run. Add --resume to continue it, or change --out.")
        return record

    def has_trained(self) -> bool:
        """Tell whether the run has finished a step."""
        logs = [self.path / METRICS, *self.path.glob(f"stages/*/{METRICS}")]
        return (
            self.model.exists()
            or bool(self._checkpoint_folders())
            or any(path.exists() and path.stat().st_size for path in logs)
        )

    def has_finished(self) -> bool:
        """Tell whether the model is the last word. A run of an earlier release did not record that."""
        if self.split.exists():
            return self.verdict.exists()
        return self.model.exists() and bool((self.record() or {}).get("finished", True))

    def mark_finished(self) -> None:
        self.write_record((self.record() or {}) | {"finished": True})

    def is_in_use(self) -> bool:
        return is_locked(self.path / _LOCK)

    def stages(self) -> list["RunFolder"]:
        return [RunFolder(path) for path in sorted(self.path.glob("stages/*"))]

    def training_state(self) -> list[Path]:
        """List the folders that only a resume needs."""
        folders = (path for run in (self, *self.stages()) for path in (run._checkpoints, run.candidates))
        return [path for path in folders if path.exists()]

    def check_resumable(self) -> None:
        """Refuse to start again from step 1 where that would replace a model, or steps once saved."""
        if self._checkpoint_folders() or not self.has_trained():
            return
        config, shortens = self.configs()[0], self.split.exists()
        first_saved = min(config["save_every"], config["eval_every"] if shortens else config["save_every"])
        if len(self.metrics()) > first_saved or (self.model.exists() and not shortens):
            way = (
                f"Its model is in '{self.model}'. To train that further, give --model '{self.unrounded}' and"
            )
            raise InputError(
                f"Cannot resume: the checkpoints of '{self.path}' are gone, and starting again would replace "
                f"its results. {way if self.model.exists() else 'Give'} a new --out."
            )

    def write_trained_on(self, problems: Iterable[Mapping[str, Any]]) -> None:
        """Keep each training problem's wording, so that a test can be checked for them."""
        with whole_file(self._trained_on) as file:
            file.writelines(map(json_line, problems))

    def trained_on(self) -> Iterator[dict[str, Any]]:
        """Read those back. A run of an earlier release has only the problems that it logged."""
        for run in self.stages() or [self]:
            yield from _rows(run._trained_on if run._trained_on.exists() else run.path / ROLLOUTS)

    def discard_an_unbegun_run(self) -> None:
        """Delete what a run has measured that never took a step, since the next may be of another model."""
        if self.exists() and not self.has_trained():
            for folder in (self.tests, self.path / "eval", self.candidates):
                shutil.rmtree(folder, ignore_errors=True)
            self.split.unlink(missing_ok=True)

    def vote_tokens(self) -> int:
        return sum(row["tokens"] for row in _rows(self.votes))

    def record(self) -> dict[str, Any] | None:
        return read_record(self._record) if self.exists() else None

    def write_record(self, record: Mapping[str, Any]) -> None:
        write_record(self._record, record)

    def evaluation(self, step: int) -> Path:
        return self.path / "eval" / f"step-{step:06d}"

    def candidate(self, kind: str, step: int) -> Path:
        return self.candidates / f"{kind}-{step:06d}"

    def guard(self, number: int, side: str) -> Path:
        return self.tests / f"guard-{number + 1}-{side}"

    def evaluations(self) -> dict[int, Path]:
        return {int(path.name.removeprefix("step-")): path for path in sorted(self.path.glob("eval/step-*"))}

    def locked(self) -> AbstractContextManager[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        return exclusive(self.path / _LOCK, self.path)

    def begin(self, record: Mapping[str, Any]) -> Checkpoint | None:
        """Write the record, and wind the logs back to the last checkpoint, whose later steps run again."""
        folders = self._checkpoint_folders()
        saved = read_record(folders[-1] / "state.json") if folders else None
        self.write_record({**record, "finished": False})
        for name, size in saved["log_sizes"].items() if saved else ((METRICS, 0), (ROLLOUTS, 0)):
            if name in (METRICS, ROLLOUTS) and self._size(name) > size:
                os.truncate(self.path / name, size)
            elif name in (METRICS, ROLLOUTS) and self._size(name) < size:
                whole_lines(self.path / name)  # or the next row would be joined to a torn one
        return Checkpoint(folders[-1], saved["step"], saved["state"]) if saved else None

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        if text := "".join(map(json_line, rows)):
            with (
                naming(self.path / name),
                (self.path / name).open("a", encoding="utf-8", newline="\n") as file,
            ):
                file.write(text)
                file.flush()
                os.fsync(file.fileno())

    def metrics(self) -> list[dict[str, Any]]:
        return list(_rows(self.path / METRICS))

    def save_checkpoint(
        self,
        step: int,
        state: Mapping[str, Any],
        write_tensors: Callable[[Path], None],
        keep: int,
        anchor: int | None = None,
    ) -> None:
        """Save a checkpoint, and leave `keep` of them. One that is whole remains at every moment.

        The checkpoint of the step `anchor` stays in any case, and counts as that one.
        """
        if (path := self._checkpoint(step)).exists():
            return
        self.drop_checkpoints(keep - 1, anchor)
        with whole_folder(path) as draft:
            write_tensors(draft)
            sizes = {name: self._size(name) for name in (METRICS, ROLLOUTS)}
            write_record(draft / "state.json", {"step": step, "state": state, "log_sizes": sizes})
        self.drop_checkpoints(keep if anchor in (None, step) else max(keep, 2), anchor)

    def drop_checkpoints(self, keep: int, anchor: int | None = None) -> None:
        """Leave the `anchor` and the newest, `keep` in all but at least one."""
        anchored = None if anchor is None else self._checkpoint(anchor)
        ranked = sorted(self._checkpoint_folders(), key=lambda folder: folder == anchored)
        for folder in list(self._checkpoints.glob(".step-*")):
            shutil.rmtree(folder)
        for folder in ranked[: -max(1, keep)]:  # hidden first, so that none is ever seen half deleted
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.dropped")))

    def _checkpoint(self, step: int) -> Path:
        return self._checkpoints / f"step-{step:06d}"

    def _checkpoint_folders(self) -> list[Path]:
        return sorted(self._checkpoints.glob("step-*"))

    def _size(self, name: str) -> int:
        return (self.path / name).stat().st_size if (self.path / name).exists() else 0


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    """Read a file of JSON lines, if there is one, and pass over a line that a kill has torn."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                if line.endswith(b"\n"):
                    yield json.loads(line)
