"""From recipe, profile, user file and flags, in rising order, to one validated config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, cast

from tersely.config.catalogue import Recipe, load_profile, load_recipe, recipe_name
from tersely.config.layers import Layer, merge, nest
from tersely.config.schema import EvalConfig, Pipeline, SftConfig, ShortenConfig, TrainConfig
from tersely.config.stages import about_stage, split_stages
from tersely.errors import InputError
from tersely.methods.function_reward import FunctionReward
from tersely.methods.losses import Clipped

DetectProfile = Callable[[Layer], str]
RewardSource = str | Callable[..., Any]

# Adapters want a rate about ten times that of full training.
_LORA_LR_FACTOR = 10
_CORRECTION_CAP = 2.0

_DEFAULT_PARTS: Layer = {
    slot: TrainConfig.model_fields[slot].default.kind
    for slot in ("limit", "refiner", "filter", "advantage", "loss")
} | {"rewards": {"correct": {}}}


def resolve_train(
    recipe: str,
    flags: Mapping[str, Any],
    rewards: Sequence[RewardSource] = (),
    *,
    detect_profile: DetectProfile,
) -> TrainConfig | SftConfig | Pipeline:
    loaded = load_recipe(recipe)
    name, given = recipe_name(recipe), nest(flags)
    if "stages" not in loaded.shipped | loaded.own:
        return _resolve_one(name, replace(loaded, own=merge(loaded.own, given)), rewards, detect_profile)
    stages = {}
    for stage, (kind, layers) in split_stages(loaded, given).items():
        with about_stage(stage):
            stages[stage] = _resolve_one(kind, layers, rewards, detect_profile)
    return Pipeline(name, stages)


def resolve_shorten(
    recipe: str, flags: Mapping[str, Any], rewards: Sequence[RewardSource], *, detect_profile: DetectProfile
) -> ShortenConfig:
    loaded, name = load_recipe(recipe), recipe_name(recipe)
    loaded = replace(loaded, own=merge(loaded.own, nest(flags)))
    if "stages" in loaded.shipped | loaded.own or loaded.schema is SftConfig:
        raise InputError(
            f"`shorten` steers one stage of reinforcement learning, which '{name}' is not. "
            "Choose another --recipe, or run this one with `tersely train`."
        )
    return cast(ShortenConfig, _resolve_one(name, loaded, rewards, detect_profile, shorten=True))


def _resolve_one(
    name: str,
    recipe: Recipe,
    rewards: Sequence[RewardSource],
    detect_profile: DetectProfile,
    *,
    shorten: bool = False,
) -> TrainConfig | SftConfig:
    own = recipe.own
    profile_name = own.get("profile") or recipe.shipped.get("profile") or detect_profile(own)
    profile = load_profile(str(profile_name))
    schema = ShortenConfig if shorten else recipe.schema
    section = "sft" if schema is SftConfig else "train"

    values = merge({} if schema is SftConfig else _DEFAULT_PARTS, recipe.shipped)
    for key, ceiling in profile.get(f"{section}_at_most", {}).items():
        values[key] = min(values.get(key, schema.model_fields[key].default), ceiling)
    scaled = merge(profile.get("all", {}), profile.get(section, {}))
    values = reduce(merge, [scaled, profile.get("shorten", {}) if shorten else {}, own], values)
    for needed in ("model", "data"):
        if needed not in values:
            raise InputError(f"The recipe '{name}' names no {needed}. Give --{needed}.")
    if schema is not SftConfig:
        values = _with_rewards(values, rewards)
    config = schema.parse(values | {"recipe": name, "profile": profile_name})
    if config.learner.lora_rank and "lr" not in own:
        config = config.model_copy(update={"lr": config.lr * _LORA_LR_FACTOR})
    if isinstance(config, TrainConfig) and config.samples_elsewhere and isinstance(config.loss, Clipped):
        config = _with_correction(config, config.loss)
    return config


def _with_correction(config: TrainConfig, loss: Clipped) -> TrainConfig:
    if "correction_cap" in loss.model_fields_set:
        return config
    if config.sampling.truncates:
        raise InputError(
            "top_p, top_k and min_p bias the correction for vLLM or overlap. Drop them, or do without it by "
            "--set loss.correction_cap=null."
        )
    return config.model_copy(update={"loss": loss.model_copy(update={"correction_cap": _CORRECTION_CAP})})


def resolve_eval(flags: Mapping[str, Any], *, detect_profile: DetectProfile) -> EvalConfig:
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
