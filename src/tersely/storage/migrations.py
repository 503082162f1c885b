"""Bringing a stored record up to the present format, one version at a time.

A new setting needs no migration while its default does what older runs did, since the schema fills it in. A
setting that is renamed, changes its meaning, or has a default that changes what is learnt needs one.
"""

from collections.abc import Callable
from typing import Any

Record = dict[str, Any]

_VERSION_1_MEMORY = {
    "cpu": (4, 1024, False),
    "gpu": (12, 16384, True),
    "paper": (12, 16384, True),
    "node": (24, 16384, True),
    "cluster": (24, 16384, True),
}


def _from_version_1(record: Record) -> None:
    """Unset the memory settings that were copied from the profile, so that they become automatic.

    A run keeps exporting in fp32, as it did when it began.
    """
    outer = record.get("config", {})
    keys = ("sampler", "cache_gb"), ("learner", "micro_batch_tokens"), ("learner", "gradient_checkpointing")
    for config in outer.get("stages", {"": outer}).values():
        for (table, key), preset in zip(keys, _VERSION_1_MEMORY.get(config.get("profile"), ()), strict=False):
            if config.get(table, {}).get(key) == preset:
                config[table][key] = None
        if "learner" in config:
            config["export"] = {"dtype": "fp32"}


def _from_version_2(record: Record) -> None:
    """Have a run go on taking the golds that are now doubted, so that it keeps its problems."""
    outer = record.get("config", {})
    for config in outer.get("stages", {"": outer}).values():
        if "learner" in config:
            config.setdefault("columns", {}).update(trust_replies=True, literal_golds=True, first_choice=0)


def _from_version_3(record: Record) -> None:
    """Have a run go on reading its rows as it did, so that it keeps its problems.

    OPENAI_API_KEY was stored for every server as the default. It would now pass for the user's own choice.
    """
    outer = record.get("config", {})
    for config in outer.get("stages", {"": outer}).values():
        if "learner" in config:
            read_as_then = {
                "system": False,
                "history": False,
                "last_assistant": "reply",
                "literal_prompts": True,
            }
            config.setdefault("columns", {}).update(read_as_then)
    _forget_the_default_key(record)


def _forget_the_default_key(value: Any) -> None:
    if isinstance(value, dict) and value.get("key_variable") == "OPENAI_API_KEY":
        value["key_variable"] = None
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _forget_the_default_key(inner)


# The first entry turns version 1 into version 2, and so on.
_MIGRATIONS: list[Callable[[Record], None]] = [_from_version_1, _from_version_2, _from_version_3]

FORMAT_VERSION = 1 + len(_MIGRATIONS)


def migrate(record: Record) -> Record:
    """Change a record of the present or an earlier version, in place, into one of the present."""
    for migration in _MIGRATIONS[record["format_version"] - 1 :]:
        migration(record)
    return record | {"format_version": FORMAT_VERSION}
