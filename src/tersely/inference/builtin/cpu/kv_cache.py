"""The plain path's KV cache, and what one decoding step reads and writes in it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tersely.inference.builtin.block_manager import Running
from tersely.models.shape import ModelShape

BLOCK = 32  # tokens


class Row(NamedTuple):
    """One token that a decoding step runs. `length` counts its response's tokens, this one included."""

    sequence: Running
    token: int
    length: int

    @property
    def position(self) -> int:
        return len(self.sequence.prompt.ids) + self.length - 1


class KVCache:
    """The paged KV cache of the plain path.

    `keys` and `values` are [layer, block, kv head, BLOCK, head size]. `filled` counts a block's tokens.
    """

    def __init__(self, model: ModelShape, blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        shape = (2, model.layers, blocks, model.kv_heads, BLOCK, model.head_size)
        self._memory = torch.empty(shape, dtype=dtype, device=device)
        # Keys are stored transposed, which makes the CPU's small matmuls three times faster.
        self.keys = self._memory[0].view(*shape[1:-2], model.head_size, BLOCK).mT
        self.values = self._memory[1]
        self.filled = np.zeros(blocks, np.int32)

    def reserve(self, blocks: Tensor, offsets: Tensor) -> None:
        """Note that these places are about to be written. A block's places come in rising order."""
        indices, places = blocks.cpu().numpy(), offsets.cpu().numpy()
        if len(new := indices[places == 0]):
            self._memory[:, :, new] = 0  # a stale NaN would survive the attention's mask
            self.filled[new] = 0
        np.maximum.at(self.filled, indices, places + 1)

    def reserve_rows(self, rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
        """Reserve the place of each row's token, and return its block and its offset."""
        slots = [(row.sequence.blocks[(row.length - 1) // BLOCK], (row.length - 1) % BLOCK) for row in rows]
        blocks, offsets = torch.tensor(slots, device=self._memory.device).T
        self.reserve(blocks, offsets)
        return blocks, offsets

    def read(self, layer: int, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        return self.keys[layer][blocks, :, offsets], self.values[layer][blocks, :, offsets]

    def write(self, layer: int, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> None:
        self.keys[layer][blocks, :, offsets] = keys.to(self._memory.dtype)
        self.values[layer][blocks, :, offsets] = values.to(self._memory.dtype)
