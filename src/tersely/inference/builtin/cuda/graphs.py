"""Capturing a decoding step as a CUDA graph, so that it costs the host one launch in place of hundreds."""

from collections.abc import Callable
from typing import Any

import torch
from triton import next_power_of_2

Step = Callable[[], None]


def padded_rows(count: int) -> int:
    """Round a batch up to a size that has a graph. Beyond 32 rows, at most a fifth of it is idle."""
    unit = max(8, int(next_power_of_2(count)) // 8)
    return -(-count // unit) * unit


class GraphRecorder:
    """Captures CUDA graphs in one memory pool, which is safe since none leaves a result there."""

    def __init__(self, device: torch.device) -> None:
        self._pool: Any = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def capture(self, step: Step) -> Step:
        """Return what repeats `step` on the same buffers. On a CPU that is `step` itself."""
        if self._stream is None:
            return step
        step()  # kernels cannot be compiled or loaded during a capture
        graph = torch.cuda.CUDAGraph()
        # With `overlap`, the learner's thread uses the device meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            step()
        self._pool = graph.pool()
        return graph.replay
