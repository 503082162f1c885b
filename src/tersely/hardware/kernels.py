"""What the Triton kernels of the sampler and the learner share."""

from collections.abc import Callable
from typing import Any

import triton


def kernel(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a Triton kernel that is not compiled again for other values of the `varying` arguments.

    One binary then serves every batch size and layer, so the start-up check runs the same code as training.
    """
    decorator: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=varying)
    return decorator


def tile(columns: int, entries: int = 2048) -> tuple[int, int]:
    """Choose the rows and columns of one program's tile: whole rows, and about `entries` in all."""
    padded: int = triton.next_power_of_2(columns)
    return max(1, entries // padded), padded
