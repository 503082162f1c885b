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
from tersely.core.values import Problem
from tersely.data.loading import fingerprint
from tersely.storage.files import read_record, whole_folder, write_record
from tersely.storage.run_folder import RunFolder
from tersely.tasks import splitting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredSplit:
    """The ids in each part of a run's split, and the fingerprints of the two parts that it holds out."""

    ids: Mapping[str, Sequence[str]]
    held_out: list[str]


@dataclass(frozen=True)
class DataSplit:
    """The problems that `shorten` trains on, validates on and tests on."""

    train: list[Problem]
    validation: list[Problem]
    test: list[Problem]

    @property
    def ids(self) -> dict[str, list[str]]:
        return {name: [problem.id for problem in part] for name, part in vars(self).items()}

    @property
    def held_out(self) -> list[str]:
        return [fingerprint(self.validation), fingerprint(self.test)]

    def __str__(self) -> str:
        train, validation, test = map(len, vars(self).values())
        return f"{train:,} problems to train on, {validation:,} to validate and {test:,} to test"


def stored_split(folder: RunFolder, record: Mapping[str, Any] | None) -> StoredSplit | None:
    """Read the split of the run that `record` describes, if there is one."""
    if record is None or not folder.split.exists():
        return None
    return StoredSplit(read_record(folder.split), record["held_out"])


def save_split(split: DataSplit, folder: RunFolder) -> None:
    """Store each part's ids, and its rows as a file that `--data` takes."""
    write_record(folder.split, split.ids)
    with whole_folder(folder.data) as draft:
        for name, problems in vars(split).items():
            with (draft / f"{name}.jsonl").open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(json.dumps(_row_of(problem), default=str) + "\n" for problem in problems)


def _row_of(problem: Problem) -> dict[str, Any]:
    """Give a problem's row, with a database's path made whole, since it was relative to the data's folder."""
    row = {
        name: value
        for name, value in problem.columns.items()
        if not (isinstance(value, float) and math.isnan(value))
    }
    return row | {name: value for name, value in problem.spec.items() if isinstance(value, Path)}


def split_data(
    problems: list[Problem],
    given_validation: list[Problem],
    given_test: list[Problem],
    config: ShortenConfig,
    stored: StoredSplit | None,
) -> DataSplit:
    """Split the problems, or restore a resumed run's split, however this release would have drawn it."""
    if stored:
        restored = DataSplit(
            _named(stored.ids["train"], problems),
            _named(stored.ids["validation"], given_validation or problems),
            given_test or _named(stored.ids["test"], problems),
        )
        # Ids are line numbers, which change when the same problems are saved in another form.
        if restored.held_out == stored.held_out and len(restored.train) == len(stored.ids["train"]):
            return restored
    split = _draw(problems, given_validation, given_test, config)
    if not all(vars(split).values()):
        raise InputError(
            f"The data is too small to split, or is the test itself: it gives {split}. "
            "Give --data more problems; a verdict needs some hundreds."
        )
    return split


def _draw(
    problems: list[Problem], given_validation: list[Problem], given_test: list[Problem], config: ShortenConfig
) -> DataSplit:
    shares, seed, count = config.split, config.seed, len(splitting.distinct(problems))
    test = given_test or splitting.draw(problems, min(int(shares.test * count), shares.test_limit), seed)
    rest = splitting.without(problems, test)
    if given_test and (shared := len(problems) - len(rest)):
        log.warning(f"Problems left out of training because the test has them too: {shared:,}.")
    if given_validation:
        validation = splitting.draw(splitting.without(given_validation, test), shares.validation_limit, seed)
    else:
        validation = splitting.draw(rest, min(int(shares.validation * count), shares.validation_limit), seed)
    return DataSplit(splitting.without(rest, validation), validation, test)


def _named(ids: Sequence[str], problems: Sequence[Problem]) -> list[Problem]:
    by_id = {problem.id: problem for problem in problems}
    return [by_id[name] for name in ids if name in by_id]
