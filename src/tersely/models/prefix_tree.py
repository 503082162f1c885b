"""Packing sequences so that a prefix they share is computed once, and attention over such a pack.

One mechanism covers a system prompt common to all problems, a group's prompt, and responses that
start alike. Nothing is padded.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tersely.hardware.device import upload
from tersely.hardware.settings import KEY_COPIES
from tersely.models.branch_kernel import attend_branches, suits_the_kernel

Ids = tuple[int, ...]

_LARGEST_MASK = 1 << 20


class PrefixTree:
    """The tokens of some sequences as one row of nodes, in which a shared prefix occurs only once.

    `paths[i]` lists the nodes of sequence i. A branch is the run of nodes that one sequence added. `tokens`
    and `positions` describe the nodes that the model has to run.

    The first `cached[i]` tokens of sequence i, which must not be all of them, already have keys and values.
    Their nodes are numbered after the others, and are not among the `tokens`.
    """

    def __init__(self, sequences: Sequence[Ids], device: torch.device, cached: Sequence[int] = ()) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        paths: dict[Ids, NDArray[np.int64]] = {}
        cached_lengths, cached_nodes = dict(zip(sequences, cached, strict=False)), 0
        self._branch_sizes = []
        path = np.empty(0, np.int64)
        for before, sequence in pairwise([(), *sorted(set(sequences))]):
            shared = _shared_length(before, sequence)
            start = max(shared, cached_lengths.get(sequence, 0))
            # Cached nodes count down from -1, until it is known how many others there are.
            old = -1 - cached_nodes - np.arange(start - shared)
            new = len(tokens) + np.arange(len(sequence) - start)
            path = paths[sequence] = np.concatenate([path[:shared], old, new])
            cached_nodes += len(old)
            tokens += sequence[start:]
            positions += range(start, len(sequence))
            self._branch_sizes.append(len(new))
        paths = {ids: np.where(own < 0, len(tokens) - 1 - own, own) for ids, own in paths.items()}
        contexts = list(paths.values())

        self.tokens = upload(tokens, device)
        self.positions = upload(positions, device)
        self.paths = [paths[sequence] for sequence in sequences]
        self._context_sizes = [len(context) for context in contexts]
        self._contexts = upload(np.concatenate(contexts), device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend causally from each node over its own path. All tensors are [nodes, heads, head size].

        Cached nodes have keys and values, and no queries.
        """
        keys, values = keys.index_select(0, self._contexts), values.index_select(0, self._contexts)
        if suits_the_kernel(queries, keys):
            return attend_branches(queries, keys, values, self._branch_sizes, self._context_sizes)
        branches = zip(
            queries.split(self._branch_sizes),
            keys.split(self._context_sizes),
            values.split(self._context_sizes),
            strict=True,
        )
        return torch.cat([_attend_branch(*branch) for branch in branches])


def pack(
    sequences: Sequence[Ids], budget: int, *, shared: bool = True, cached: Sequence[int] = ()
) -> Iterator[list[int]]:
    """Split sequences, by index, into packs of at most `budget` nodes to run; a longer sequence goes alone.

    Attention copies the keys and values of each one's whole path, so a pack's sequences also have at most
    `KEY_COPIES` times as many tokens in all. Without `shared`, a pack costs what a padded batch does.
    """
    order = sorted(range(len(sequences)), key=lambda i: sequences[i] if shared else (len(sequences[i]),))
    members: list[int] = []
    size = copies = 0
    for index in order:
        sequence = sequences[index]
        alone = len(sequence) - (cached[index] if cached else 0)
        if shared:
            previous = sequences[members[-1]] if members else ()
            size += min(alone, len(sequence) - _shared_length(previous, sequence))
        else:
            size = len(sequence) * (len(members) + 1)
        copies += len(sequence)
        if members and (size > budget or copies > KEY_COPIES * budget):
            yield members
            members, size, copies = [], alone, len(sequence)
        members.append(index)
    if members:
        yield members


def _shared_length(first: Ids, second: Ids) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _attend_branch(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend causally within one branch, whose queries belong to the last of the keys."""
    own, total = len(queries), len(keys)
    if queries.is_cuda:  # of CUDA's fused kernels, only flash takes grouped heads
        repeats = queries.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(repeats, 1), values.repeat_interleave(repeats, 1)
    mask = None
    if own * total > _LARGEST_MASK:  # blank queries for the prefix cost less than a mask this large
        queries = F.pad(queries, (0, 0, 0, 0, total - own, 0))
    elif own < total:
        mask = torch.ones(own, total, dtype=torch.bool, device=queries.device).tril_(total - own)
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in (queries, keys, values))
    mixed = F.scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=mask is None, enable_gqa=q.shape[1] != k.shape[1]
    )
    return mixed.squeeze(0).transpose(0, 1)[-own:]
