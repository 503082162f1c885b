"""Saving and restoring a checkpoint's tensors. Each rank writes its own rows, and any number can read them.

The files are safetensors. torch.distributed.checkpoint is not used because it pickles its metadata, so that
resuming a run folder from someone else could run their code.
"""

from collections.abc import Mapping
from itertools import accumulate, groupby
from pathlib import Path

import torch
from torch import Tensor

from tersely.core.errors import InputError, first_line
from tersely.models.saved.entries import Entry, list_entries, write_entries
from tersely.models.shards import own_rows, read_own_rows

_MOMENTS = ("exp_avg", "exp_avg_sq")
_FILE_BYTES = 1 << 30


@torch.no_grad()
def save_state(weights: Mapping[str, Tensor], optimizer: torch.optim.AdamW, folder: Path, rank: int) -> None:
    """Write this rank's rows of the weights, and of their AdamW moments, to `folder`."""
    tensors = {}
    for name, weight in weights.items():
        tensors[name] = own_rows(weight)[0].detach().contiguous()
        if state := optimizer.state.get(weight):
            tensors[f"{name}/step"] = state["step"]
            tensors |= {f"{name}/{moment}": own_rows(state[moment])[0].contiguous() for moment in _MOMENTS}
    # A file's tensors are all copied from the GPU before it is written, so each holds only some.
    ends = accumulate(tensor.nbytes for tensor in tensors.values())
    parts = {name: end // _FILE_BYTES for name, end in zip(tensors, ends, strict=True)}
    for part, names in groupby(tensors, parts.__getitem__):
        file = f"rank-{rank:05d}-{part:05d}" if part else f"rank-{rank:05d}"
        write_entries({name: tensors[name] for name in names}, folder / f"{file}.safetensors", "a checkpoint")


@torch.no_grad()
def restore_state(weights: Mapping[str, Tensor], optimizer: torch.optim.AdamW, folder: Path) -> None:
    """Fill the weights and the optimiser's state from `folder`, or raise `InputError` if it is damaged."""
    try:
        saved: dict[str, list[Entry]] = {}
        for entry in (entry for path in sorted(folder.glob("rank-*")) for entry in list_entries(path)):
            saved.setdefault(entry.name, []).append(entry)
        for name, weight in weights.items():
            read_own_rows(saved[name], weight)
            optimizer.state.pop(weight, None)
            if steps := saved.get(f"{name}/step"):
                state = optimizer.state[weight] = {"step": steps[0].read().to(weight.device)}
                for moment in _MOMENTS:
                    state[moment] = read_own_rows(saved[f"{name}/{moment}"], torch.zeros_like(weight))
    except (InputError, LookupError) as error:
        raise InputError(
            f"The checkpoint '{folder}' is damaged: {first_line(error.__cause__ or error)}. Delete it to "
            "resume from the one before."
        ) from error
