"""Turning the arguments of a public function into settings."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

from tersely.config.layers import Layer, given, merge, nest
from tersely.core.errors import InputError
from tersely.data.sources.in_memory import hold
from tersely.data.sources.lookup import Sources
from tersely.verifiers.catalogue import verifier_table


class Table(Protocol):
    """A pandas DataFrame, or a Dataset or DatasetDict of the datasets library."""

    @property
    def shape(self) -> Any: ...


Data = str | Path | Sequence[Path] | Sequence[Mapping[str, Any] | str] | Table


def as_settings(settings: Mapping[str, Any] | None = None, **arguments: Any) -> Layer:
    """Keep the arguments that were given, with local paths made absolute, and put `settings` over them."""
    named = given(
        prompt=given(system=arguments.pop("system", None), instruction=arguments.pop("instruction", None))
        or None,
        verifier=verifier_table(arguments.pop("verifier", None)),
    )
    if arguments.get("gold") not in (None, "data", "self"):
        arguments["gold"] = locate(arguments["gold"])
    for name, find in (("model", locate_model), ("data", locate_data), ("eval_data", locate_data)):
        if arguments.get(name) is not None:
            arguments[name] = find(arguments[name])
    return merge(given(**arguments) | named, nest(settings or {}))


def locate(source: Data) -> str:
    """Make a local path absolute, so that a record means the same from any folder. Leave a hub name.

    Rows in memory get a name, and are held for as long as it is.
    """
    if not isinstance(source, str | PathLike):
        return hold(source)
    path = Path(source).expanduser()
    return str(path.resolve() if str(source) and path.exists() else source)


def locate_data(data: Data) -> Sources:
    """Locate one source, or each of a list of paths. A list of plain strings is a list of prompts."""
    if isinstance(data, list | tuple) and data and all(isinstance(one, PathLike) for one in data):
        return tuple(map(locate, data))
    return locate(data)


def locate_model(model: str | Path) -> str:
    if not isinstance(model, str | PathLike):
        raise InputError(
            f"The model is a {type(model).__name__}, and Tersely loads its models itself. Give a Hugging "
            "Face name, or call save_pretrained(FOLDER) on the model and on its tokenizer, and give that "
            "folder."
        )
    return locate(model)


def detect_profile(settings: Mapping[str, Any]) -> str:
    """Choose the profile for this machine, and only now load torch."""
    from tersely.hardware import device

    return device.detect_profile(settings)
