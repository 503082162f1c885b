"""The CUDA path's KV cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton.language as tl
from torch import Tensor

from tersely.hardware.device import Hardware
from tersely.hardware.kernels import kernel
from tersely.hardware.memory import release_memory
from tersely.models.shape import ModelShape

BLOCK = 64  # tokens


class KVCache:
    """The paged KV cache of the CUDA path.

    `memory` is [block, layer, key heads then value heads, BLOCK, head size], while sampling lasts.

    A captured graph holds its tensors' addresses for good. So kernels read the cache's address from
    `address`, and the cache can be freed for the learner and made again anywhere. Unfilled places hold
    garbage, NaN included. A slot is a block's number times BLOCK, plus an offset within it.
    """

    memory: Tensor

    def __init__(self, shape: ModelShape, hardware: Hardware) -> None:
        self.layers, self.kv_heads = shape.layers, shape.kv_heads
        self.address = torch.zeros(1, dtype=torch.int64, device=hardware.device)
        self._block = torch.Size((shape.layers, 2 * shape.kv_heads, BLOCK, shape.head_size))
        self.block_bytes = self._block.numel() * hardware.dtype.itemsize
        self._hardware = hardware

    @contextmanager
    def allocated(self, blocks: int) -> Iterator[None]:
        """Hold `blocks` blocks of memory within the context, and give them back afterwards."""
        device = self._hardware.device
        self.memory = torch.empty((blocks, *self._block), dtype=self._hardware.dtype, device=device)
        try:
            self.address.fill_(self.memory.data_ptr())
            yield
        finally:
            del self.memory
            release_memory(device)


@kernel()
def cache_pointer(address: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Load the KV cache's address, and mark it as aligned so that Triton vectorises loads from it."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(like.dtype.element_ty)), 16)
