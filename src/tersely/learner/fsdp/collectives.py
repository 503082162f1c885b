"""FSDP's collectives, counted, so that a rank that ran out of memory can catch up with the others.

The others wait for that rank in some all-gather or reduce-scatter. It replays its passes on a filler, skips
the collectives that it has taken part in, and joins the rest. Then all ranks can start again together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

# torch 2.11 can neither reset FSDP after an error, nor has it the collectives under these names.
CAN_CATCH_UP = hasattr(FSDPModule, "reset_iter_state")


class Collectives:
    """Counts FSDP's collectives, and can skip as many again."""

    def __init__(self) -> None:
        self._made = self._to_skip = 0

    def watch(self, module: Any) -> None:
        if CAN_CATCH_UP:
            module.set_custom_all_gather(_Counted(self, dist.all_gather_single))
            module.set_custom_reduce_scatter(_Counted(self, dist.reduce_scatter_single))

    def restart(self) -> None:
        self._made = self._to_skip = 0

    def rewind(self) -> None:
        """Have the next collectives skipped, as many as were made since the restart."""
        self._to_skip = self._made

    def call(self, collective: Callable[..., Any], output: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._to_skip:
            self._to_skip -= 1
            output.zero_()
            return None
        work = collective(output, *args, **kwargs)
        self._made += 1
        return work


class _Counted:
    """Wraps a collective in the form that FSDP asks of a custom all-gather or reduce-scatter."""

    def __init__(self, collectives: Collectives, collective: Callable[..., Any]) -> None:
        self._collectives, self._collective = collectives, collective

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        return self._collectives.call(self._collective, output_tensor, input_tensor, **options)
