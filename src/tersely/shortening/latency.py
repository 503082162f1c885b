"""Timing single requests, as a user who waits for one would meet them."""

import time

from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.stored import LATENCY, StoredEvaluation
from tersely.inference.sampler import Request
from tersely.rollout.policy import TokenPolicy
from tersely.storage.files import write_record
from tersely.verdict.savings import percentiles


def measure_latency(evaluator: Evaluator, policy: TokenPolicy, stored: StoredEvaluation) -> None:
    """Time a response of the median length and one of the 95th percentile, each alone on the device.

    Each is sampled again from its seed. If rounding ends it early, its time is scaled to that length.
    """
    lengths = [rows[0]["tokens"] for rows in stored.groups()]
    seconds = []
    for wanted in percentiles(stored):
        place = min(
            range(len(lengths)), key=lambda index: (lengths[index] < wanted, abs(lengths[index] - wanted))
        )
        problem = evaluator.problems[place]
        request = Request(
            policy.chat.prompt(problem.messages, problem.tools).token_ids, 1, wanted, evaluator.seed_of(place)
        )
        start = time.perf_counter()
        ((completion,),) = policy.sampler.generate([request], evaluator.config.eval)
        seconds.append((time.perf_counter() - start) * wanted / len(completion.token_ids))
    write_record(stored.folder / LATENCY, {"seconds": seconds})
