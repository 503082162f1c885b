"""`tersely merge`."""

from dataclasses import dataclass
from pathlib import Path

from tersely.algorithms.merging.settings import KEEP, SCALE, MergeSettings
from tersely.models.saved.settings import Dtype
from tersely.storage.files import check_unused


@dataclass(frozen=True)
class Merge:
    """A finished merge.

    Attributes:
        model: The folder of the merged model.
        entries: The number of its weights.
        changed: The number of those that differ from the base's.
    """

    model: Path
    entries: int
    changed: int


def merge(
    base: str | Path,
    trained: str | Path,
    out: str | Path,
    *,
    keep: float = KEEP,
    scale: float = SCALE,
    per_tensor: bool = False,
    dtype: Dtype = "auto",
) -> Merge:
    """Add the largest part of a training update to its base model, to win back lost accuracy.

    The result is base + scale * update. A run's unrounded weights are used.

    Args:
        base: The model that training started from.
        trained: A model, a run folder or a PEFT LoRA adapter.
        out: The folder to write the merged model to.
        keep: The share of the update's entries to keep, largest first. 1 is plain interpolation.
        scale: The factor on what is kept.
        per_tensor: Take that share within each tensor, and not over the whole model.
        dtype: The dtype of the weights, which are rounded stochastically. `auto` is the base's.

    Example:
        >>> merged = tersely.merge("MODEL", "runs/dler", "runs/merged", keep=0.5)
    """
    from tersely.algorithms.merging.merge import merge_models

    settings = MergeSettings.parse(
        {"keep": keep, "scale": scale, "per_tensor": bool(per_tensor), "dtype": dtype}
    )
    check_unused(Path(out))
    return Merge(Path(out), *merge_models(str(base), str(trained), Path(out), settings))
