"""Progress within a long step: the responses that are finished, the tokens a second, and the memory."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from time import monotonic

from tersely.hardware.memory import in_use_gb
from tersely.progress import console, progress_task

log = logging.getLogger(__name__)

Count = Callable[[int, int], None]

_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.5, 30.0


@contextmanager
def metered(phase: str, responses: int) -> Iterator[Count]:
    """Yield the function that counts more finished responses and more tokens, from any thread.

    A terminal shows a bar, and a log gets a line now and then. Under torchrun, rank 0 shows its own share.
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
