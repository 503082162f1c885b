"""`tersely shorten`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tersely.api.arguments import Data, as_settings, detect_profile
from tersely.config.layers import given
from tersely.config.resolve import RewardSource, resolve_shorten
from tersely.evaluation.comparison import Proof
from tersely.progress import show_messages
from tersely.storage.run_folder import RunFolder
from tersely.types import ExtractMode
from tersely.verifiers.catalogue import VerifierSource


def shorten(
    model: str | Path | None,
    data: Data | None,
    out: str | Path,
    *,
    cut: float | None = None,
    max_loss: float | None = None,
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
        eval_data: The problems of the final test. If you leave it out, a part of the data is held out.
        steps: The most training steps.
        max_tokens: The loosest token limit that training may use.

    Example:
        >>> proof = tersely.shorten("MODEL", "problems.jsonl", "runs/short", cut=50, max_loss=2)
        >>> print(proof.verdict, proof.token_cut, proof.model)
    """
    return _shorten(**locals())


def _shorten(
    out: str | Path,
    recipe: str | Path | None,
    resume: bool,
    rewards: Sequence[RewardSource],
    **arguments: Any,
) -> Proof:
    from tersely.hardware.ranks import drive
    from tersely.shortening.run import shorten_run
    from tersely.trainer.setup.run_record import stored_config

    show_messages()
    goal = given(cut=arguments.pop("cut"), max_loss=arguments.pop("max_loss"))
    folder, flags = RunFolder(Path(out)), as_settings(goal=goal, **arguments)
    stored = stored_config(folder, flags, resume=resume)
    config = resolve_shorten(recipe, flags, rewards, detect_profile=detect_profile, stored=stored)
    return drive(lambda ranks: shorten_run(config, folder, ranks, resume=resume), config.hardware)
