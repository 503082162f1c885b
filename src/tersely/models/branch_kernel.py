"""Attention over a prefix tree's branches in bf16 on a CPU, by the kernel in branch_kernel.c.

Torch's own kernel leaves the bf16 unit mostly idle, and took a fifth of an update.
"""

import ctypes
import math
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tersely.hardware.c_kernels import build_kernel

_SOURCE = Path(__file__).with_suffix(".c")
_TENSORS = (
    *("queries", "keys", "values", "mixed", "log_sums", "mixed_grad", "queries_grad", "context_grads"),
    *("query_starts", "key_starts", "scratch"),
)
_PANEL = 32  # rows, and also the entries of a head that the kernel takes at once


class _Job(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _TENSORS),
        *((name, ctypes.c_int64) for name in ("branches", "shares", "padded_keys", "threads")),
    )


def suits_the_kernel(queries: Tensor, keys: Tensor) -> bool:
    """Tell whether the kernel supports these tensors, and can be built on this machine."""
    fits = queries.is_cpu and queries.dtype == torch.bfloat16 and queries.shape[2] % _PANEL == 0
    return fits and _load(queries, keys) is not None


def attend_branches(
    queries: Tensor, keys: Tensor, values: Tensor, branch_sizes: Sequence[int], context_sizes: Sequence[int]
) -> Tensor:
    """Attend causally within each branch, whose queries belong to the last of its keys."""
    starts = (torch.tensor([0, *accumulate(sizes)]) for sizes in (branch_sizes, context_sizes))
    tensors = (tensor.contiguous() for tensor in (queries, keys, values))
    mixed: Tensor = _Attention.apply(*tensors, *starts)  # type: ignore[no-untyped-call]
    return mixed


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, query_starts: Tensor, key_starts: Tensor
    ) -> Tensor:
        tensors = {
            "queries": queries,
            "keys": keys,
            "values": values,
            "query_starts": query_starts,
            "key_starts": key_starts,
            "mixed": torch.empty_like(queries),
            "log_sums": torch.empty(queries.shape[:2], dtype=torch.float32),
        }
        _run(tensors)
        ctx.names = list(tensors)
        ctx.save_for_backward(*tensors.values())
        return tensors["mixed"]

    @staticmethod
    def backward(ctx: Any, mixed_grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        (tokens, kv_heads, size), queries_grad = tensors["keys"].shape, torch.empty_like(tensors["queries"])
        # Each share adds into a gradient of its own, so that the sums have a fixed order.
        grads = torch.zeros(_shares(tensors), 2, kv_heads, tokens, size, dtype=torch.float32)
        tensors.update(mixed_grad=mixed_grad.contiguous(), queries_grad=queries_grad, context_grads=grads)
        _run(tensors)
        keys_grad, values_grad = (grads.sum(0) if len(grads) > 1 else grads[0]).transpose(1, 2)
        return queries_grad, keys_grad, values_grad, None, None


def _shares(tensors: dict[str, Tensor]) -> int:
    """Count the parts to split a branch's queries into, so that a few branches keep all threads busy."""
    branches, kv_heads = len(tensors["key_starts"]) - 1, tensors["keys"].shape[1]
    return math.ceil(2 * torch.get_num_threads() / (branches * kv_heads))


def _run(tensors: dict[str, Tensor]) -> None:
    queries, key_starts, threads = tensors["queries"], tensors["key_starts"], torch.get_num_threads()
    padded_keys = (int(key_starts.diff().max()) // _PANEL + 2) * _PANEL
    words = 3 * (queries.shape[2] + _PANEL) // 2 * padded_keys
    tensors = tensors | {"scratch": torch.empty(threads, words, dtype=torch.int32)}
    sizes = {"branches": len(key_starts) - 1, "shares": _shares(tensors), "padded_keys": padded_keys}
    job = _Job(**{name: tensor.data_ptr() for name, tensor in tensors.items()}, **sizes, threads=threads)
    library = _load(queries, tensors["keys"])
    assert library
    library.attend(ctypes.byref(job))


def _load(queries: Tensor, keys: Tensor) -> ctypes.CDLL | None:
    (_, heads, size), kv_heads = queries.shape, keys.shape[1]
    return build_kernel(_SOURCE, HEAD=size, KV_HEADS=kv_heads, GROUP=heads // kv_heads)
