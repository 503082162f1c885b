"""Choosing a device and a precision."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tersely.core.errors import InputError, first_line
from tersely.hardware.settings import Engine, HardwareSettings


@dataclass(frozen=True)
class Hardware:
    """The device that a process uses, the `dtype` of its matmuls, and the `engine` setting."""

    device: torch.device
    dtype: torch.dtype
    engine: Engine = "auto"

    @classmethod
    def detect(cls, settings: HardwareSettings) -> "Hardware":
        """Resolve the settings for this machine.

        Raises:
            InputError: The device does not exist, or the machine has a GPU that torch cannot use.
        """
        device = _device(settings.device)
        interpreted = settings.engine == "cuda" and device.type == "cpu"  # Triton's interpreter has no bf16
        suits = _has_bf16_unit(device) and not interpreted
        bf16 = suits if settings.precision == "auto" else settings.precision == "bf16"
        return cls(device, torch.bfloat16 if bf16 else torch.float32, settings.engine)

    def current(self) -> AbstractContextManager[Any]:
        """Make this the current device, which is where Triton launches its kernels."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def __str__(self) -> str:
        return f"{self.device}, {self.precision}"


def detect_profile(settings: Mapping[str, Any]) -> str:
    """Name the profile for this machine: `cpu`, `gpu`, `node` or `cluster`.

    `settings` is the raw config, whose `hardware` table may ask for a device.
    """
    hardware = settings.get("hardware")
    wanted = HardwareSettings.parse(hardware) if isinstance(hardware, Mapping) else HardwareSettings()
    if _device(wanted.device).type == "cpu":
        return "cpu"
    ranks, on_this_node = rank_counts()
    return "gpu" if ranks == 1 else "node" if ranks == on_this_node else "cluster"


def rank_counts() -> tuple[int, int]:
    """Count how many processes torchrun started in all, and on this node."""
    return int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def upload(values: Any, device: torch.device) -> Tensor:
    """Copy a list, an array or a tensor to the device. It is pinned, so the host need not wait for a GPU."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _device(name: str) -> torch.device:
    if name != "cpu" and not torch.cuda.is_available():
        _refuse_unusable_card()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device '{device}': torch sees {torch.cuda.device_count()} GPUs. "
            "Use --set hardware.device=auto, and no more ranks a node than it has GPUs."
        )
    return device


def _refuse_unusable_card() -> None:
    """Stop where the driver reports a card that torch cannot use, since the run would crawl on the CPU."""
    # This count comes from the driver's management library, which works whatever CUDA torch was built for.
    if max(torch.cuda.device_count(), torch.cuda._device_count_nvml()) < 1:
        return
    if torch.version.cuda is None:
        cause, fix = "it was built without CUDA", "Install a build of torch for CUDA"
    else:
        cause = f"it was built for CUDA {torch.version.cuda}, which this driver does not start"
        fix = (
            "Install a newer NVIDIA driver, or a build of torch for the CUDA version that `nvidia-smi` shows"
        )
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:
            cause += f" ({first_line(error).partition('. ')[0]})"
    raise InputError(
        f"This machine has a GPU, and torch {torch.__version__} cannot use it: {cause}. {fix}. To run on the "
        "CPU all the same, add --set hardware.device=cpu."
    )


def _has_bf16_unit(device: torch.device) -> bool:
    """Tell whether the device multiplies bf16 in hardware. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))
