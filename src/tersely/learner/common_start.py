"""The tokens with which all prompts of an update begin, such as a system message, computed once.

A prefix tree shares them only within one micro-batch. Here they get a pass of their own. Each micro-batch
then attends over their keys and values, and adds to their gradient, which goes back through that pass last.
"""

from collections.abc import Sequence
from os.path import commonprefix

import torch
from torch import Tensor

from tersely.models.prefix_tree import Ids, PrefixTree
from tersely.types import Example

_FEWEST_TOKENS = 64  # fewer are not worth a pass


class CommonStart:
    """Holds each layer's keys and values of the common tokens, `ids`."""

    def __init__(self, ids: Ids) -> None:
        self.ids = ids
        self._computed: dict[int, Tensor] = {}
        self._shared: dict[int, Tensor] = {}

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "CommonStart | None":
        # A prompt's last token predicts its response's first, so each micro-batch runs that itself.
        ids = tuple(commonprefix([example.prompt_ids[:-1] for example in examples]))  # noqa: RUF071 - no paths
        return cls(ids) if len(ids) >= _FEWEST_TOKENS else None

    def record(self, tree: PrefixTree, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend within the common tokens, and keep their keys and values."""
        if layer not in self._computed:  # gradient checkpointing runs a layer again
            both = self._computed[layer] = torch.stack([keys, values])
            self._shared[layer] = both.detach().float().requires_grad_(both.requires_grad)
        return tree.attend(queries, keys, values)

    def attend(self, tree: PrefixTree, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend over a tree whose cached nodes are the common tokens."""
        common_keys, common_values = self._shared[layer].to(keys.dtype)
        return tree.attend(queries, torch.cat([keys, common_keys]), torch.cat([values, common_values]))

    def backward(self) -> None:
        """Pass on the gradient that the micro-batches have left, if they have left any."""
        grads = {layer: own.grad for layer, own in self._shared.items() if own.grad is not None}
        if grads:
            computed = [self._computed[layer] for layer in grads]
            torch.autograd.backward(computed, [grad.to(computed[0].dtype) for grad in grads.values()])
