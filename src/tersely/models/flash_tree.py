"""Attention over a whole prefix tree in one variable-length flash-attention call."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from tersely.hardware.device import upload
from tersely.models.prefix_tree import Ids, PrefixTree

_OPTIONS: dict[str, Any] = {"window_size": (-1, 0)}  # this window means causal attention
if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 takes grouped heads without it
    _OPTIONS["enable_gqa"] = True


def has_flash_attention(queries: Tensor) -> bool:
    return not queries.is_cpu and queries.dtype != torch.float32


class FlashTree(PrefixTree):
    """A prefix tree that attends in one flash-attention call.

    Each branch is one sequence of the call, with its own nodes as queries and its whole path as keys.

    Flash attention aligns its causal mask to the last key, which is just what a branch needs. Where there is
    no flash attention, as in fp32, it attends branch by branch.
    """

    def __init__(self, sequences: Sequence[Ids], device: torch.device, cached: Sequence[int] = ()) -> None:
        super().__init__(sequences, device, cached)
        sizes = np.array([[0, *self._branch_sizes], [0, *self._context_sizes]])
        starts_q, starts_k = (upload(row.cumsum(dtype=np.int32), device) for row in sizes)
        # These are upper bounds. At 1, flash attention would take its decoding path, which has no backward.
        longest_q, longest_k = (max(2, int(row.max())) for row in sizes)
        self._layout = starts_q, starts_k, longest_q, longest_k

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not has_flash_attention(queries):
            return super().attend(queries, keys, values)
        # Indexing adds up a shared prefix's gradients in a fixed order, where index_select uses atomics.
        keys, values = keys[self._contexts], values[self._contexts]
        mixed = varlen_attn(queries.contiguous(), keys, values, *self._layout, **_OPTIONS)
        assert isinstance(mixed, Tensor)
        return mixed
