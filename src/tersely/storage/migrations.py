"""Bringing a stored record up to the present format. No other module knows that there were earlier ones.

A new setting needs no migration while its default does what older runs did, since a missing setting counts as
its default. A setting that is renamed, changes its meaning, or has a default that changes what is learnt
needs one, and so does any change to a type in `records`.
"""

import logging
from pathlib import Path
from typing import Any

from tersely.core.seeds import derive_seed

log = logging.getLogger(__name__)

Record = dict[str, Any]

_VERSION_1_MEMORY = {
    "cpu": (4, 1024, False),
    "gpu": (12, 16384, True),
    "paper": (12, 16384, True),
    "node": (24, 16384, True),
    "cluster": (24, 16384, True),
}
_ONLY_VERIFIER_OF_VERSION_1 = {"name": "math", "options": {"timeout": 0.8}, "version": 0}
_NO_PROMPT_SETTINGS: Record = {"system": None, "instruction": None, "template_kwargs": {}, "date": None}
_READING_OF_VERSION_3 = {
    "rounded_golds": False,
    "system": False,
    "history": False,
    "last_assistant": "reply",
    "literal_prompts": True,
    "literal_logs": True,
    "turns": "last",
    "task": False,
}


def stage_configs(config: Record) -> list[Record]:
    """List the config of each stage of a pipeline, or else the run's only one."""
    return list(config["stages"].values()) if "stages" in config else [config]


def _from_version_1(record: Record, file: str) -> None:
    """Unset the memory settings that were copied from the profile, so that they become automatic.

    A run keeps exporting in fp32, as it did when it began.
    """
    keys = ("sampler", "cache_gb"), ("learner", "micro_batch_tokens"), ("learner", "gradient_checkpointing")
    for config in stage_configs(record["config"]) if file == "run.json" else ():
        for (table, key), preset in zip(keys, _VERSION_1_MEMORY[config["profile"]], strict=True):
            if config[table].get(key) == preset:
                config[table][key] = None
        config["export"] = {"dtype": "fp32"}
        config["sampler"].setdefault("engine", "builtin")


def _from_version_2(record: Record, file: str) -> None:
    """Have a run go on taking the golds that are now doubted, so that it keeps its problems."""
    for config in stage_configs(record["config"]) if file == "run.json" else ():
        config["columns"].update(trust_replies=True, literal_golds=True, first_choice=0)


def _from_version_3(record: Record, file: str) -> None:
    """Give each record the fields of its type, and the controller's state its present names."""
    if file == ".plan.json":
        record |= record.pop("plan")
        options = dict(record["config"].get("verifier", {"kind": "math"}))
        record["verifier"] = {"name": options.pop("kind"), "options": options, "version": 0}
    if file in (".plan.json", "summary.json") and "config" in record:
        _identify_evaluation(record)
    if file == "run.json":
        record.setdefault("finished", True)  # it was, if it has a model
        if "stages" in record["config"]:
            record["data_fingerprint"] = ""
        for config in stage_configs(record["config"]):
            config["columns"] |= _READING_OF_VERSION_3  # so that it keeps its problems
            config["keep_reply"], config["vote"] = False, config.get("vote", {}) | {"settled_by": None}
            if config.get("base_recipe") is None:
                config["base_recipe"] = config["recipe"]
            if "goal" in config:
                config |= {"slices": [], "guards": [], "price": {}, "start_from": None, "then": []} | config
                config["room"], config["split"]["test_samples"] = 0, config["eval"]["samples"]
    if "config" in record:
        record.setdefault("verifier", _ONLY_VERIFIER_OF_VERSION_1)
        for config in stage_configs(record["config"]):
            config.setdefault("verifier", {"kind": "math"})
            config["prompt"] = _NO_PROMPT_SETTINGS | config.get("prompt", {})
        _forget_the_default_key(record)
        forget_removed_settings(record["config"])
    if file == "state.json":
        state = record["state"]
        state["dealt"] = [{name: state.pop(name) for name in ("position", "keep_rate") if name in state}]
        record["controller"] = _with_candidates(record["state"].pop("course", None))
    if file == "search.json":
        _with_candidates(record)
    for part in (*record.get("slices", ()), *record.get("guards", ())) if file == "verdict.json" else ():
        part["status"] = "regressed" if part["regressed"] else "unproven"


def _identify_evaluation(record: Record) -> None:
    """Give an evaluation the identity of its problems and model, in place of its files' times."""
    config = record["config"]
    record["key_fields"] = ["context"] if "verifier" in record else []
    if url := config.get("endpoint", {}).get("url"):
        record["model"] = {"url": url, "name": config["model"]}
    files = sorted(path for path in Path(config["model"]).glob("*") if path.is_file())
    if not url and record["model_files"] != f"{derive_seed(*(path.stat().st_mtime_ns for path in files)):x}":
        record["model_replaced"] = True


def _with_candidates(state: Record | None) -> Record | None:
    if state:
        state["candidates"] = state.pop("checks")
        for candidate in (*state["candidates"], *state.get("merges", ())):
            candidate["forecast"] = candidate.pop("prospect")
    return state


def _forget_the_default_key(value: Any) -> None:
    """OPENAI_API_KEY was stored for every server as the default, and would pass for the user's own choice."""
    if isinstance(value, dict) and value.get("key_variable") == "OPENAI_API_KEY":
        value["key_variable"] = None
    for inner in value.values() if isinstance(value, dict) else ():
        _forget_the_default_key(inner)


def forget_removed_settings(settings: Record, name: str = "") -> None:
    """Drop what is no longer a setting, from a stored config or from a user's file, which has no version."""
    if settings.get("kind", name) == "conformance" and settings.pop("by_choice", False):
        log.warning("by_choice is no longer a setting. The labeller now writes its labels.")
    for key, inner in settings.items():
        if isinstance(inner, dict):
            forget_removed_settings(inner, key)


# The first entry turns version 1 into version 2, and so on.
_MIGRATIONS = [_from_version_1, _from_version_2, _from_version_3]

FORMAT_VERSION = 1 + len(_MIGRATIONS)


def migrate(record: Record, file: str) -> Record:
    """Change the content of a file of this name, in place, into what the present version would hold."""
    for migration in _MIGRATIONS[record["format_version"] - 1 :]:
        migration(record, file)
    return record | {"format_version": FORMAT_VERSION}


def migrate_stored_group(line: Any) -> Any:
    """Convert a line of an unfinished evaluation, which up to version 3 was only the list of its rows."""
    return {"key": line[0]["id"], "rows": line} if isinstance(line, list) else line
