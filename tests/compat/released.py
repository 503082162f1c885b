"""What the fixtures' maker and their tests share. The maker runs under the release that it stores."""

import importlib
import inspect
import json
import os
from itertools import chain

import typer
from pydantic import BaseModel

import tersely
from tersely.cli.app import app
from tersely.config.layers import flatten
from tersely.config.schema import SftConfig, ShortenConfig
from tersely.plugins.registry import Part, built_in

PLACEHOLDER = "@HOME@"


def fix_model_times(home):
    """An unfinished evaluation knows its model by the times of its files, which git does not keep."""
    for path in (home / "model").iterdir():
        os.utime(path, (1e9, 1e9))


def ending(run):
    """What a run sampled and how hard it learnt, step by step, and its verdict if it has one."""
    metrics, rollouts = (
        [json.loads(line) for line in (run / f"{name}.jsonl").read_text().splitlines()]
        for name in ("metrics", "rollouts")
    )
    verdict = json.loads((run / "verdict.json").read_text()) if (run / "verdict.json").exists() else {}
    return {
        "responses": ["|".join(r["response"] for r in rollouts if r["step"] == m["step"]) for m in metrics],
        "grad_norms": [row["grad_norm"] for row in metrics],
        "verdict": [verdict.get(key) for key in ("verdict", "accuracy_after", "tokens_after")],
    }


def public_surface():
    """Each entry is a list of words, which a later release may add to."""
    surface = {"recipes": list(tersely.recipes())}
    for name in ("tersely", "tersely.parts", "tersely.trl", "tersely.verl"):
        module = importlib.import_module(name)
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name]
        surface[name] = getattr(module, "__all__", [key for key in own if key[0] != "_"])
        for key in surface[name]:
            surface |= _members(f"{name}.{key}", getattr(module, key))
    for name, command in typer.main.get_command(app).commands.items():
        surface[f"command {name}"] = list(chain.from_iterable(flag.opts for flag in command.params))
    for name, schema in {"train": ShortenConfig, "sft": SftConfig}.items():
        surface[f"settings of {name}"] = _setting_keys(schema)
    for slot in Part.__subclasses__():
        for kind, part in built_in(slot).items():
            surface[f"settings of {slot.__name__} {kind}"] = _setting_keys(part)
    return {name: " ".join(words) for name, words in surface.items()}


def _members(name, thing):
    if inspect.isfunction(thing):
        return {name: _arguments(thing)}
    inherited = {*dir(BaseModel), *dir(Exception), *dir(dict)}
    attributes = [key for key in dir(thing) if key[0] != "_" and key not in inherited]
    made = inspect.isfunction(vars(thing).get("__init__")) and not getattr(thing, "_is_protocol", False)
    arguments = _arguments(thing) if made else []
    return {name: sorted({*attributes, *arguments, *getattr(thing, "model_fields", ())})}


def _arguments(function):
    """Each by its name, by its place if it has one, and with `=` if it may be left out."""
    parameters = inspect.signature(function).parameters.values()
    places = [f"{i}:{p.name}" for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD]
    optional = [f"{p.name}=" for p in parameters if p.default is not p.empty]
    return [*(p.name for p in parameters), *places, *optional]


def _setting_keys(schema):
    defaults = flatten(schema.model_construct().model_dump(mode="json"))
    return sorted({*schema.model_fields, *defaults})
