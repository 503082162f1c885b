"""Reading a PEFT LoRA adapter as if it had been merged into its base model."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from tersely.core.errors import InputError
from tersely.models.lora import Adapter
from tersely.models.saved.adapter import CONFIG, PREFIX, WEIGHTS
from tersely.models.saved.entries import Entry, LazyTensor, list_entries
from tersely.models.saved.folders import read_json
from tersely.models.saved.model import SavedModel

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_FIX = "Merge the adapter with peft's merge_and_unload, save the model, and give that as --trained."


@dataclass(frozen=True)
class _Adapted:
    """A weight that has its adapter merged in as it is read."""

    name: str
    shape: tuple[int, ...]
    weight: LazyTensor
    down: Entry
    up: Entry
    scale: float
    transposed: bool
    floating: bool = True

    def read(self, rows: slice = slice(None)) -> Tensor:
        adapter = Adapter(self.down.read(), self.up.read(), self.scale)
        return adapter.merged(self.weight.read(rows), self.transposed, rows)


def adapted_tensors(folder: Path, base: SavedModel) -> dict[str, LazyTensor]:
    """Return the base's tensors with the adapter merged in, or raise `InputError` if it does not fit.

    A tensor that the adapter saved whole replaces the base's.
    """
    config, tensors = read_json(folder / CONFIG), dict(base.tensors)
    if config.get("peft_type") != "LORA":
        raise InputError(f"'{folder}' is not a LoRA adapter. {_FIX}")
    if config.get("target_parameters"):
        raise InputError(f"The adapter in '{folder}' is on fused experts, and not on linear layers. {_FIX}")
    factors: dict[str, dict[str, Entry]] = {}
    for entry in list_entries(folder / WEIGHTS):
        name = entry.name.removeprefix(PREFIX).replace(".base_layer.", ".")
        if factor := _FACTOR.fullmatch(name):
            factors.setdefault(factor[1], {})[factor[2]] = entry
        elif ".lora_" in name:
            raise InputError(f"The adapter's tensor '{entry.name}' is not a plain LoRA factor. {_FIX}")
        else:
            tensors[_fitting(name, entry.shape, base)] = entry
    transposed = bool(config.get("fan_in_fan_out"))
    for layer, pair in factors.items():
        shape = (pair["B"].shape[0], pair["A"].shape[-1]) if len(pair) == 2 else ()
        name = _fitting(f"{layer}.weight", shape[::-1] if transposed else shape, base)
        weight, scale = tensors[name], _scale(config, layer, pair["A"].shape[0])
        tensors[name] = _Adapted(name, weight.shape, weight, pair["A"], pair["B"], scale, transposed)
    return tensors


def _fitting(saved_name: str, shape: tuple[int, ...], base: SavedModel) -> str:
    name = base.module_name(saved_name)
    if name not in base.tensors or base.tensors[name].shape != shape:
        raise InputError(
            f"The adapter's tensor '{saved_name}' fits no tensor of the base model. "
            "Give the model that training started from as --base."
        )
    return name


def _scale(config: Mapping[str, Any], layer: str, rank: int) -> float:
    patterns = (config.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    alpha: float = next(alphas, config.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
