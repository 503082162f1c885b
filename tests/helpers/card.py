"""Where the CUDA path's tests run: on a card, or else on the CPU with stand-ins for what only a card has."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

from tersely.hardware import matmul
from tersely.hardware.device import Hardware
from tersely.inference.builtin.cuda.runner import GraphRecorder
from tersely.models import flash_tree

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if ON_CARD else "cpu")
FP32, BF16 = (Hardware(DEVICE, dtype, "cuda") for dtype in (torch.float32, torch.bfloat16))
FAST = ["llama", "qwen2", "qwen3", "smollm3"]
# A card's exponentials and its order of summation are not the CPU's.
TOLERANCE = 1e-4 if ON_CARD else 1e-5

_WAITING_OPERATORS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "nonzero",
    "_unique2",
    "unique_dim",
    "equal",
}


def stand_in_for_a_card(monkeypatch):
    """Give the CPU bf16 kernels, flash attention, and graphs that replay what they recorded."""
    if ON_CARD:
        return
    dot = interpreter.InterpreterBuilder.create_dot

    def widening_dot(builder, left, right, *rest):
        return dot(builder, *(builder.cast_impl(side, tl.float32) for side in (left, right)), *rest)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", widening_dot)
    _skip_idle_work(monkeypatch)
    monkeypatch.setattr(matmul, "_suits", lambda *_: False)  # a card has none, and no graph records it
    monkeypatch.setattr(interpreter, "_convert_float", _convert_bf16)
    monkeypatch.setattr(flash_tree, "has_flash_attention", lambda _: True)
    monkeypatch.setattr(flash_tree, "varlen_attn", _varlen_attention)
    monkeypatch.setattr(GraphRecorder, "capture", lambda _, step: _record(step, monkeypatch))


def _skip_idle_work(monkeypatch):
    """Spare the interpreter work that changes no result, which is half of its time."""
    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang
    # It computes every overflow check, and then drops it, since only debug mode asserts them.
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    patched = set()

    def call_device_function(function, *args, **kwargs):
        if function.fn.__module__ not in patched:  # it would patch the whole language at every call
            patched.add(function.fn.__module__)
            patch_language(function.fn)
        return function.rewrite()(*args, **kwargs)

    monkeypatch.setattr(interpreter.InterpretedFunction, "__call__", call_device_function)


@contextmanager
def without_waiting(monkeypatch):
    """Fail whatever makes the host wait for the device."""
    if ON_CARD:
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    with monkeypatch.context() as patch, _NoWaiting():
        for name in ("tolist", "cpu", "numpy"):
            patch.setattr(torch.Tensor, name, None)
        yield


class _NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in _WAITING_OPERATORS, f"{operator} waits for the device"
        return operator(*args, **kwargs or {})


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, tree_leaves(result)))
        return result


def _record(step, monkeypatch):
    """As in a CUDA graph, a replay runs no Python of the step's, and keeps every address and number."""
    step()
    recording, launch = _Recording(), interpreter.GridExecutor.__call__

    def record_launch(*args, **kwargs):
        recording.calls.append((launch, args, kwargs, []))

    with monkeypatch.context() as patch, without_waiting(monkeypatch), recording:
        patch.setattr(interpreter.GridExecutor, "__call__", record_launch)
        step()

    def replay():
        for function, args, kwargs, results in recording.calls:
            for old, new in zip(results, tree_leaves(function(*args, **kwargs)), strict=False):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    return replay


def _convert_bf16(values, source, _target, _rounding):
    """The interpreter's own conversion cuts digits off, where a card rounds to nearest."""
    with _disable_current_modes():
        tensor = torch.from_numpy(np.array(values))
        wide = source == tl.bfloat16
        converted = tensor.view(torch.bfloat16).float() if wide else tensor.bfloat16().view(torch.uint16)
        return np.from_dlpack(converted)


def _varlen_attention(queries, keys, values, starts_q, starts_k, longest_q, longest_k, *, window_size, **_):
    """What flash attention documents, with its demands on the arguments."""
    assert (window_size, starts_q.dtype, starts_k.dtype) == ((-1, 0), torch.int32, torch.int32)
    assert queries.dtype == keys.dtype == values.dtype
    pieces = []
    for own, seen in zip(*(pairwise(np.from_dlpack(s)) for s in (starts_q, starts_k)), strict=True):
        q = queries[slice(*own)].transpose(0, 1)
        k, v = (
            t[slice(*seen)].transpose(0, 1).repeat_interleave(len(q) // t.shape[1], 0) for t in (keys, values)
        )
        assert q.shape[1] <= longest_q
        assert k.shape[1] <= longest_k
        mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
        pieces.append(F.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1))
    return torch.cat(pieces)
