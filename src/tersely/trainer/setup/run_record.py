"""run.json: what a run was, and whether a resumed one is still the same."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from tersely.algorithms.function_reward import FunctionReward
from tersely.chat.models import Endpoint
from tersely.config.layers import Layer, flatten
from tersely.config.schema import RunConfig, SftConfig
from tersely.config.stored import with_defaults
from tersely.core.errors import InputError
from tersely.core.values import Problem
from tersely.data.loading import fingerprint, teaching_fingerprint
from tersely.evaluation.stored import UNRECORDED_VERIFIER
from tersely.storage.files import versions
from tersely.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

# These say how long, how often or how fast, and not what is learnt. The data is known by its fingerprint.
_FREE_ON_RESUME = (
    "steps",
    "epochs",
    "stop_after_tokens",
    "save_every",
    "keep_checkpoints",
    "logged_groups",
    "report",
    "track",
    "data",
    "columns",
    "encoding",
    "recipe",
    "base_recipe",
    "profile",
    "lora_lr",
    "limit_fits",
    "check_limit",
    "eval",
    "eval_data",
    "eval_every",
    "split.validation_data",
    "export",
    "price",
    "hardware",
    "sampler",
    "verifier.isolation",
    "verifier.sandbox",
    "overlap",
    "loss.correction_cap",
    "learner.micro_batch_tokens",
    "learner.gradient_checkpointing",
)


def describe_run(config: RunConfig, problems: Sequence[Problem]) -> dict[str, Any]:
    return {
        "config": config.model_dump(mode="json"),
        "verifier": config.verifier.record(),
        "versions": versions(),
        "problems": len(problems),
        "data_fingerprint": fingerprint(problems, solutions=isinstance(config, SftConfig)),
        "teaching_fingerprint": teaching_fingerprint(problems, columns=_reads_any_column(config)),
    }


def _reads_any_column(config: RunConfig) -> bool:
    """Tell whether the run has a verifier or a reward of the user's own."""
    rewards = getattr(config, "rewards", {}).values()
    return bool(config.verifier.source) or any(
        isinstance(reward, FunctionReward) or not type(reward).__module__.startswith("tersely.")
        for reward in rewards
    )


def stored_config(folder: RunFolder, flags: Mapping[str, Any], *, resume: bool) -> Layer | None:
    """Read the config of the run to resume, if there is one. It only reads, so every rank may ask.

    A resume that says how long to train goes past an early stop that the run has already reached.
    """
    # Before its first step a run has nothing to keep, so a whole command may start another in its place.
    if not (resume and (folder.has_trained() or "model" not in flags) and (record := folder.record())):
        return None
    config: Layer = record["config"]
    rows = folder.metrics()
    if "epochs" in config:
        length, early_stop, reached = "epochs", "steps", len(rows)
    else:
        length, early_stop = "steps", "stop_after_tokens"
        reached = sum(row.get("sampled_tokens", 0) for row in rows)
    spent = config.get(early_stop) and reached >= config[early_stop]
    return config | {early_stop: None} if spent and length in flags else config


def check_folder(folder: RunFolder, *, resume: bool) -> dict[str, Any] | None:
    """Refuse a used folder before the data is read. Returns the record of the run to resume."""
    record = folder.earlier_record(resume=resume)
    if record is None and resume:
        log.info("There is no run in '%s' to resume, so one is started.", folder.path)
    return record


def settings_to_compare(
    saved: Mapping[str, Any], wanted: Mapping[str, Any], config: RunConfig
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Flatten two runs' settings. A model counts by its content, or by its path in an earlier release's."""
    before, now = with_defaults(saved["config"], config), wanted["config"]
    if "model" in saved:
        before, now = before | {"model": saved["model"]}, now | {"model": wanted["model"]}
    both = flatten(before), flatten(now)
    if "verifier" in saved:  # its file may have moved with the project
        for settings, record in zip(both, (saved, wanted), strict=True):
            settings["verifier.kind"] = record["verifier"]["name"]
    return both


def check_same_run(saved: Mapping[str, Any], wanted: Mapping[str, Any], config: RunConfig) -> None:
    """Refuse a resume that would change what is learnt. `wanted` is the record of `config`."""
    before, now = settings_to_compare(saved, wanted, config)
    differences = [
        f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
        for key in before | now
        if before.get(key) != now.get(key) and not _is_free(key, tested="goal" in wanted["config"])
    ]
    if saved["data_fingerprint"] != wanted["data_fingerprint"]:
        differences.insert(0, f"the data is not that of '{before['data']}' when the run began")
    # A run of an earlier release lacks this fingerprint, and gains it now.
    elif not differences and saved.get("teaching_fingerprint") not in (None, wanted["teaching_fingerprint"]):
        differences.append(f"the solutions, traces or other columns of '{before['data']}' have changed")
    if saved.get("held_out") != wanted.get("held_out") and not differences:
        differences.append("the validation or test problems are others")
    if differences:
        more = f"; and {len(differences) - 4} more" if len(differences) > 4 else ""
        raise InputError(
            f"Cannot resume, because the run differs: {'; '.join(differences[:4])}{more}. "
            "Resume without these changes, or change --out."
        )
    if saved.get("verifier", UNRECORDED_VERIFIER)["version"] != wanted["verifier"]["version"]:
        log.warning("The verifier has changed since the run began. Its new version grades from here on.")


def _is_free(key: str, *, tested: bool) -> bool:
    if tested and key.startswith(("eval.", "export.")):  # the verdict must hold for the model as it is
        return False
    how_a_model_is_called = key.rpartition(".")[2] in (*Endpoint.model_fields, "max_failures", "cache")
    return how_a_model_is_called or key in _FREE_ON_RESUME or key.partition(".")[0] in _FREE_ON_RESUME
