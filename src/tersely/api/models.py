"""`tersely export` and `tersely merge`, which write models."""

from dataclasses import dataclass
from pathlib import Path

from tersely.algorithms.merging.settings import KEEP, SCALE, MergeSettings
from tersely.core.progress import show_messages
from tersely.models.saved.settings import Dtype, ExportSettings
from tersely.storage.files import check_unused
from tersely.storage.run_folder import RunFolder


@dataclass(frozen=True)
class Export:
    """A finished export.

    Attributes:
        model: The folder of the model, or of the adapter.
        dtype: The dtype of its weights, such as bfloat16.
    """

    model: Path
    dtype: str


def export(run: str | Path, out: str | Path, *, dtype: Dtype = "auto", adapter: bool = False) -> Export:
    """Write a run's model for serving, with the original's own files and a model card.

    It is rounded stochastically from the unrounded weights, since a plain cast would undo the training.

    Args:
        run: The run folder.
        out: The folder to write the model to.
        dtype: The dtype of the weights. `auto` is the original's, and fp32 for an adapter.
        adapter: Write a PEFT adapter to the original, in place of a whole model. It needs a LoRA run.

    Example:
        >>> print(tersely.export("runs/dler", "models/short", dtype="bf16").model)
    """
    from tersely.models.saved.folders import run_of
    from tersely.trainer.saving import export_run

    show_messages()
    settings, path = ExportSettings.parse({"dtype": dtype}), Path(run).expanduser()
    check_unused(Path(out))
    written = export_run(run_of(path) or RunFolder(path), Path(out), settings.dtype, adapter=adapter)
    return Export(Path(out), str(written).removeprefix("torch."))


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

    settings = MergeSettings.parse({"keep": keep, "scale": scale, "per_tensor": per_tensor, "dtype": dtype})
    check_unused(Path(out))
    return Merge(Path(out), *merge_models(str(base), str(trained), Path(out), settings))
