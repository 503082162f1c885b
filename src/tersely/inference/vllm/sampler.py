"""Sampling from vLLM servers, and the probe that checks that they hold the learner's present weights."""

import logging
import math
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean
from typing import Any, TypeVar

from torch import Tensor

from tersely.core.errors import InputError, ServiceError
from tersely.core.values import Example
from tersely.hardware.memory import metered
from tersely.inference.http import RequestError
from tersely.inference.sampler import Completion, OnDone, Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.inference.vllm.server import Server
from tersely.inference.vllm.weight_sync import TAG, WeightSync
from tersely.learner.learner import Trainable
from tersely.models.chat_format import ChatFormat

log = logging.getLogger(__name__)

T = TypeVar("T")

_RECOVERIES = 3  # the attempts that a failing server gets
# The probe's prompt is long enough to fill a block of the prefix cache, so that a stale cache shows too.
_PROMPT = "Tom has 12 apples and buys 30 more. Then he gives a third of them away. How many are left? " * 6
_PROBE_TOKENS = 24
_NOTICEABLE = 1e-3  # a smaller change in the log-probs may be lost in the server's rounding


class VllmSampler:
    """Samples from vLLM servers, and keeps a response only if its server had the current weights throughout.

    `weight_sync` brings the weights to the servers, first when the sampler is made. With a `learner`, each
    sync is checked by a `Probe` at `temperature`, which must be the one that the learner scores at.

    Raises:
        InputError: A server refuses a request.
        ServiceError: A server keeps failing, or fails the probe.
    """

    def __init__(
        self,
        servers: Sequence[Server],
        settings: SamplerSettings,
        chat: ChatFormat,
        weight_sync: WeightSync,
        learner: Trainable | None = None,
        temperature: float = 1.0,
    ) -> None:
        self._settings = settings
        self._chat = chat
        self._weight_sync = weight_sync
        self._temperature = temperature
        self._servers = servers
        self._probes = {s: Probe(s.url, learner, settings.probe_tolerance) for s in self._servers if learner}
        self._tag = ""
        self.load_weights({})

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Publish the learner's weights, and deliver them to every server. The sync reads them itself."""
        before, self._tag = self._tag, f"{TAG}{uuid.uuid4().hex[:12]}"
        self._weight_sync.publish(self._tag)
        for server in self._servers:
            if sample := self._with_recovery(server, partial(self._deliver, server, before)):
                self._probes[server].check_new(sample)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        def done(sequences: list[Completion]) -> None:
            counted(len(sequences), sum(len(sequence.token_ids) for sequence in sequences))
            on_done(sequences)

        def work(place: int) -> list[list[Completion]]:
            server, share = self._servers[place], requests[place :: len(self._servers)]
            return self._with_recovery(server, partial(self._sample, server, share, sampling, done))

        count = len(self._servers)
        with metered("Sampling", sum(request.samples for request in requests)) as counted:
            shares = _in_threads(work, range(count), count)
        return [shares[index % count][index // count] for index in range(len(requests))]

    def _sample(
        self, server: Server, requests: Sequence[Request], sampling: Sampling, on_done: OnDone
    ) -> list[list[Completion]]:
        def complete(request: Request) -> list[Completion]:
            sequences = server.complete(request, sampling, self._chat)
            if server.version() != self._tag:
                raise RequestError("its weights changed while it sampled")
            on_done(sequences)
            return sequences

        if server.version() != self._tag:
            log.warning("The server at %s has lost the current weights, and gets them again.", server.url)
            if sample := self._deliver(server, None):
                self._probes[server].check_again(sample)
        group_size = min((request.samples for request in requests), default=1)
        return _in_threads(complete, requests, math.ceil(self._settings.rows / group_size))

    def _deliver(self, server: Server, expected: str | None) -> Completion | None:
        """Give a server the published weights, and return its sample for the probe, if there is one.

        A server whose weights lack the `expected` tag has restarted or served another client, so it is
        treated as new.
        """
        fresh = server.version() != expected
        self._weight_sync.deliver(server, fresh=fresh)
        server.reset_cache()
        server.set_version(self._tag)
        if not self._probes:
            return None
        room = (self._chat.context_length or math.inf) - _PROBE_TOKENS
        request = Request(self._chat.encode(_PROMPT)[: int(min(room, 160))], 1, _PROBE_TOKENS, seed=0)
        return server.complete(request, Sampling(temperature=self._temperature), self._chat)[0]

    def _with_recovery(self, server: Server, work: Callable[[], T]) -> T:
        """Run `work`. If the server fails, wait for it to come back and try again, a few times."""
        for _ in range(_RECOVERIES):
            try:
                return work()
            except RequestError as error:
                if error.status in (400, 401, 403, 422):
                    raise InputError(
                        f"The server at {server.url} refuses a request ({error}). Start it with `tersely "
                        "serve`, with room for this run's tokens and LoRA rank."
                    ) from error
                log.warning("The server at %s failed (%s). Waiting for it.", server.url, error)
                server.wait_until_up(failure := error)
        raise ServiceError(
            f"The server at {server.url} failed {_RECOVERIES} times in a row ({failure}). Check its log, "
            "and that it can read sampler.sync_folder. Then go on with --resume."
        )


class Probe:
    """Checks a server's weights: it samples with a fixed seed, and the learner scores the same tokens.

    They must agree within the tolerance. A small update hides below that, so the server's log-probs must also
    move from one sync to the next if the learner's did.
    """

    def __init__(self, url: str, learner: Trainable, tolerance: float) -> None:
        self._url = url
        self._learner = learner
        self._tolerance = tolerance
        self._sample: Completion | None = None  # the server's sample after the last sync
        self._scores: list[float] = []  # the learner's log-probs of that sample at that time

    def check_new(self, sample: Completion) -> None:
        """Check a server's sample after a sync against the learner's present weights."""
        last = self._sample
        samples = [sample, last] if last else [sample]
        scores = self._learner.log_probs([Example(s.request.prompt_ids, tuple(s.token_ids)) for s in samples])
        self._require_close(sample.log_probs, scores[0].tolist())
        if last and last.token_ids == sample.token_ids:
            moved = _distance(scores[1].tolist(), self._scores)
            if moved > _NOTICEABLE and _distance(sample.log_probs, last.log_probs) < moved / 10:
                raise ServiceError(
                    f"The server at {self._url} still samples from the old weights after a sync. Restart it "
                    "with `tersely serve`, then go on with --resume."
                )
        self._sample, self._scores = sample, scores[0].tolist()

    def check_again(self, sample: Completion) -> None:
        """Check a restarted server against the learner's last scores, as the learner may be busy now."""
        assert self._sample
        pairs = enumerate(zip(sample.token_ids, self._sample.token_ids, strict=False))
        shared = next((index for index, (one, other) in pairs if one != other), _PROBE_TOKENS)
        self._require_close(sample.log_probs[:shared], self._scores[:shared])

    def _require_close(self, served: list[float], learnt: list[float]) -> None:
        gap = _distance(served, learnt) if served else float("inf")
        if not gap <= self._tolerance:
            raise ServiceError(
                f"The server at {self._url} is {gap:.3g} a token from the learner's log-probs, above "
                "sampler.probe_tolerance. It runs other weights, or reports raw log-probs. Start it with "
                "`tersely serve` on the same model."
            )


def _distance(first: list[float], second: list[float]) -> float:
    """Return the mean absolute difference between two lists of log-probs."""
    return fmean(abs(one - other) for one, other in zip(first, second, strict=False))


def _in_threads(work: Callable[[Any], T], items: Iterable[Any], threads: int) -> list[T]:
    """Map `work` over the items in threads. On a failure or an interrupt, it does not wait for the rest."""
    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
