"""Ending a job in which a rank has frozen or vanished. A collective would wait for it for good."""

import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch.distributed import Store


@contextmanager
def heartbeat(store: Store, rank: int, watched: Sequence[int], timeout: float) -> Iterator[None]:
    stopped = threading.Event()
    heard = dict.fromkeys(watched, (0, time.monotonic()))

    def listen() -> None:
        while not stopped.wait(min(timeout / 10, 2)):
            try:
                store.add(f"beat/{rank}", 1)
                for other, (count, _) in heard.items():
                    if (now := store.add(f"beat/{other}", 0)) != count:
                        heard[other] = now, time.monotonic()
            except RuntimeError:  # the store's node is gone, which the silence will show
                continue

    def judge() -> None:  # apart from listening, which blocks if the store's node freezes
        while not stopped.wait(min(timeout / 10, 2)):
            for other, (_, last) in heard.items():
                if time.monotonic() - last > timeout:
                    print(
                        f"Error: rank {rank} has not heard from rank {other} for {timeout:g} s. Check that "
                        "rank's node, then go on with --resume.",
                        file=sys.stderr,
                        flush=True,
                    )
                    os._exit(1)  # the main thread is stuck where no exception can reach it

    threads = [threading.Thread(target=work, daemon=True) for work in (listen, judge)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stopped.set()
        for thread in threads:
            thread.join(5)
