"""The sampler as rank 0 sees it, which divides the requests among the ranks."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from tersely.hardware.ranks import Ranks, RankState, in_order
from tersely.inference.build import build_sampler
from tersely.inference.sampler import Completion, OnDone, Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat


class MultiRankSampler:
    """Runs a built-in sampler on every rank. A response depends on its seed, and not on its rank."""

    def __init__(self, ranks: Ranks, chat: ChatFormat, settings: SamplerSettings, cuda_path: bool) -> None:
        self._ranks = ranks
        ranks.all(_open_sampler, chat, settings, cuda_path)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        shares = [range(rank, len(requests), self._ranks.count) for rank in range(self._ranks.count)]
        found = self._ranks.each(_generate, [([requests[i] for i in share], sampling) for share in shares])
        completions = in_order(shares, found)
        for request, sequences in zip(requests, completions, strict=True):
            for sequence in sequences:
                sequence.request = request  # it came back from its rank as a copy
            on_done(sequences)
        return completions

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Have each rank gather the weights from the learner's shards."""
        self._ranks.all(_refresh_sampler)


# The rest runs on every rank.


def _open_sampler(state: RankState, chat: ChatFormat, settings: SamplerSettings, cuda_path: bool) -> None:
    model, hardware = state.learner.model, state.hardware
    state.sampler = build_sampler(model, chat, settings, hardware, sharded=True, cuda_path=cuda_path)


def _refresh_sampler(state: RankState) -> None:
    state.sampler.load_weights(state.learner.weights())


def _generate(state: RankState, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
    completions: list[list[Completion]] = state.sampler.generate(requests, sampling)
    return completions
