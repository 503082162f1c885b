"""A checkpoint's tensors. Each rank writes its own rows, and any number of ranks can read them back."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tersely.engines.weights import own_rows
from tersely.errors import InputError, first_line

_MOMENTS = ("exp_avg", "exp_avg_sq")


@torch.no_grad()
def save_state(weights: Mapping[str, Tensor], optimizer: torch.optim.AdamW, folder: Path, rank: int) -> None:
    tensors = {}
    for name, weight in weights.items():
        tensors[name] = own_rows(weight)[0].detach().contiguous()
        if state := optimizer.state.get(weight):
            tensors[f"{name}/step"] = state["step"]
            tensors |= {f"{name}/{moment}": own_rows(state[moment])[0].contiguous() for moment in _MOMENTS}
    try:
        save_file(tensors, folder / f"rank-{rank:05d}.safetensors")
    except SafetensorError as error:
        raise OSError(f"Cannot write a checkpoint to '{folder.parent}': {first_line(error)}.") from error


@torch.no_grad()
def restore_state(weights: Mapping[str, Tensor], optimizer: torch.optim.AdamW, folder: Path) -> None:
    try:
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("rank-*"))]
            saved = set(files[0].keys())
            for name, weight in weights.items():
                _read_rows(files, name, weight)
                optimizer.state.pop(weight, None)
                if f"{name}/step" in saved:
                    moments = {
                        key: _read_rows(files, f"{name}/{key}", torch.zeros_like(weight)) for key in _MOMENTS
                    }
                    step = files[0].get_tensor(f"{name}/step").to(weight.device, copy=True)
                    optimizer.state[weight] = {"step": step, **moments}
    except (SafetensorError, IndexError) as error:
        raise InputError(
            f"The checkpoint '{folder}' is damaged: {first_line(error)}. Delete it to resume from the one "
            "before."
        ) from error


def _read_rows(files: list[Any], name: str, target: Tensor) -> Tensor:
    local, wanted = own_rows(target)
    start = 0
    for piece in (file.get_slice(name) for file in files):
        end = start + piece.get_shape()[0]
        if (first := max(start, wanted.start)) < (last := min(end, wanted.stop)):
            local[first - wanted.start : last - wanted.start] = piece[first - start : last - start]
        start = end
    if start != len(target):
        raise IndexError(f"it holds {start} of the {len(target)} rows of '{name}'")
    return target
