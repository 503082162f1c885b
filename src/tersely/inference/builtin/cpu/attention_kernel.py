"""A compiled step of attention for the CPU. It is built on the spot where there is a C compiler."""

import ctypes
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.cpu.decoder import Decoder
from tersely.inference.builtin.cpu.kv_cache import BLOCK, KVCache

log = logging.getLogger(__name__)

Kernel = Callable[..., None]

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp", "-fPIC"]


class _Cache(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("keys", "values", "starts", "blocks", "filled")),
        ("layer_size", ctypes.c_int64),
    )


class KernelAttention:
    """Attends with each sequence's latest token over its blocks."""

    def __init__(self, kernel: Kernel, cache: KVCache, sequences: Sequence[Running]) -> None:
        self._kernel = kernel
        tables = [sequence.block_table for sequence in sequences]
        columns = accumulate(map(len, tables), initial=0), chain.from_iterable(tables)
        self._arrays = [*(np.fromiter(column, np.int32) for column in columns), cache.filled]  # kept alive
        addresses = (array.ctypes.data for array in self._arrays)
        self._cache = _Cache(
            cache.keys.data_ptr(), cache.values.data_ptr(), *addresses, cache.values.stride(0)
        )

    def __call__(self, layer: int, queries: Tensor) -> Tensor:
        queries = queries.contiguous()
        mixed, scale = torch.empty_like(queries), queries.shape[-1] ** -0.5
        cache, threads = ctypes.byref(self._cache), torch.get_num_threads()
        self._kernel(queries.data_ptr(), mixed.data_ptr(), cache, layer, len(queries), scale, threads)
        return mixed


def load_kernel(decoder: Decoder, dtype: torch.dtype) -> Kernel | None:
    """Load the C kernel for a KV cache of `dtype`, or return None where it cannot be built."""
    if decoder.head_size % 4:
        return None
    group = decoder.heads // decoder.kv_heads
    bf16 = int(dtype == torch.bfloat16)
    return _build(HEAD=decoder.head_size, KV_HEADS=decoder.kv_heads, GROUP=group, BLOCK=BLOCK, BF16=bf16)


@cache
def _build(**constants: int) -> Kernel | None:
    """Compile the kernel, in about a second. It links no OpenMP, so it runs on torch's own threads."""
    compiler = os.environ.get("CC", "cc").split()
    defines = [f"-D{name}={value}" for name, value in constants.items()]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            for arguments in (
                [*_FLAGS, *defines, "-c", str(_SOURCE), "-o", "k.o"],
                ["-shared", "k.o", "-o", "k.so"],
            ):
                subprocess.run(
                    [*compiler, *arguments], cwd=folder, check=True, capture_output=True, timeout=60
                )
            kernel = ctypes.CDLL(str(Path(folder, "k.so"))).attend
        except (OSError, subprocess.SubprocessError) as error:
            log.debug("The attention kernel did not build, so torch attends: %s", error)
            return None
    pointer, number = ctypes.c_void_p, ctypes.c_int
    kernel.argtypes, kernel.restype = (
        [pointer, pointer, pointer, number, number, ctypes.c_float, number],
        None,
    )
    return kernel
