"""From recipe, profile, user file and flags, in rising order, to one validated config."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from tersely.config.catalogue import load_profile, load_recipe
from tersely.config.layers import Layer, merge, nest
from tersely.config.schema import EvalConfig, TrainConfig
from tersely.errors import InputError
from tersely.methods.function_reward import FunctionReward

RewardSource = str | Callable[..., Any]

# Adapters want a rate about ten times that of full training.
_LORA_LR_FACTOR = 10

_DEFAULT_PARTS: Layer = {
    slot: TrainConfig.model_fields[slot].default.kind
    for slot in ("limit", "refiner", "filter", "advantage", "loss")
} | {"rewards": {"correct": {}}}


def resolve_train(
    recipe: str,
    flags: Mapping[str, Any],
    rewards: Sequence[RewardSource] = (),
    *,
    detect_profile: Callable[[Layer], str],
) -> TrainConfig:
    loaded = load_recipe(recipe)
    own = merge(loaded.own, nest(flags))
    profile_name = own.get("profile") or loaded.shipped.get("profile") or detect_profile(own)
    profile = load_profile(str(profile_name))

    values = merge(_DEFAULT_PARTS, loaded.shipped)
    for key, ceiling in profile.get("train_at_most", {}).items():
        values[key] = min(values.get(key, TrainConfig.model_fields[key].default), ceiling)
    values = reduce(
        merge, [profile.get("all", {}), profile.get("train", {}), loaded.own, nest(flags)], values
    )
    config = TrainConfig.parse(
        _with_rewards(values, rewards) | {"recipe": Path(recipe).stem, "profile": profile_name}
    )
    if config.learner.lora_rank and "lr" not in own:
        config = config.model_copy(update={"lr": config.lr * _LORA_LR_FACTOR})
    return config


def resolve_eval(flags: Mapping[str, Any], *, detect_profile: Callable[[Layer], str]) -> EvalConfig:
    own = nest(flags)
    name = own.get("profile") or detect_profile(own)
    shared = {
        key: v for key, v in load_profile(str(name)).get("all", {}).items() if key in EvalConfig.model_fields
    }
    return EvalConfig.parse(merge(shared, own) | {"profile": name})


def _with_rewards(values: Layer, sources: Sequence[RewardSource]) -> Layer:
    rewards = values["rewards"]
    if not isinstance(rewards, Mapping):
        raise InputError("Bad setting 'rewards': it is a table of named rewards. Use rewards.NAME.kind.")
    rewards = dict(rewards)
    for source in sources:
        name = source.rpartition(":")[2] if isinstance(source, str) else getattr(source, "__name__", "own")
        while name in rewards:
            name += "_"
        rewards[name] = {"kind": FunctionReward.kind, "function": source}
    return values | {"rewards": rewards}
