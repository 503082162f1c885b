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
from tersely.errors import InputError
from tersely.evaluation.stored import Row, sample_rows
from tersely.storage.files import exclusive, read_record, write_record
from tersely.types import UNKNOWN_TOKEN, Grade, Group, Problem, Rollout

log = logging.getLogger(__name__)

_PLAN, _ENTRIES, _LOCK = ".plan.json", ".finished.jsonl", ".lock"


class Journal:
    """Keeps a line for each finished problem, in hidden files that the finished evaluation replaces."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._turn = threading.Lock()

    def finished(self, problems: Sequence[Problem], token_limit: int) -> dict[str, Group]:
        """Read the finished groups, by problem id. What follows a line that a kill cut short is dropped.

        A group on which the verifier failed is not finished.
        """
        by_id, groups, size = {problem.id: problem for problem in problems}, {}, 0
        with self._path.open("rb") as lines:
            for line in lines:
                try:
                    rows = json.loads(line[: line.index(b"\n")])
                    groups[rows[0]["id"]] = _group(by_id[rows[0]["id"]], rows, token_limit)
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
    """Open the folder's journal, and refuse it if its responses were sampled under another `plan`."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = folder / _ENTRIES
    with exclusive(folder / _LOCK, folder):
        entries.touch()
        if entries.stat().st_size:
            check_same_plan(folder, read_record(folder / _PLAN)["plan"], plan, config)
        write_record(folder / _PLAN, {"plan": plan})
        yield Journal(entries)


def check_same_plan(
    folder: Path, saved: Mapping[str, Any], wanted: Mapping[str, Any], config: EvalConfig
) -> None:
    before, now = flatten({**saved, "config": with_defaults(saved["config"], config)}), flatten(wanted)
    if "verifier" in saved:  # a finished evaluation, whose config names the verifier by its path
        before |= flatten(
            {"kind": saved["verifier"]["name"], **saved["verifier"]["options"]}, "config.verifier."
        )
    if changed := [key for key in now if before.get(key) != now[key]]:
        raise InputError(
            f"'{folder}' holds an evaluation that differs in {', '.join(changed)}. "
            "Repeat its command to go on with it, or change --out."
        )


def holds_only_a_journal(folder: Path) -> bool:
    own = {_PLAN, f".{_PLAN}.draft", _ENTRIES, _LOCK}
    return folder.is_dir() and all(entry.name in own for entry in folder.iterdir())


def _group(problem: Problem, rows: Sequence[Row], token_limit: int) -> Group:
    rollouts = tuple(
        Rollout(
            (UNKNOWN_TOKEN,) * row["tokens"],
            row["response"],
            Grade(row["status"], row["answer"], row.get("reason", "")),
            thinking_tokens=row.get("thinking_tokens"),
        )
        for row in rows
    )
    return Group(
        problem, (), rollouts, token_limit, sum(rollout.correct for rollout in rollouts) / len(rollouts)
    )
