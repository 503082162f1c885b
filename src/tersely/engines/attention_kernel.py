"""A compiled step of attention for the CPU. It is built on the spot where there is a C compiler."""

import ctypes
import logging
import os
import subprocess
import tempfile
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tersely.engines.decoder import Decoder
from tersely.engines.pages import PAGE, Pages

log = logging.getLogger(__name__)

Kernel = Callable[..., None]

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ["-O3", "-march=native", "-ffp-contract=fast", "-fno-strict-aliasing", "-fopenmp", "-fPIC"]


class _Pool(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("keys", "values", "starts", "pages", "filled")),
        ("layer_size", ctypes.c_int64),
    )


class KernelAttention:
    """Attention for one new token a row. Row i owns pages as `rows[i]` and reads those of `prompts[i]`."""

    def __init__(
        self,
        kernel: Kernel,
        prompt_pages: Pages,
        response_pages: Pages,
        prompts: Sequence[Hashable],
        rows: Sequence[Hashable],
    ) -> None:
        self._kernel = kernel
        self._response_pages = response_pages
        self._slots = response_pages.extend(rows)
        self._tables: list[object] = []  # keeps alive what the pools point to
        self._pools = (_Pool * 2)(self._pool(prompt_pages, prompts), self._pool(response_pages, rows))

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._response_pages.write(layer, self._slots, keys, values)
        queries = queries.contiguous()
        mixed, scale = torch.empty_like(queries), queries.shape[-1] ** -0.5
        threads = torch.get_num_threads()
        self._kernel(queries.data_ptr(), mixed.data_ptr(), self._pools, layer, len(queries), scale, threads)
        return mixed

    def _pool(self, pages: Pages, owners: Sequence[Hashable]) -> _Pool:
        lists = [pages.of(owner) for owner in owners]
        columns = accumulate(map(len, lists), initial=0), chain.from_iterable(lists), pages.filled
        tables = [np.fromiter(column, np.int32) for column in columns]
        self._tables += tables
        addresses = (table.ctypes.data for table in tables)
        return _Pool(pages.keys.data_ptr(), pages.values.data_ptr(), *addresses, pages.values.stride(0))


def load_kernel(decoder: Decoder, dtype: torch.dtype) -> Kernel | None:
    """For pages of `dtype`. None where it cannot be built."""
    if decoder.head_size % 4:
        return None
    group = decoder.heads // decoder.kv_heads
    bf16 = int(dtype == torch.bfloat16)
    return _build(HEAD=decoder.head_size, KV_HEADS=decoder.kv_heads, GROUP=group, PAGE=PAGE, BF16=bf16)


@cache
def _build(**constants: int) -> Kernel | None:
    """Takes about a second. It is linked to no OpenMP library, so that it runs on torch's own threads."""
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
            log.debug("The attention kernel did not build, so the plain path runs: %s", error)
            return None
    pointer, number = ctypes.c_void_p, ctypes.c_int
    kernel.argtypes, kernel.restype = (
        [pointer, pointer, pointer, number, number, ctypes.c_float, number],
        None,
    )
    return kernel
