"""`tersely shorten`."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tersely.config.layers import given
from tersely.config.resolve import RewardSource, resolve_shorten
from tersely.engines.cluster.ranks import Ranks, drive
from tersely.engines.hardware import detect_profile
from tersely.runs.files import read_record
from tersely.runs.folder import RunFolder
from tersely.runs.progress import show_messages
from tersely.shortening.split import stored_split
from tersely.types import ExtractMode
from tersely.workflows.proof import Proof, prove
from tersely.workflows.run_record import check_folder, check_same_run, locate, stored_config
from tersely.workflows.shorten_job import ShortenJob

log = logging.getLogger(__name__)


def shorten(
    model: str | Path | None,
    data: str | Path | None,
    out: str | Path,
    *,
    cut: float | None = None,
    max_loss: float | None = None,
    recipe: str | Path | None = None,
    profile: str | None = None,
    eval_data: str | Path | None = None,
    seed: int | None = None,
    steps: int | None = None,
    stop_after_tokens: int | None = None,
    prompts: int | None = None,
    group_size: int | None = None,
    max_tokens: int | None = None,
    lr: float | None = None,
    extract: ExtractMode | None = None,
    rewards: Sequence[RewardSource] = (),
    save_every: int | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Proof:
    """Train for `cut` percent (70) fewer tokens with at most `max_loss` points (1) lost, and test the result.

    The test is `eval_data`, or else a part of `data`. `steps` and `max_tokens` are upper bounds. The default
    recipe is `lead`, and the other arguments are those of `train`. The best model is left in `out` whatever
    the verdict.
    """
    show_messages()
    flags = given(
        model=model and locate(model),
        data=data and locate(data),
        eval_data=eval_data and locate(eval_data),
        goal=given(cut=cut, max_loss=max_loss),
        profile=profile,
        seed=seed,
        steps=steps,
        stop_after_tokens=stop_after_tokens,
        prompts=prompts,
        group_size=group_size,
        max_tokens=max_tokens,
        lr=lr,
        extract=extract,
        save_every=save_every,
    )
    folder = RunFolder(Path(out))
    config = resolve_shorten(
        str(recipe) if recipe else None,
        {**flags, **(settings or {})},
        rewards,
        detect_profile=detect_profile,
        stored=stored_config(folder, flags, resume=resume),
    )

    def run(ranks: Ranks | None) -> Proof:
        earlier = check_folder(folder, resume=resume)
        job = ShortenJob(config, ranks, stored_split(folder, earlier))
        with folder.locked():
            if earlier and folder.search.exists():
                check_same_run(earlier, job.record, config)
                log.info("This run has chosen its model. It trains no more, since a test counts only once.")
            else:
                job.run(folder.path, resume=resume)
                job.choose(folder)
            shutil.rmtree(folder.candidates, ignore_errors=True)
            search = read_record(folder.search)
            return prove(folder, job.test, config, config.goal, search["chosen"]["limit"], search["doubts"])

    return drive(run, config.hardware)
