"""Choosing how the sampler and the learner run.

The CUDA path uses Triton kernels, CUDA graphs and flash attention. The plain path uses ordinary torch, and
runs anywhere. A part takes the CUDA path only after it has passed the start-up check on this machine.
"""

import gc
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from transformers import PreTrainedConfig

from tersely.core.errors import first_line
from tersely.hardware.device import Hardware
from tersely.hardware.memory import release_memory
from tersely.inference.build import build_sampler
from tersely.inference.kernel_check import MismatchError, StartupCheck
from tersely.inference.sampler import Sampler
from tersely.inference.settings import SamplerSettings
from tersely.models.chat_format import ChatFormat
from tersely.models.families import FAMILIES, has_fast_path
from tersely.models.loading import load_config
from tersely.models.precision import narrow_frozen_weights
from tersely.models.saved.original import load_frozen

log = logging.getLogger(__name__)

Part = Literal["sampler", "learner"]

_TRITON_NEEDS = "Triton needs a C compiler and Python's headers, such as Debian's gcc and python3-dev"


@dataclass(frozen=True)
class Paths:
    """Which parts, of the sampler and the learner, take the CUDA path.

    Attributes:
        cuda: The parts that passed the start-up check.
        reasons: For each part that was meant to take the CUDA path and cannot, the reason.
        seconds: How long the check took.
    """

    cuda: frozenset[Part] = frozenset()
    reasons: dict[Part, str] = field(default_factory=dict)
    seconds: float = 0.0

    @classmethod
    def agreed(cls, ranks: Sequence["Paths"]) -> "Paths":
        """Join the ranks' results. A part takes the CUDA path only if it passed on every rank."""
        reasons = {part: reason for paths in ranks for part, reason in paths.reasons.items()}
        return cls(ranks[0].cuda - set(reasons), reasons, max(paths.seconds for paths in ranks))

    def announce(self) -> None:
        """Log which parts passed the check, and warn about those that fall back to the plain path."""
        if self.cuda:
            parts = " and ".join(sorted(self.cuda, reverse=True))
            log.info(f"The CUDA path's {parts} passed the start-up check ({self.seconds:.0f} s).")
        for reason in dict.fromkeys(self.reasons.values()):
            parts = " and ".join(part for part, own in self.reasons.items() if own == reason)
            log.warning(f"The slower plain path is used for the {parts}, because {reason}.")


def wants_cuda_path(hardware: Hardware) -> bool:
    """Tell whether the settings ask for the CUDA path on this device. It may still fail its check."""
    return hardware.engine == "cuda" or (hardware.engine == "auto" and hardware.device.type == "cuda")


def choose_paths(
    model: str, chat: ChatFormat, hardware: Hardware, parts: Sequence[Part], lora_rank: int = 0
) -> Paths:
    """Run the start-up check for each of `parts`, and return which of them take the CUDA path.

    `model` is a folder or a name on the hub. A part that fails gets a reason, and no error is raised for it.
    Call this before the whole model takes the device's memory.
    """
    if not wants_cuda_path(hardware):
        return Paths()
    if obstacle := _obstacle(load_config(model), hardware):
        return Paths(reasons=dict.fromkeys(parts, obstacle))
    start, check = time.perf_counter(), StartupCheck(model, chat, hardware, lora_rank)
    reasons: dict[Part, str] = {}
    for part in parts:
        try:
            check.run(part)
        except MismatchError as error:
            reasons[part] = f"its CUDA kernels disagree with transformers: {error}"
        except Exception as error:  # compilers and drivers fail in many ways, and none should end the run
            log.debug("The start-up check failed.", exc_info=True)
            reasons[part] = f"the CUDA path cannot be built or run: {first_line(error)} ({_TRITON_NEEDS})"
    del check
    gc.collect()
    release_memory(hardware.device)
    return Paths(frozenset(parts) - set(reasons), reasons, time.perf_counter() - start)


def open_saved_model(model: str, chat: ChatFormat, settings: SamplerSettings, hardware: Hardware) -> Sampler:
    """Load `model`, a folder or a name on the hub, and return a sampler for it.

    This is for a model that is not being trained. It is sampled with the same arithmetic as in training.

    Raises:
        InputError: The model cannot be loaded, or does not fit on the device.
    """
    paths = choose_paths(model, chat, hardware, ["sampler"])
    paths.announce()
    weights = load_frozen(model)
    if not has_fast_path(weights.config):
        narrow_frozen_weights(weights, hardware.dtype, keep_bf16=hardware.device.type == "cpu")
    return build_sampler(weights, chat, settings, hardware, cuda_path="sampler" in paths.cuda)


def _obstacle(config: PreTrainedConfig, hardware: Hardware) -> str | None:
    """Say why this model or device rules out the CUDA path, or return None if it is worth checking."""
    if not has_fast_path(config):
        names = ", ".join(family.name for family in FAMILIES.values())
        return f"the CUDA path covers only {names}, and not this {config.model_type}"
    if hardware.device.type == "cpu":
        interprets = os.environ.get("TRITON_INTERPRET") == "1"
        return None if interprets else "on a CPU the CUDA path needs TRITON_INTERPRET=1"
    major, minor = torch.cuda.get_device_capability(hardware.device)
    if major < 8:
        return f"the CUDA path needs compute capability 8.0, and this card has {major}.{minor}"
    return None
