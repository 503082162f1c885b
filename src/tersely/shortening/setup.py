"""All that `shorten` reads and checks before any weights load."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tersely.config.schema import ShortenConfig
from tersely.core.rows import short_columns
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.problem_sets import load_set
from tersely.evaluation.readiness import Lengths
from tersely.models.template import check_mode_is_chosen
from tersely.shortening.continuing import check_same_baseline, finished_run
from tersely.shortening.guards import open_guard
from tersely.shortening.split import DataSplit, split_data, stored_split
from tersely.storage.run_folder import RunFolder
from tersely.trainer.setup.preparation import PreparedRun, RunData, prepare_run, read_data
from tersely.trainer.setup.token_limit import choose_limit
from tersely.verdict.slices import check_column

log = logging.getLogger(__name__)

_CONTROLS = 3
# The loosest limit fits this share of the correct responses, with room to loosen a tighter one after a fall.
_LOOSE_FIT, _HEADROOM = 0.95, 1.5


@dataclass(frozen=True)
class Shortening:
    """A `shorten` run that has passed its checks. The `validator` is the evaluator of its `run`."""

    split: DataSplit
    run: PreparedRun
    validator: Evaluator
    test: Evaluator
    guards: list[Evaluator]

    @property
    def config(self) -> ShortenConfig:
        assert isinstance(self.run.config, ShortenConfig)
        return self.run.config

    @property
    def start(self) -> Path | None:
        """The weights of the earlier run that this one goes on from."""
        return RunFolder(Path(self.config.start_from)).unrounded if self.config.start_from else None

    def sized_for(self, lengths: Lengths) -> "Shortening":
        """Give the run a loose token limit for these responses, and leave tighter ones to the controller."""
        return replace(self, run=choose_limit(self.run, lengths, _LOOSE_FIT, _HEADROOM))

    def validation_tokens(self, length: float) -> float:
        return len(self.validator.problems) * self.config.split.validation_samples * length

    def test_tokens(self, original: float, shortened: float) -> float:
        """Estimate what the final test samples, from the mean lengths of the two models."""
        tokens = len(self.test.problems) * _CONTROLS * min(original, (original + shortened) / 2)
        for evaluator in (self.test, *self.guards):
            votes = self.run.vote.samples * (evaluator.measure == "agreement")
            tokens += len(evaluator.problems) * (
                self.config.eval.samples * (original + shortened) + votes * original
            )
        return tokens


def set_up(config: ShortenConfig, folder: RunFolder, earlier: Mapping[str, Any] | None) -> Shortening:
    """Read and split the data, and check the run. `earlier` is the record of the run to resume."""
    starts_afresh = config.start_from and not earlier
    source, known = finished_run(config.start_from or "") if starts_afresh else (folder, earlier)
    data, failing = read_data(config, known), known and known.get("failing_rows")
    given = load_set(
        config.split.validation_data, config, "eval", golds_optional=not config.needs_grades, known=failing
    )
    split = split_data(
        data.train, given.problems, data.held_out.problems, config, stored_split(source, known)
    )
    log.info("Split: %s.", split)
    for column in config.slices:
        check_column(column, [short_columns(problem.columns) for problem in split.test], "The test")
    about = {"held_out": split.held_out, "failing_rows": {**data.record["failing_rows"], **given.failing}}
    held_out = replace(given, problems=split.validation)
    run = prepare_run(config, RunData(split.train, held_out, data.record | about), folder.votes)
    if not known:  # a run that goes on has its mode already
        check_mode_is_chosen(run.chat, run.problems[0].messages, run.problems[0].tools)
    if starts_afresh and known:
        check_same_baseline(known, run.record, config)
    assert run.evaluator
    validator = run.evaluator.variant(samples=config.split.validation_samples, parallel=0)
    test = Evaluator(split.test, config, run.chat, data.held_out.left_out, golds=run.vote)
    guards = [open_guard(guard, config, run.chat, folder.votes) for guard in config.guards]
    return Shortening(split, replace(run, evaluator=validator), validator, test, guards)
