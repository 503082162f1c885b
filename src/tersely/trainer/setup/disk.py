"""How much disk a run takes at its peak, and refusing a run that would fill it."""

import math
import shutil
from collections.abc import Iterable

from tersely.config.schema import ShortenConfig
from tersely.core.errors import InputError
from tersely.hardware.settings import GB
from tersely.models.saved.writer import choose_dtype
from tersely.storage.files import disk_bytes
from tersely.storage.run_folder import RunFolder
from tersely.trainer.setup.preparation import PreparedRun

_KEPT_CANDIDATES = 2  # the best and the shortest


def disk_gb(run: PreparedRun) -> float:
    """Add up the checkpoints, the unrounded models and the exported one, with what is being written."""
    config, work = run.config, run.workload
    trained = (work.learner.lora_rank or 0) * work.model.lora_sides or work.model.weights
    state = (12 + 4 * work.teacher) * trained  # fp32 weights and AdamW's two moments, and a teacher's weights
    unrounded = 4 * work.model.weights
    exported = choose_dtype(config.export.dtype, run.original).itemsize * work.model.weights
    # An older checkpoint goes before a new one is written, unless it is the only one.
    checkpoints = max(2, config.keep_checkpoints)
    if config.steps:
        every = (
            min(config.save_every, config.eval_every)
            if isinstance(config, ShortenConfig)
            else config.save_every
        )
        checkpoints = min(checkpoints, math.ceil(config.steps / every))
    if not isinstance(config, ShortenConfig):
        return (checkpoints * state + unrounded + exported) / GB
    # Beside the kept candidates there is a new one, or at the end a merge. While a new export replaces the
    # old one, a checkpoint has made way.
    models = 1 + min(_KEPT_CANDIDATES, math.ceil(config.steps / config.eval_every))
    states = max(checkpoints * state, max(1, checkpoints - 1) * state + exported)
    return (states + models * unrounded + exported) / GB


def check_disk(runs: Iterable[PreparedRun], folder: RunFolder) -> None:
    """Refuse before anything is sampled. What the folder holds already counts towards the need."""
    existing = next(path for path in (folder.path, *folder.path.absolute().parents) if path.exists())
    needed = sum(map(disk_gb, runs))
    room = (shutil.disk_usage(existing).free + disk_bytes([folder.path])) / GB
    if room < needed:
        raise InputError(
            f"The run needs up to {needed:.1f} GB of disk, and '{folder.path}' has room for {room:.1f}. Free "
            "some, or put --out on another disk. Training with LoRA (learner.lora_rank) also takes less."
        )
