"""Merging a trained model or adapter with its base, from folder to folder."""

import math
from pathlib import Path

from tersely.algorithms.merging import adapter
from tersely.algorithms.merging.selective import SelectiveMerge
from tersely.algorithms.merging.settings import MergeSettings
from tersely.algorithms.merging.writer import copy_companions, write_tensors
from tersely.errors import InputError
from tersely.models.saved_weights import SavedWeights, Weights, check_match, find_folder, read_json
from tersely.storage.files import whole_folder


def merge_models(base: str, trained: str, out: Path, settings: MergeSettings) -> tuple[int, int]:
    """Write the merged model, and return how many entries it has and how many differ from the base's."""
    start, folder = SavedWeights(find_folder(base)), find_folder(trained)
    end: Weights
    if (folder / adapter.CONFIG).exists():
        end, entries = adapter.AdaptedWeights(folder, start), start.entries
    else:
        end = SavedWeights(folder)
        start.untie_like(end)
        entries = end.entries
    for model in (start, end):
        if read_json(model.folder / "config.json").get("quantization_config"):
            raise InputError(f"The model in '{model.folder}' is quantised. Merge the unquantised weights.")
    check_match(start, end)

    merged = SelectiveMerge(start, end, settings.keep, settings.scale, settings.per_tensor)
    with whole_folder(out) as draft:
        for source in (start.folder, folder):  # the trained model's files win
            copy_companions(source, draft)
        write_tensors(entries, merged.tensor, draft)
    return sum(math.prod(entry.shape) for entry in entries.values()), merged.changed
