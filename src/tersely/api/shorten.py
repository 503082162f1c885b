"""`tersely shorten`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tersely.api.arguments import Data, as_settings, detect_profile, locate
from tersely.config.layers import Layer, given, merge
from tersely.config.resolve import RewardSource, resolve_shorten
from tersely.config.schema import ShortenConfig
from tersely.core.progress import show_messages
from tersely.core.values import ExtractMode
from tersely.shortening.dry_run_result import DryRun
from tersely.storage.run_folder import RunFolder
from tersely.verdict.proof import Proof
from tersely.verifiers.catalogue import BUILT_IN, VerifierSource, verifier_table


def shorten(
    model: str | Path | None,
    data: Data | None,
    out: str | Path,
    *,
    cut: float | None = None,
    max_loss: float | None = None,
    slices: Sequence[str] = (),
    guard_data: Sequence[Data] = (),
    price_per_mtok: float | None = None,
    requests_per_day: float | None = None,
    from_run: str | Path | None = None,
    recipe: str | Path | None = None,
    profile: str | None = None,
    eval_data: Data | None = None,
    seed: int | None = None,
    steps: int | None = None,
    stop_after_tokens: int | None = None,
    prompts: int | None = None,
    group_size: int | None = None,
    max_tokens: int | None = None,
    lr: float | None = None,
    extract: ExtractMode | None = None,
    verifier: VerifierSource | None = None,
    gold: str | None = None,
    system: str | None = None,
    instruction: str | None = None,
    rewards: Sequence[RewardSource] = (),
    save_every: int | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Proof:
    """Train a model to use fewer tokens at the same accuracy, and test whether it does.

    The best model is left in the run folder whatever the verdict. The arguments that are not listed here are
    those of `train`.

    Args:
        cut: The goal's least cut in tokens, in percent.
        max_loss: The most accuracy that the goal lets the model lose, in points.
        slices: A column to slice the verdict by. A value on which accuracy clearly falls fails it.
        guard_data: The problems of another task, which the model must not lose. Its verifier is the one that
            fits the rows, unless you name one as NAME=DATA.
        price_per_mtok: What a million generated tokens cost you, in dollars.
        requests_per_day: The number of requests that you serve in a day.
        from_run: An earlier run of `shorten` to go on from, with its model, its settings and its baseline.
        eval_data: The problems of the final test. If you leave it out, a part of the data is held out.
        steps: The most training steps.
        max_tokens: The loosest token limit that training may use.

    Example:
        >>> proof = tersely.shorten("MODEL", "problems.jsonl", "runs/short", cut=50, max_loss=2)
        >>> print(proof.verdict, proof.token_cut, proof.model)
    """
    arguments = dict(locals())
    from tersely.hardware.ranks import drive
    from tersely.shortening.run import shorten_run

    folder = RunFolder(Path(arguments.pop("out")))
    arguments |= _located(arguments)
    config = _config(folder if arguments.pop("resume") else None, **arguments)
    return drive(lambda ranks: shorten_run(config, folder, ranks, resume=resume), config.hardware)


def dry_run(model: str | Path | None, data: Data | None, **options: Any) -> DryRun:
    """Say what `shorten` would do and take: its split, power and likely cut, and time, memory and disk.

    It samples one batch of validation problems and takes two steps, and writes nothing. A run that cannot fit
    raises `InputError`, with the settings that would. The arguments that are not listed here are those of
    `shorten`.

    Args:
        options: Any other argument of `shorten`, but for `out` and `resume`.

    Example:
        >>> print(tersely.dry_run("MODEL", "problems.jsonl", cut=50).seconds)
    """
    from tersely.hardware.ranks import drive
    from tersely.shortening import dry_run as trial

    options["data"] = data
    options |= _located(options)
    config = _config(None, model=model, **options)
    return drive(lambda ranks: trial.dry_run(config, ranks), config.hardware)


def _located(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Name the data here, since rows in memory last only as long as the caller keeps their name."""
    sets = as_settings(data=arguments.get("data"), eval_data=arguments.get("eval_data"))
    sets = {key: [*map(Path, data)] if isinstance(data, tuple) else data for key, data in sets.items()}
    guards = arguments.get("guard_data") or ()
    guards = [guards] if isinstance(guards, str | Path) else guards
    return sets | {"guard_data": [guard if isinstance(guard, str) else locate(guard) for guard in guards]}


def _config(
    resumed: RunFolder | None,
    *,
    recipe: str | Path | None = None,
    rewards: Sequence[RewardSource] = (),
    cut: float | None = None,
    max_loss: float | None = None,
    slices: Sequence[str] = (),
    guard_data: Sequence[str] = (),
    price_per_mtok: float | None = None,
    requests_per_day: float | None = None,
    from_run: str | Path | None = None,
    **arguments: Any,
) -> ShortenConfig:
    from tersely.shortening.continuing import finished_run, inherited_settings
    from tersely.trainer.setup.run_record import stored_config

    show_messages()
    flags = as_settings(
        goal=given(cut=cut, max_loss=max_loss),
        price=given(per_mtok=price_per_mtok, requests_per_day=requests_per_day),
        slices=slices or None,
        guards=[*map(_guard, guard_data)] or None,
        start_from=from_run and locate(from_run),
        **arguments,
    )
    stored = stored_config(resumed, flags, resume=True) if resumed else None
    if from_run and not stored:
        _, record = finished_run(flags["start_from"])
        flags, stored = merge(inherited_settings(record), flags), record["config"]
    return resolve_shorten(recipe, flags, rewards, detect_profile=detect_profile, stored=stored)


def _guard(source: str) -> Layer:
    """Read DATA, or NAME=DATA with a verifier's name. A file's own name may hold the sign too."""
    name, sign, data = source.partition("=")
    if sign and (name in BUILT_IN or ".py:" in name):
        return {"data": locate(data), "verifier": verifier_table(name)}
    return {"data": locate(source)}
