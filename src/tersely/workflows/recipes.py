"""`tersely recipes`."""

from typing import Any

from tersely.config.catalogue import load_recipe, shipped_recipes
from tersely.config.resolve import resolve_train
from tersely.config.schema import RunConfig


def recipes(name: str | None = None) -> dict[str, Any]:
    """Each shipped recipe's description by its name; or, given a name or a file, that recipe's settings.

    The settings are the recipe's own, before a hardware profile scales them.
    """
    if name is None:
        return {shipped: load_recipe(shipped).description for shipped in shipped_recipes()}
    flags = {"model": "", "data": "", "profile": "paper"}
    config = resolve_train(name, flags, detect_profile=lambda _: "paper")
    about_the_run = set(RunConfig.model_fields) - {"lr", "warmup_steps"}
    settings = config.model_dump(mode="json", exclude=about_the_run)
    settings["rewards"].setdefault("correct", False)  # it is on unless a recipe says otherwise
    return {"description": load_recipe(name).description, **settings}
