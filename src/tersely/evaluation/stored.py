"""An evaluation's folder: summary.json and samples.jsonl."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, asdict, fields, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from tersely.data.near_duplicates import Wording, cluster
from tersely.errors import InputError, first_few
from tersely.evaluation.statistics import Evaluation, summarise
from tersely.rows import short_columns
from tersely.storage.files import json_line, read_record, whole_folder, write_record
from tersely.types import UNKNOWN_TOKEN, Grade, Group, Problem, Rollout, response_row, solve_rate
from tersely.verifiers.exact import ExactVerifier

SUMMARY, SAMPLES, LATENCY = "summary.json", "samples.jsonl", "latency.json"

Row = dict[str, Any]
Key = tuple[str, str, str, int]  # question, gold, context, and how often the three came before
_UNRECORDED_VERIFIER = {"name": "math", "options": {"timeout": 0.8}, "version": 1}
_NEEDED = {"problem": str, "gold": str, "response": str, "tokens": int, "correct": bool}


def sample_rows(group: Group) -> list[Row]:
    problem, columns = group.problem, short_columns(group.problem.columns)
    return [
        {**response_row(problem, r), "sample": i, "columns": columns} for i, r in enumerate(group.rollouts)
    ]


def group_of(problem: Problem, rows: Sequence[Row], token_limit: int) -> Group:
    """Rebuild a group from its rows, which keep the number of its tokens and not their ids."""
    rollouts = tuple(
        Rollout(
            (UNKNOWN_TOKEN,) * row["tokens"],
            row["response"],
            Grade(row["status"], row["answer"], row.get("reason", "")),
            thinking_tokens=row.get("thinking_tokens"),
        )
        for row in rows
    )
    return Group(problem, (), rollouts, token_limit, solve_rate(rollouts))


def write_evaluation(
    folder: Path, result: Evaluation, groups: Sequence[Group], about: Mapping[str, Any]
) -> None:
    with whole_folder(folder) as draft:
        with (draft / SAMPLES).open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(json_line(row) for group in groups for row in sample_rows(group))
        write_record(draft / SUMMARY, {**asdict(result), **about})


class StoredEvaluation:
    """Reads a finished evaluation from its folder, and refuses a damaged one."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / SUMMARY).is_file():
            raise InputError(f"'{folder}' holds no finished evaluation. {_way_to_one(folder)}")
        self.record = read_record(folder / SUMMARY)
        if "sets" in self.record:
            raise InputError(f"'{folder}' holds several sets. {_way_to_one(folder)}")
        try:
            values = {
                f.name: self.record[f.name]
                for f in fields(Evaluation)
                if f.default is MISSING or f.name in self.record
            }
            values["pass_at_k"] = {int(k): share for k, share in values["pass_at_k"].items()}
            values |= {name: tuple(values[name]) for name in values if name.endswith("_ci")}
            self.result = Evaluation(**values)
            self.extract: str = self.record["config"]["extract"]
            self.settings: dict[str, Any] = self.record["config"]["eval"]
            self.verifier: dict[str, Any] = self.record.get("verifier", _UNRECORDED_VERIFIER)
            self.is_maths = self.verifier["name"] == "math"
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise self._damaged(SUMMARY, f"{error} is missing or wrong") from error

    def cut_at(self, token_limit: int) -> "StoredEvaluation":
        """View the evaluation as it would be had sampling stopped at this limit. Nothing is written."""
        return self if token_limit >= self.result.max_tokens else _Cut(self, token_limit)

    def groups(self) -> Iterator[list[Row]]:
        """Yield the rows of each problem. Missing ones would flatter the model, so they are an error."""
        rows = self._rows()
        for _ in range(self.result.problems):
            group = list(islice(rows, self.result.samples))
            if len(group) < self.result.samples or len({row["problem"] for row in group}) > 1:
                raise self._damaged(SAMPLES, "responses are missing or out of order")
            yield group
        if next(rows, None):
            raise self._damaged(SAMPLES, "it has more responses than the summary counts")

    def keyed_groups(self) -> Iterator[tuple[Key, list[Row]]]:
        seen: Counter[tuple[str, str, str]] = Counter()
        for rows in self.groups():
            gold, context = rows[0]["gold"], rows[0].get("context", "")
            if self.result.measure == "agreement":  # a gold is then the model's, and no part of the problem
                gold = ""
            elif self.is_maths:  # format version 1 stored none
                context = ""
            problem = rows[0]["problem"], gold, context
            yield (*problem, seen[problem]), rows
            seen[problem] += 1

    @cached_property
    def means(self) -> dict[Key, tuple[float, ...]]:
        """Each problem's accuracy, tokens and thinking tokens."""
        names = "correct", "tokens", "thinking_tokens"
        return {
            key: tuple(fmean(row.get(name) or 0 for row in rows) for name in names)
            for key, rows in self.keyed_groups()
        }

    @cached_property
    def wordings(self) -> dict[Key, Wording]:
        """Each problem with its context, which a key lacks in maths."""
        return {key: Wording(*key[:2], rows[0].get("context", "")) for key, rows in self.keyed_groups()}

    @cached_property
    def clusters(self) -> dict[Key, int]:
        """A number for each problem, which its copies and rewordings share."""
        return dict(zip(self.wordings, cluster([*self.wordings.values()]), strict=True))

    @cached_property
    def columns(self) -> dict[Key, Row]:
        """Each problem's short columns. An evaluation of an earlier release has none."""
        return {key: rows[0].get("columns", {}) for key, rows in self.keyed_groups()}

    @cached_property
    def lengths(self) -> list[tuple[int, bool]]:
        """Each response's tokens, and whether it was correct."""
        return [(row["tokens"], row["correct"]) for rows in self.groups() for row in rows]

    def _rows(self) -> Iterator[Row]:
        try:
            with (self.folder / SAMPLES).open("rb") as file:
                for number, line in enumerate(file, 1):
                    if line.strip():
                        yield self._row(number, line)
        except OSError as error:
            raise self._damaged(SAMPLES, error.strerror or "it cannot be read") from error

    def _row(self, number: int, line: bytes) -> Row:
        try:
            row: Row = json.loads(line)
            if all(isinstance(row[name], kind) for name, kind in _NEEDED.items()):
                return row
        except (ValueError, KeyError, TypeError):
            pass
        raise self._damaged(SAMPLES, f"line {number} is no response")

    def _damaged(self, name: str, cause: str) -> InputError:
        return InputError(f"'{self.folder / name}' is damaged: {cause}. Restore it, or evaluate again.")


class _Cut(StoredEvaluation):
    def __init__(self, whole: StoredEvaluation, token_limit: int) -> None:
        super().__init__(whole.folder)
        self._whole, self._limit = whole, token_limit
        problem = Problem("", (), "", self_gold=self.result.measure == "agreement")
        groups = [group_of(problem, rows, token_limit) for rows in self.groups()]
        # The exact verifier only lets the majority vote tell answers apart, and a verdict reads none of that.
        self.result = replace(summarise(groups, ExactVerifier()), no_majority=self.result.no_majority)

    def _rows(self) -> Iterator[Row]:
        for row in self._whole._rows():
            if row["tokens"] > self._limit:
                thinking = row.get("thinking_tokens") and min(row["thinking_tokens"], self._limit)
                row |= {"tokens": self._limit, "thinking_tokens": thinking, "correct": False}
                row |= {"status": "cut_off", "answer": None, "reason": ""}
            yield row


def _way_to_one(folder: Path) -> str:
    inner = [path.parent for depth in ("*", "*/*") for path in sorted(folder.glob(f"{depth}/{SUMMARY}"))]
    if inner:
        return f"Name one inside it: {first_few([path.relative_to(folder).as_posix() for path in inner])}."
    return "Name the --out of `tersely eval`; if that was interrupted, run it again."
