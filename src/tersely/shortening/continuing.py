"""`shorten --from`: going on from an earlier run's model, with its split and its baseline."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.config.layers import Layer
from tersely.config.schema import ShortenConfig
from tersely.core.errors import InputError
from tersely.storage.files import link_folder
from tersely.storage.run_folder import RunFolder
from tersely.trainer.setup.run_record import settings_to_compare

# These decide the baseline. The data may have moved, so it is known by its fingerprint.
_KEPT = ("model", "seed", "extract", "verifier", "columns", "prompt", "eval", "gold", "vote", "split")


def finished_run(path: str | Path) -> tuple[RunFolder, dict[str, Any]]:
    """Open the run to go on from, and read its record."""
    run = RunFolder(Path(path))
    if not ((record := run.record()) and run.split.exists()):
        raise InputError(f"--from takes the --out of an earlier `tersely shorten`, and '{path}' is none.")
    if not (run.verdict.exists() and run.unrounded.exists()):
        raise InputError(f"The run in '{path}' has no verdict or no model. Finish it with --resume first.")
    return run, record


def inherited_settings(record: Mapping[str, Any]) -> Layer:
    """Give the settings that a run takes from the earlier one, even under another recipe."""
    return {key: value for key, value in record["config"].items() if key in (*_KEPT, "data", "eval_data")}


def check_same_baseline(saved: Mapping[str, Any], wanted: Mapping[str, Any], config: ShortenConfig) -> None:
    before, now = settings_to_compare(saved, wanted, config)
    changed = [key for key in now if key.partition(".")[0] in _KEPT and before.get(key) != now[key]]
    if any(saved[key] != wanted[key] for key in ("data_fingerprint", "held_out")) and not changed:
        changed = ["the data"]
    if changed:
        raise InputError(
            f"--from reuses the earlier run's test of the original, so {', '.join(changed)} cannot change. "
            "Leave that as it was, or start afresh without --from."
        )


def take_baseline(earlier: RunFolder, folder: RunFolder) -> None:
    """Copy what the earlier run measured of the original."""
    if earlier.votes.exists():
        shutil.copyfile(earlier.votes, folder.votes)
    for name in ("before", "off", "brief"):
        if (earlier.tests / name).exists():
            link_folder(earlier.tests / name, folder.tests / name)
    link_folder(earlier.original_validation, folder.inherited_validation)
