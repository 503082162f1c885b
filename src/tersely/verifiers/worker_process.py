"""The program of a worker: it loads one verifier, and answers requests until its input ends."""

import faulthandler
import os
import pickle
import sys
from typing import Any

from tersely.core.errors import first_line
from tersely.plugins.user_code import import_source
from tersely.verifiers.workers import verify_here

_GRACE_SECONDS = 5.0


def serve() -> None:
    # The verifier may print or read, which must not touch the two pipes.
    requests, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    def answer(value: Any) -> None:
        pickle.dump(value, answers)
        answers.flush()

    try:
        sys.path[:], files, pickled = pickle.loads(pickle.load(requests))
        for path, content in files.items():
            import_source(path, content)
        verifier = pickle.loads(pickled)
    except Exception as error:
        answer(first_line(error))
        return
    answer(None)
    while requests.peek(1):
        reply, problem = pickle.loads(pickle.load(requests))
        # If the trainer is killed, nothing else would end a verifier that hangs.
        faulthandler.dump_traceback_later(verifier.timeout + _GRACE_SECONDS, exit=True, file=nowhere)
        answer(verify_here(verifier, reply, problem))
        faulthandler.cancel_dump_traceback_later()
