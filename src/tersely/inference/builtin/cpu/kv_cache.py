"""The plain path's KV cache, and what one decoding step reads and writes in it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.cpu.decoder import Decoder

BLOCK = 32  # tokens


class KVCache:
    """The paged KV cache of the plain path.

    `keys` and `values` are [layer, block, kv head, BLOCK, head size]. `filled` counts a block's tokens.
    """

    def __init__(self, decoder: Decoder, blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        shape = (2, decoder.layer_count, blocks, decoder.kv_heads, BLOCK, decoder.head_size)
        self._memory = torch.empty(shape, dtype=dtype, device=device)
        # Keys are stored transposed, which makes the CPU's small matmuls three times faster.
        self.keys = self._memory[0].view(*shape[1:-2], decoder.head_size, BLOCK).mT
        self.values = self._memory[1]
        self.filled = np.zeros(blocks, np.int32)

    def reserve(self, blocks: Tensor, offsets: Tensor) -> None:
        """Note that these places are about to be written. A block's places come in rising order."""
        indices, places = blocks.cpu().numpy(), offsets.cpu().numpy()
        if len(new := indices[places == 0]):
            self._memory[:, :, new] = 0  # a stale NaN would survive the attention's mask
            self.filled[new] = 0
        np.maximum.at(self.filled, indices, places + 1)

    def reserve_latest(self, sequences: Sequence[Running]) -> tuple[Tensor, Tensor]:
        """Reserve the place of each sequence's latest token, and return its block and its offset."""
        places = (divmod(len(sequence.completion.token_ids) - 1, BLOCK) for sequence in sequences)
        slots = [(s.blocks[index], offset) for s, (index, offset) in zip(sequences, places, strict=True)]
        blocks, offsets = torch.tensor(slots, device=self._memory.device).T
        self.reserve(blocks, offsets)
        return blocks, offsets

    def write(self, layer: int, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> None:
        self.keys[layer][blocks, :, offsets] = keys.to(self._memory.dtype)
        self.values[layer][blocks, :, offsets] = values.to(self._memory.dtype)
