"""`tersely merge`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from tersely.engines.checkpoint import Checkpoint, Weights, check_match, find_folder, read_json
from tersely.errors import InputError
from tersely.merging import adapter
from tersely.merging.selective import SelectiveMerge
from tersely.merging.writer import copy_companions, write_tensors
from tersely.options import Options
from tersely.runs.files import check_unused, whole_folder


class _Settings(Options):
    keep: Annotated[float, Field(gt=0, le=1)]
    scale: float


@dataclass(frozen=True)
class Merge:
    """`changed` of the model's `entries` differ from the base's."""

    model: Path
    entries: int
    changed: int


def merge(
    base: str | Path,
    trained: str | Path,
    out: str | Path,
    *,
    keep: float = 0.25,
    scale: float = 0.7,
    per_tensor: bool = False,
) -> Merge:
    """Write base + scale * update to `out` in fp32, keeping the largest `keep` share of the update.

    The share is taken over the whole model, or over each tensor. `keep=1` is plain interpolation. `trained`
    is a model, a run folder or a PEFT LoRA adapter. Bad input raises `InputError`.
    """
    settings = _Settings.parse({"keep": keep, "scale": scale})
    check_unused(Path(out))
    start, folder = Checkpoint(find_folder(str(base))), find_folder(str(trained))
    end: Weights
    if (folder / adapter.CONFIG).exists():
        end, entries = adapter.AdaptedCheckpoint(folder, start), start.entries
    else:
        end = Checkpoint(folder)
        start.untie_like(end)
        entries = end.entries
    for model in (start, end):
        if read_json(model.folder / "config.json").get("quantization_config"):
            raise InputError(f"The model in '{model.folder}' is quantised. Merge the unquantised weights.")
    check_match(start, end)

    merged = SelectiveMerge(start, end, settings.keep, settings.scale, per_tensor)
    with whole_folder(Path(out)) as draft:
        for source in (start.folder, folder):  # the trained model's files win
            copy_companions(source, draft)
        write_tensors(entries, merged.tensor, draft)
    return Merge(Path(out), sum(math.prod(entry.shape) for entry in entries.values()), merged.changed)
