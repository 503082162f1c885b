"""Deriving a command's flags from the signature and the docstring of the function behind it."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from typer import Argument, Option

from tersely.cli.documentation import argument_help
from tersely.config.layers import parse_assignments
from tersely.config.schema import EvalSettings, Goal, SftConfig

# An argument that is left at None takes its setting's default, where no recipe or profile has a say.
_FIELDS = SftConfig.model_fields | EvalSettings.model_fields | Goal.model_fields
_DEFAULTS = {
    name: str(_FIELDS[name].default).removesuffix(".0")
    for name in ("cut", "max_loss", "samples", "temperature", "seed", "extract", "save_every", "epochs")
}
_REPEATED = {
    "settings": "--set",
    "rewards": "--reward",
    "critiques": "--critique",
    "sets": "--eval-data",
    "slices": "--slice",
    "guard_data": "--guard-data",
    "intended": "--intended",
}
_DATA_FLAGS = {"data", "eval_data"}  # if one is repeated, its sources are read as one
_RENAMED = _REPEATED | {"from_run": "--from"}
_METAVARS = {
    "settings": "KEY=VALUE",
    "rewards": "FILE.py:FUNCTION",
    "gold": "self",
    "slices": "COLUMN",
    "intended": "SETTING",
    "guard_data": "[NAME=]DATA",
    "from_run": "RUN",
    "cut": "PERCENT",
    "max_loss": "POINTS",
    "verifier": "NAME|FILE.py:FUNCTION",
}

Json = Annotated[bool, Option("--json", help="Print one JSON object, and nothing else.")]


def as_command(
    function: Callable[..., Any],
    run: Callable[..., None],
    *,
    positional: bool = False,
    default_recipe: str | None = None,
    **own_flags: Any,
) -> Callable[..., None]:
    """Make a typer command with the function's arguments, which calls `run(as_json, **arguments)`.

    With `positional`, the function's positional inputs stay so. `own_flags` replace derived flags by name,
    or add switches.
    """
    described = argument_help(function)

    def parameter(argument: Parameter) -> Parameter:
        name, default, kind = argument.name, argument.default, _flag_type(argument)
        text = described.get(name, "") + " May be repeated." * (kind == list[str])
        if name in own_flags:
            annotation, default = own_flags[name], None
        elif positional and argument.kind is not Parameter.KEYWORD_ONLY and name != "out":
            annotation = Annotated[kind, Argument(help=text)]
            follows_another = argument.kind is Parameter.VAR_POSITIONAL and name != next(iter(described))
            default = None if follows_another else default
        else:
            if default == () or type(None) in get_args(argument.annotation):
                default = None
            shown = (
                (_DEFAULTS | {"recipe": default_recipe, "verifier": "math"}).get(name)
                if default is None
                else None
            )
            option = Option(_flag(name), help=text, metavar=_METAVARS.get(name), show_default=shown or True)
            annotation = Annotated[kind, option]
        return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    def command(as_json: bool, **arguments: Any) -> None:
        if "settings" in arguments:
            arguments["settings"] = parse_assignments(arguments["settings"] or ())
        for name in _DATA_FLAGS & arguments.keys() - own_flags.keys():
            sources = arguments[name] or [None]
            arguments[name] = [*map(Path, sources)] if sources[1:] else sources[0]
        run(as_json, **arguments | {name: () for name in _REPEATED if arguments.get(name, ()) is None})

    flags = [*map(parameter, inspect.signature(function).parameters.values())]
    switches = {
        name: own for name, own in own_flags.items() if name not in inspect.signature(function).parameters
    }
    for name, annotation in (switches | {"as_json": Json}).items():
        flags.append(Parameter(name, Parameter.KEYWORD_ONLY, default=False, annotation=annotation))
    vars(command)["__signature__"] = inspect.Signature(flags)
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    command.__doc__ = (function.__doc__ or "").partition("\n")[0]
    return command


def _flag(name: str) -> str:
    return _RENAMED.get(name, "--" + name.replace("_", "-"))


def _flag_type(argument: Parameter) -> Any:
    """Choose the type that typer parses: a list for what may be repeated, else the first in the union."""
    if argument.name in _REPEATED.keys() | _DATA_FLAGS:
        return list[str]
    if argument.kind is Parameter.VAR_POSITIONAL:
        return list[Path]
    is_union = get_origin(argument.annotation) in (Union, UnionType)
    return get_args(argument.annotation)[0] if is_union else argument.annotation
