"""A PEFT LoRA adapter, read as the model that it makes of its base."""

import math
import re
from pathlib import Path

from torch import Tensor

from tersely.errors import InputError
from tersely.models.lora import Adapter
from tersely.models.saved_weights import Entry, SavedWeights, list_entries, plain_name, read_json

CONFIG = "adapter_config.json"

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_FIX = "Merge the adapter with peft's merge_and_unload, save the model, and give that as --trained."


class AdaptedWeights:
    """A base model's weights with an adapter merged in as they are read.

    Tensors that the adapter saved whole take the place of the base's.
    """

    def __init__(self, folder: Path, base: SavedWeights) -> None:
        self.folder = base.folder
        self.entries = dict(base.entries)
        self._config = read_json(folder / CONFIG)
        if self._config.get("peft_type") != "LORA":
            raise InputError(f"'{folder}' is not a LoRA adapter. {_FIX}")
        self._factors: dict[str, dict[str, Entry]] = {}
        for entry in list_entries(folder / "adapter_model.safetensors"):
            name = entry.name.removeprefix("base_model.model.").replace(".base_layer.", ".")
            if factor := _FACTOR.fullmatch(name):
                self._factors.setdefault(f"{factor[1]}.weight", {})[factor[2]] = entry
            elif ".lora_" in name:
                raise InputError(f"The adapter's tensor '{entry.name}' is not a plain LoRA factor. {_FIX}")
            else:
                self.entries[plain_name(name)] = entry
        self._names = {plain_name(name): name for name in self._factors}
        for key, name in self._names.items():
            self._check_fit(name, self.entries.get(key))

    def read(self, key: str, rows: slice) -> Tensor:
        weight = self.entries[key].read(rows)
        if (name := self._names.get(key)) is None:
            return weight
        down, up = (self._factors[name][factor].read() for factor in "AB")
        adapter = Adapter(down, up, self._scale(name.removesuffix(".weight"), len(down)))
        return adapter.merged(weight, bool(self._config.get("fan_in_fan_out")), rows)

    def _scale(self, module: str, rank: int) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        alphas = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        alpha: float = next(alphas, self._config.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _check_fit(self, name: str, target: Entry | None) -> None:
        factors = self._factors[name]
        shape = (factors["B"].shape[0], factors["A"].shape[-1]) if len(factors) == 2 else ()
        if target is None or target.shape != (shape[::-1] if self._config.get("fan_in_fan_out") else shape):
            raise InputError(
                f"The adapter's tensor '{name}' fits no tensor of the base model. "
                "Give the model that training started from as --base."
            )
