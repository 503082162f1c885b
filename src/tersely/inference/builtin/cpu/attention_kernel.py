"""A decoding step's attention on a CPU, by the kernel in attention_kernel.c."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tersely.hardware.c_kernels import build_kernel
from tersely.inference.builtin.cpu.kv_cache import BLOCK, KVCache, Row
from tersely.models.shape import ModelShape

Kernel = Callable[..., None]

_SOURCE = Path(__file__).with_suffix(".c")


class _Cache(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("keys", "values", "starts", "blocks", "prompts", "lengths")),
        ("layer_size", ctypes.c_int64),
    )


class KernelAttention:
    """Caches each row's key and value, and attends over its sequence up to there."""

    def __init__(self, kernel: Kernel, cache: KVCache, rows: Sequence[Row]) -> None:
        self._kernel = kernel
        tables = [row.sequence.block_table for row in rows]
        columns = (
            accumulate(map(len, tables), initial=0),
            chain.from_iterable(tables),
            (len(row.sequence.prompt.ids) for row in rows),
            (row.length for row in rows),
        )
        self._arrays = [np.fromiter(column, np.int32) for column in columns]  # kept alive
        addresses = (array.ctypes.data for array in self._arrays)
        self._cache = _Cache(
            cache.keys.data_ptr(), cache.values.data_ptr(), *addresses, cache.values.stride(0)
        )

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        heads, mixed = torch.cat([queries, keys, values], dim=1), queries.new_empty(queries.shape)
        cache, scale, threads = ctypes.byref(self._cache), queries.shape[-1] ** -0.5, torch.get_num_threads()
        self._kernel(heads.data_ptr(), mixed.data_ptr(), cache, layer, len(queries), scale, threads)
        return mixed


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
