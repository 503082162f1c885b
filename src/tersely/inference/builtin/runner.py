"""The interface between the built-in sampler and the code that runs the model on each path."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from torch import Tensor

from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.weights import SamplerWeights
from tersely.inference.settings import Sampling
from tersely.models.prefix_tree import PrefixTree

Drawn = list[tuple[list[int], list[float]]]  # for each sequence, its new tokens and their log-probs


class Slots(NamedTuple):
    """Places in the KV cache: node `nodes[i]` of a prefix tree is at `offsets[i]` in block `blocks[i]`."""

    nodes: Tensor
    blocks: Tensor
    offsets: Tensor


class ModelRunner(Protocol):
    """Holds the weights and the KV cache. It reads sequences and never changes them."""

    weights: SamplerWeights
    tree_type: type[PrefixTree]  # the kind of tree that `prefill` takes
    block_size: int  # tokens
    block_bytes: int
    decode_steps: int  # the most tokens that one `decode` draws for a sequence
    prefill_tokens: int  # the most tokens that one prefill should run

    def kv_cache(self, blocks: int) -> AbstractContextManager[None]:
        """Hold a KV cache within the context, and give its memory back afterwards."""

    def prefill(self, tree: PrefixTree, reads: Slots, writes: Slots) -> Tensor:
        """Run the tree's new nodes, and return their hidden states.

        `reads` says where the tree's cached nodes are, in their order, and `writes` where to store the new
        ones.
        """

    def draw(self, hidden: Tensor, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        """Draw one token for each sequence from its last hidden state."""

    def decode(self, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        """Continue each sequence, up to a stop token, its limit or `decode_steps`."""
