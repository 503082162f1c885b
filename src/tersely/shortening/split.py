"""Which problems `shorten` trains on, validates on and tests on."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tersely.config.schema import ShortenConfig
from tersely.core.errors import InputError
from tersely.core.rows import cell
from tersely.core.values import Problem
from tersely.data.fingerprints import fingerprint
from tersely.storage.files import read_record, whole_folder, write_record
from tersely.storage.records import SplitIds
from tersely.storage.run_folder import RunFolder
from tersely.tasks import splitting
from tersely.tasks.task import task_of, tasks_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataSplit:
    """The problems that `shorten` trains on, validates on and tests on."""

    train: list[Problem]
    validation: list[Problem]
    test: list[Problem]

    @property
    def held_out(self) -> list[str]:
        return [fingerprint(self.validation), fingerprint(self.test)]

    def __str__(self) -> str:
        train, validation, test = map(len, vars(self).values())
        return f"{train:,} problems to train on, {validation:,} to validate and {test:,} to test"


def save_split(split: DataSplit, folder: RunFolder) -> None:
    """Store each part's ids, and its rows as a file that `--data` takes."""
    write_record(folder.split, SplitIds(*([problem.id for problem in part] for part in vars(split).values())))
    several = len(tasks_of([*split.train, *split.test])) > 1
    with whole_folder(folder.data) as draft:
        for name, problems in vars(split).items():
            with (draft / f"{name}.jsonl").open("w", encoding="utf-8", newline="\n") as file:
                rows = (_row_of(problem, names_its_task=several) for problem in problems)
                file.writelines(json.dumps(row, default=str) + "\n" for row in rows)


def split_data(
    problems: list[Problem],
    given_validation: list[Problem],
    given_test: list[Problem],
    config: ShortenConfig,
    stored: RunFolder | None,
) -> DataSplit:
    """Split the problems, or restore the split of the `stored` run, however it would be drawn today."""
    if (
        stored
        and stored.split.exists()
        and (split := _restore(stored, problems, given_validation, given_test))
    ):
        return split
    split = _draw(problems, given_validation, given_test, config)
    if not all(vars(split).values()):
        raise InputError(
            f"The data is too small to split, or is the test itself: it gives {split}. "
            "Give --data more problems; a verdict needs some hundreds."
        )
    return split


def _restore(
    stored: RunFolder, problems: list[Problem], given_validation: list[Problem], given_test: list[Problem]
) -> DataSplit | None:
    """Give each part the problems that the stored run had there, or None if the data no longer holds them."""
    ids = read_record(stored.split, SplitIds)
    by_own_id = {problem.id: problem for problem in problems}
    # Ids are line numbers, which change when the same problems are saved in another form. Their order stays.
    drawn = {*ids.train, *ids.validation * (not given_validation), *ids.test * (not given_test)}
    by_order = dict(zip(sorted(drawn, key=_in_order), problems, strict=False))
    for by_id in (by_own_id, by_order):
        validation = _named(ids.validation, {one.id: one for one in given_validation} or by_id)
        split = DataSplit(_named(ids.train, by_id), validation, given_test or _named(ids.test, by_id))
        if split.held_out == stored.record().held_out and len(split.train) == len(ids.train):
            return split
    return None


def _draw(
    problems: list[Problem], given_validation: list[Problem], given_test: list[Problem], config: ShortenConfig
) -> DataSplit:
    shares, seed, count = config.split, config.seed, len(splitting.distinct(problems))
    if given_test:
        test, rest = given_test, splitting.without(problems, given_test)
        if shared := len(problems) - len(rest):
            log.warning(f"Problems left out of training because the test has them too: {shared:,}.")
    else:
        held_out, rest = splitting.hold_out(problems, shares.test, seed)
        test = [problem for steps in held_out[: shares.test_limit] for problem in steps]
    if given_validation:
        validation = splitting.draw(splitting.without(given_validation, test), shares.validation_limit, seed)
    else:
        validation = splitting.draw(rest, min(int(shares.validation * count), shares.validation_limit), seed)
    return DataSplit(splitting.without(rest, validation), validation, test)


def _named(ids: Sequence[str], by_id: Mapping[str, Problem]) -> list[Problem]:
    return [by_id[name] for name in ids if name in by_id]


def _in_order(identifier: str) -> tuple[str, list[int]]:
    file, _, place = identifier.rpartition(":")
    return file, [*map(int, place.split("."))]


def _row_of(problem: Problem, *, names_its_task: bool) -> dict[str, Any]:
    """Give a problem's row, with a database's path made whole, since it was relative to the data's folder."""
    cells = problem.storable_columns.items()
    row = {name: value for name, value in cells if not (isinstance(value, float) and math.isnan(value))}
    if names_its_task and not cell(row, "task"):
        row["task"] = task_of(problem).name
    return row | {name: value for name, value in problem.spec.items() if isinstance(value, Path)}
