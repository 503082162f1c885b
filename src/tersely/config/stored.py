"""The config that a run stored: what a resume takes from it, and how it is read through the schema."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from tersely.config.catalogue import Recipe
from tersely.config.layers import Layer


def stored_recipe(stored: Layer) -> Recipe:
    """Stand in for the recipe that a resume does not name. It only says which kind of run this is."""
    kind = {"method": stored["method"]} if "method" in stored else {}
    stages: Layer = {"stages": {name: {} for name in stored["stages"]}} if "stages" in stored else {}
    return Recipe(stored["recipe"], stored.get("base_recipe") or "", "", kind | stages, {})


def continues(stored: Layer, recipe: Recipe) -> bool:
    """Tell whether a resume builds on the stored config, or names another recipe or profile to build on."""
    base = stored.get("base_recipe")  # format version 1 did not record it
    return bool(
        (recipe.name == stored["recipe"] if base is None else recipe.base == base)
        and (recipe.shipped | recipe.own).get("method", "rl") == stored.get("method")
        and recipe.own.get("profile", stored["profile"]) == stored["profile"]
    )


def with_defaults(stored: Any, config: Any) -> Any:
    """Complete a stored table with the default of each setting that it lacks.

    `config` is a parsed config of the same kind, and only supplies the schema. Parsing the stored one would
    import the user's code, which may have moved, or may have been passed in as an object.
    """
    if isinstance(stored, list) and isinstance(config, tuple) and len(stored) == len(config):
        return [*map(with_defaults, stored, config)]
    if not isinstance(stored, Mapping) or not isinstance(config, BaseModel | Mapping):
        return stored
    values = dict(config)
    table = {key: with_defaults(value, values.get(key)) for key, value in stored.items()}
    if isinstance(config, BaseModel):
        return type(config).model_construct().model_dump(mode="json") | table
    return table
