"""The problems that an evaluation has finished so far, so that an interruption loses none of them."""

import json
import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tersely.config.layers import flatten
from tersely.config.schema import EvalConfig
from tersely.config.stored import with_defaults
from tersely.core.errors import InputError
from tersely.core.seeds import derive_seed
from tersely.core.values import Group, Problem
from tersely.evaluation.stored import SUMMARY, group_of, sample_rows
from tersely.models.saved.identity import identify
from tersely.storage.files import exclusive, read_record, write_record

log = logging.getLogger(__name__)

_PLAN, _ENTRIES, _LOCK = ".plan.json", ".finished.jsonl", ".lock"
VOTES = ".votes.jsonl"


class Journal:
    """Keeps a line for each finished problem, in hidden files that the finished evaluation replaces."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._turn = threading.Lock()

    def finished(self, problems: Sequence[Problem], token_limit: int) -> dict[str, Group]:
        """Read the finished groups, by problem id. What follows a line that a kill cut short is dropped.

        A group on which the verifier failed is not finished, and nor is one whose gold has changed.
        """
        by_id, groups, size = {problem.id: problem for problem in problems}, {}, 0
        with self._path.open("rb") as lines:
            for line in lines:
                try:
                    rows = json.loads(line[: line.index(b"\n")])
                    if (problem := by_id[rows[0]["id"]]).gold == rows[0]["gold"]:
                        groups[problem.id] = group_of(problem, rows, token_limit)
                except (ValueError, LookupError, TypeError):
                    break
                size += len(line)
        os.truncate(self._path, size)
        groups = {name: g for name, g in groups.items() if not any(r.grade.failed for r in g.rollouts)}
        if groups:
            log.info("Resuming the evaluation after %d of %d problems.", len(groups), len(problems))
        return groups

    def add(self, group: Group) -> None:
        with self._turn, self._path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(sample_rows(group)) + "\n")


@contextmanager
def open_journal(folder: Path, plan: Mapping[str, Any], config: EvalConfig) -> Iterator[Journal]:
    """Open the folder's journal, and refuse it if its responses were sampled under another `plan`.

    The block writes the finished evaluation, after which the journal is deleted.
    """
    folder.mkdir(parents=True, exist_ok=True)
    entries = folder / _ENTRIES
    with exclusive(folder / _LOCK, folder):
        entries.touch()
        if entries.stat().st_size:
            check_same_plan(folder, read_record(folder / _PLAN)["plan"], plan, config)
        write_record(folder / _PLAN, {"plan": plan})
        yield Journal(entries)
        for name in (_ENTRIES, VOTES, _PLAN, _LOCK):
            (folder / name).unlink(missing_ok=True)


def plan_of(config: EvalConfig) -> dict[str, Any]:
    """Describe everything but the problems that decides an evaluation's responses and their grades."""
    settings = config.model_dump(
        mode="json", include={"model", "seed", "extract", "eval", "prompt", "gold", "vote"}
    )
    # A verifier that kept failing is fixed, or given more time, before its evaluation goes on.
    options = {
        name: value for name, value in config.verifier.record()["options"].items() if name != "timeout"
    }
    settings["verifier"] = {"kind": config.verifier.name, **options}
    if config.endpoint.url:
        model = {"url": config.endpoint.url, "name": config.model}
    elif config.sampler.servers and not Path(config.model).is_dir():  # only the servers have its weights
        model = {"name": config.model}
    else:
        model = identify(config.model)
    return {"config": settings, "model": model}


def check_same_plan(
    folder: Path, saved: Mapping[str, Any], wanted: Mapping[str, Any], config: EvalConfig
) -> None:
    before, now = flatten({**saved, "config": with_defaults(saved["config"], config)}), flatten(wanted)
    if "verifier" in saved:  # a finished evaluation, whose config names the verifier by its path
        before |= flatten(
            {"kind": saved["verifier"]["name"], **saved["verifier"]["options"]}, "config.verifier."
        )
    if "model" in saved:
        del now["config.model"]
    else:  # an earlier release knew a model by its path and the times of its files
        now = {key: value for key, value in now.items() if not key.startswith("model.")}
        now["model_files"] = _files_of(config.model)
        now |= {"config.endpoint.url": config.endpoint.url} if "endpoint" in saved["config"] else {}
    if changed := [key for key in now if before.get(key) != now[key]]:
        raise InputError(
            f"'{folder}' holds an evaluation that differs in {', '.join(changed)}. "
            "Repeat its command to go on with it, or change --out."
        )


def begun_config(folder: Path) -> dict[str, Any] | None:
    """Read the settings of an unfinished evaluation, if it has finished any problem or vote."""
    if any((folder / name).exists() and (folder / name).stat().st_size for name in (_ENTRIES, VOTES)):
        return dict(read_record(folder / _PLAN)["plan"]["config"]) if (folder / _PLAN).exists() else None
    return None


def is_unfinished(folder: Path) -> bool:
    """Tell whether an evaluation was begun in a folder and has not ended, whatever else is there."""
    return not (folder / SUMMARY).exists() and any((folder / name).exists() for name in (_PLAN, _ENTRIES))


def _files_of(model: str) -> str:
    files = sorted(path for path in Path(model).glob("*") if path.is_file())
    return f"{derive_seed(*(path.stat().st_mtime_ns for path in files)):x}"
