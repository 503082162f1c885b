"""A device's memory, and the progress meter that reports on it.

The functions here measure memory, give it back, and recognise that it has run out. `metered` shows the
progress of a long step: the finished responses, the tokens a second, and the memory in use.
"""

import ctypes
import logging
import math
import os
import platform
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from time import monotonic

import psutil
import torch

from tersely.core.progress import console, progress_task
from tersely.hardware.device import rank_counts
from tersely.hardware.settings import GB

# What a GPU needs beside its KV cache while it samples: a prefill's activations, the logits and the graphs.
_WORKSPACE_GB, _WORKSPACE_SHARE = 2.0, 0.1
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED")
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_WORTH_RELEASING = 0.3  # of main memory; a smaller process would only pay to fault its pages in again
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.5, 30.0

log = logging.getLogger(__name__)

Count = Callable[[int, int], None]  # takes the responses and the tokens that were just finished


def available_gb(device: torch.device) -> float:
    """Return the GB that one rank can still allocate. On a CPU, that is its share of all main memory."""
    if device.type != "cuda":
        return psutil.virtual_memory().total / GB / rank_counts()[1]
    release_memory(device)
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device) - torch.cuda.memory_reserved(device)
    return float(min(free, allowed)) / GB


def room_for_cache(device: torch.device) -> float:
    """Return the bytes that a KV cache can take now. A CPU has no limit, since unused pages cost nothing."""
    if device.type != "cuda":
        return math.inf
    free = available_gb(device)
    return (free - min(free / 2, max(_WORKSPACE_GB, _WORKSPACE_SHARE * free))) * GB


def keep_freed_memory(device: torch.device) -> None:
    """Have glibc keep large blocks until `release_memory`, for the rest of the process.

    By default it hands them back to the kernel at once, and every micro-batch pays to fault them in again.
    """
    if device.type == "cpu" and _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)


def release_memory(device: torch.device) -> None:
    """Hand the allocator's unused blocks back to the driver or the kernel.

    Left in the allocator, one phase's blocks would be carved up for tensors that outlive the next. The phase
    after that would then find no piece large enough, and take its memory on top.
    """
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
    elif _GLIBC and in_use_gb() > _WORTH_RELEASING * available_gb(device):
        _GLIBC.malloc_trim(0)


def in_use_gb() -> float:
    """Return the GB that this process holds: on its GPUs if it uses any, and otherwise in main memory."""
    if torch.cuda.is_initialized():
        return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count()))) / GB
    return psutil.Process().memory_info().rss / GB


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that memory ran out. cuBLAS, Triton and the CPU say so only in words."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


@contextmanager
def metered(phase: str, responses: int) -> Iterator[Count]:
    """Show the progress of a `phase` that has so many `responses`, and yield the function that counts it.

    Any thread may call that function. A terminal shows a bar, and a log gets a line now and then. Under
    torchrun, only rank 0 reports, on its own share.
    """
    if os.environ.get("RANK", "0") != "0":
        yield lambda *_: None
        return
    pause = _SECONDS_BETWEEN_FRAMES if console.is_terminal else _SECONDS_BETWEEN_LINES
    lock, finished, tokens = Lock(), 0, 0
    start = shown = monotonic()

    def count(more_responses: int, more_tokens: int) -> None:
        nonlocal finished, tokens, shown
        with lock:
            finished, tokens = finished + more_responses, tokens + more_tokens
            if (now := monotonic()) - shown < pause:
                return
            shown, figures = now, f"responses, {tokens / (now - start):,.0f} tokens/s, {in_use_gb():.1f} GB"
            update(completed=finished, figures=figures)
            if not console.is_terminal:
                log.info(f"{phase}: {finished:,}/{responses:,} {figures}")

    with progress_task(phase, responses) as update:
        yield count
