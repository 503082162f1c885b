"""The fast path's layers for inference in plain torch, with attention left to the caller."""

import copy
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.hardware.matmul import fastest_linear
from tersely.inference.builtin.weights import SamplerWeights, Stacked
from tersely.models.families import rotation_at
from tersely.models.shape import ModelShape

# (layer, queries, keys, values) to the mixed values, all [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Decoder:
    """Runs the model's layers. The residual stream and the logits are fp32, as they are in the learner."""

    def __init__(self, model: PreTrainedModel, vocab_size: int, hardware: Hardware) -> None:
        self.shape = ModelShape.of(model)
        # Fusing frozen weights would copy them out of the file that they are mapped from.
        self.weights = SamplerWeights(model, self.shape, hardware, fuse_frozen=False)
        self._epsilon: float = model.config.rms_norm_eps
        self._rotary = copy.deepcopy(model.get_submodule("model.rotary_emb")).to(hardware.device)
        self._vocab_size = vocab_size
        self._dtype = hardware.dtype

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run tokens through all layers, and return their hidden states before the final norm."""
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        stream = self.weights.embedding.tensor[tokens].float()
        cos, signed_sin = rotation_at(self._rotary, stream, positions)
        for index, layer in enumerate(self.weights.layers):
            qkv = layer.qkv.apply(fastest_linear, self._norm(stream, layer.attention_norm).to(self._dtype))
            qk, values = qkv.unflatten(1, (-1, size)).split(heads + kv_heads, dim=1)
            if layer.head_norms:
                qk = self._norm(qk, layer.head_norms)
            if layer.rotates:
                qk = qk.roll(size // 2, dims=-1).mul_(signed_sin).addcmul_(qk, cos)
            queries, keys = qk.split(heads, dim=1)
            mixed = attend(index, queries, keys, values)
            stream += layer.output.apply(fastest_linear, mixed.flatten(1).to(self._dtype))
            normed = self._norm(stream, layer.mlp_norm).to(self._dtype)
            gate_up = layer.gate_up.outputs(fastest_linear, normed)
            gate, up = gate_up if gate_up[1:] else gate_up[0].chunk(2, dim=1)
            stream += layer.down.apply(fastest_linear, F.silu(gate).mul_(up).to(self._dtype))
        return stream

    def logits(self, hidden: Tensor) -> Tensor:
        inputs = self._norm(hidden, self.weights.final_norm).to(self._dtype)
        return fastest_linear(inputs, self.weights.head.tensor[: self._vocab_size])

    def _norm(self, inputs: Tensor, weight: Stacked) -> Tensor:
        scale = inputs.square().mean(-1, keepdim=True).add_(self._epsilon).rsqrt_()
        return (inputs * scale).mul_(weight.tensor.view(-1, inputs.shape[-1]))
