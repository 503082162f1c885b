"""A decoding step's attention over the KV cache, in plain torch or by the kernel in attention.c."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tersely.hardware.c_kernels import build_kernel
from tersely.inference.builtin.cpu.kv_cache import BLOCK, KVCache, Row
from tersely.models.shape import ModelShape

Kernel = Callable[..., None]

_SOURCE = Path(__file__).with_suffix(".c")


class PlainAttention:
    """One decoding step's attention in plain torch, for any device. A sequence may have only one row.

    A call caches each row's key and value, and attends over the row's sequence. Each block is attended on its
    own, in one batched matmul, and a sequence's blocks are then merged by their log-sum-exp. So sequences of
    any lengths share a batch, with no padding except the unfilled end of a last block.
    """

    def __init__(self, cache: KVCache, rows: Sequence[Row], heads: int) -> None:
        self._cache, self._slots = cache, cache.reserve_rows(rows)
        readers: dict[int, list[int]] = {}
        for index, row in enumerate(rows):
            for block in row.sequence.block_table:
                readers.setdefault(block, []).append(index)
        # A matmul pads each block to the most readers, so blocks with about as many go together.
        alike: dict[int, dict[int, list[int]]] = {}
        for block, own in readers.items():
            alike.setdefault(len(own).bit_length() // 2, {})[block] = own
        self._readers = [_BlockReader(cache, blocks, heads) for blocks in alike.values()]
        table = _pieces_by_target(np.concatenate([reader.targets for reader in self._readers]))
        pieces = torch.from_numpy(table).to(cache.values.device)
        # Padding repeats a piece of its own row at weight 0, since an unused block's piece may be NaN.
        self._pieces, self._absent = pieces.where(pieces >= 0, pieces[:, :1]), pieces < 0

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._cache.write(layer, *self._slots, keys, values)
        by_head = queries.flatten(0, 1)
        mixed, log_sums = zip(*(reader.attend(layer, by_head) for reader in self._readers), strict=True)
        shares = torch.cat(log_sums).take(self._pieces).masked_fill_(self._absent, -torch.inf).softmax(-1)
        merged = F.embedding_bag(self._pieces, torch.cat(mixed), per_sample_weights=shares, mode="sum")
        return merged.view(queries.shape)


class _BlockReader:
    """Attends over some blocks of the cache. `readers` maps each block to the rows that read it.

    A piece is the result of one query head on one block. `targets` holds the row and head of each piece as
    one index, or -1 for padding.
    """

    def __init__(self, cache: KVCache, readers: Mapping[int, Sequence[int]], heads: int) -> None:
        self._cache = cache
        device, kv_heads = cache.values.device, cache.values.shape[2]
        first, end = min(readers), max(readers) + 1
        # Reading a few unused blocks in between costs less than gathering the used ones.
        dense = 2 * len(readers) > end - first
        blocks = list(range(first, end) if dense else readers)
        self._blocks = slice(first, end) if dense else torch.tensor(blocks, device=device)
        width = max(map(len, readers.values()))
        rows = np.array([[*readers.get(block, ()), *[-1] * width][:width] for block in blocks])

        # Pieces are laid out [block, kv head, reader, query head within the kv head].
        head = np.arange(heads).reshape(1, kv_heads, 1, -1)
        reader = rows[:, None, :, None]
        self.targets: NDArray[np.int64] = np.where(reader < 0, -1, reader * heads + head).ravel()
        self._queries = torch.from_numpy(self.targets.clip(min=0)).to(device)
        unfilled = np.arange(BLOCK) >= np.repeat(cache.filled[blocks], kv_heads)[:, None, None]
        self._mask = torch.from_numpy(np.where(unfilled, -np.inf, 0).astype(np.float32)).to(device)

    def attend(self, layer: int, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Give each piece's mixed values and the log-sum-exp of its scores."""
        keys = self._cache.keys[layer].mT[self._blocks].flatten(0, 1)
        values = self._cache.values[layer][self._blocks].flatten(0, 1)
        head_size = values.shape[-1]
        queries = queries.index_select(0, self._queries).view(len(keys), -1, head_size)
        scores = torch.baddbmm(self._mask, queries, keys, alpha=head_size**-0.5)
        weights = scores.softmax(-1)
        log_sum = scores.amax(-1) - weights.amax(-1).log_()  # spares a second exponential
        return torch.bmm(weights, values).flatten(0, 1), log_sum.flatten()


def _pieces_by_target(targets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Invert `targets`: row t lists the pieces whose target is t, padded with -1."""
    pieces = np.argsort(targets, kind="stable")[np.count_nonzero(targets < 0) :]
    counts = np.bincount(targets[pieces])
    table = np.full((len(counts), counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = pieces
    return table


class KernelAttention:
    """One decoding step's attention on a CPU, by the kernel in attention.c.

    A call caches each row's key and value, and attends over the sequence up to that row. A sequence may have
    several rows, which drafting needs.
    """

    def __init__(self, kernel: Kernel, cache: KVCache, rows: Sequence[Row]) -> None:
        self._kernel = kernel
        tables = [row.sequence.block_table for row in rows]
        columns = (
            accumulate(map(len, tables), initial=0),
            chain.from_iterable(tables),
            (len(row.sequence.prompt.ids) for row in rows),
            (row.length for row in rows),
        )
        self._arrays = [np.fromiter(column, np.int32) for column in columns]  # the kernel holds only pointers
        addresses = (array.ctypes.data for array in self._arrays)
        layer_size = cache.values.stride(0)
        self._cache = _Cache(cache.keys.data_ptr(), cache.values.data_ptr(), *addresses, layer_size)

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        heads, mixed = torch.cat([queries, keys, values], dim=1), queries.new_empty(queries.shape)
        cache, scale, threads = ctypes.byref(self._cache), queries.shape[-1] ** -0.5, torch.get_num_threads()
        self._kernel(heads.data_ptr(), mixed.data_ptr(), cache, layer, len(queries), scale, threads)
        return mixed


class _Cache(ctypes.Structure):
    """The KV cache and the block tables, laid out as attention.c reads them."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("keys", "values", "starts", "blocks", "prompts", "lengths")),
        ("layer_size", ctypes.c_int64),
    )


def load_kernel(shape: ModelShape, dtype: torch.dtype) -> Kernel | None:
    """Load the C kernel for a KV cache of `dtype`, or return None where it cannot be built."""
    if shape.head_size % 4:
        return None
    sizes = {"HEAD": shape.head_size, "KV_HEADS": shape.kv_heads, "GROUP": shape.heads // shape.kv_heads}
    if (library := build_kernel(_SOURCE, **sizes, BLOCK=BLOCK, BF16=dtype == torch.bfloat16)) is None:
        return None
    pointer, number = ctypes.c_void_p, ctypes.c_int
    library.attend.argtypes = [pointer, pointer, pointer, number, number, ctypes.c_float, number]
    library.attend.restype = None
    return library.attend
