"""`tersely export`."""

from dataclasses import dataclass
from pathlib import Path

from tersely.models.saved.settings import Dtype, ExportSettings
from tersely.progress import show_messages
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
