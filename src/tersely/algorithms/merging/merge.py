"""Merging a trained model or adapter with its base, from folder to folder."""

import math
from collections.abc import Mapping
from pathlib import Path

from tersely.algorithms.merging.adapter import adapted_tensors
from tersely.algorithms.merging.selective import SelectiveMerge
from tersely.algorithms.merging.settings import MergeSettings
from tersely.models.saved import adapter
from tersely.models.saved.card import write_card
from tersely.models.saved.entries import LazyTensor
from tersely.models.saved.folders import find_folder, run_of
from tersely.models.saved.identity import check_base
from tersely.models.saved.model import check_match
from tersely.models.saved.original import open_original
from tersely.models.saved.writer import (
    Weights,
    choose_dtype,
    copy_side_files,
    declared_stop_ids,
    write_weights,
)
from tersely.storage.files import filled_folder
from tersely.storage.provenance import Provenance

_GIVE_THE_BASE = "Give the model that training started from as --base."
_SHARD_BYTES = 200_000_000  # a merge needs little more memory than one shard


def merge_models(base: str, trained: str, out: Path, settings: MergeSettings) -> tuple[int, int]:
    """Write the merged model, and return how many entries it has and how many differ from the base's.

    It is written like the base. A model that was trained elsewhere may have changed its tokenizer or untied
    its head, so the result is written like that one.
    """
    start, folder = (
        open_original(str(find_folder(base)) if Path(base).is_dir() else base),
        find_folder(trained),
    )
    ends: Mapping[str, LazyTensor]
    template, sources, stop_ids = start, [start.folder, folder], []
    if (folder / adapter.CONFIG).exists():
        ends = adapted_tensors(folder, start)
    else:
        end = open_original(str(folder))
        ends = end.tensors
        check_match(start, end, _GIVE_THE_BASE)
        if run_of(folder):
            sources, stop_ids = [start.folder], declared_stop_ids(folder)
        else:
            template, sources = end, [start.folder, end.folder]

    check_base(base, (provenance := Provenance.read(folder)).base, _GIVE_THE_BASE)
    starts = {name: start.tensor(name) for name in ends if start.has(name)}
    merged = SelectiveMerge(starts, {name: ends[name] for name in starts}, settings)
    dtype = choose_dtype(settings.dtype, start)
    with filled_folder(out) as draft:
        write_weights(template, Weights(starts, merged.tensor), dtype, draft, _SHARD_BYTES)
        copy_side_files(sources, draft, dtype, stop_ids, own_head=template.falsely_tied)
        provenance.after(Provenance.read(start.folder)).write(draft)
        write_card(draft, base, start.folder, "merge", {"Merge": _describe(settings)})
    return sum(math.prod(tensor.shape) for tensor in template.tensors.values()), merged.changed


def _describe(settings: MergeSettings) -> str:
    scope = "within each tensor" if settings.per_tensor else "over the whole model"
    return (
        f"It is the original plus {settings.scale:g} times the largest {100 * settings.keep:g}% of a "
        f"training update, taken {scope}."
    )
