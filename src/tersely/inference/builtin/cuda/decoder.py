"""The fast path's layers for inference on the CUDA path: fused matmuls, with Triton kernels between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.hardware.matmul import adapted_linear, matmul_fp32
from tersely.inference.builtin.cuda.kv_cache import KVCache
from tersely.inference.builtin.cuda.layer_kernels import add_and_norm, rotate_and_cache, silu_and_multiply
from tersely.inference.builtin.weights import SamplerWeights, Stacked
from tersely.models.shape import ModelShape

# (layer, the rotated queries, keys and values as [token, head, head size]) to [token, heads * head size].
Attend = Callable[[int, Tensor], Tensor]


class CudaDecoder:
    """Runs the model's layers. The residual stream and the logits are fp32, as they are in the learner."""

    def __init__(self, model: PreTrainedModel, shape: ModelShape, cache: KVCache, hardware: Hardware) -> None:
        rotary: Any = model.get_submodule("model.rotary_emb")
        self._frequencies = rotary.inv_freq.to(hardware.device).float()
        self._rotary_scale = rotary.attention_scaling
        self._epsilon, self._head_size = model.config.rms_norm_eps, shape.head_size
        self._cache, self._dtype = cache, hardware.dtype
        self.weights = SamplerWeights(model, shape, hardware, fuse_frozen=True)

    def hidden(self, tokens: Tensor, positions: Tensor, slots: Tensor, attend: Attend) -> Tensor:
        """Run the layers and the final norm. Keys and values go to `slots` before `attend` is called."""
        stream = self.weights.embedding.tensor.index_select(0, tokens).float()
        angles = positions[:, None] * self._frequencies
        rotation = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
        # A layer without the rotary embedding turns by no angle, so that every layer runs the same kernel.
        no_rotation = torch.ones_like(angles), torch.zeros_like(angles)

        def norm(delta: Tensor | None, weight: Stacked) -> Tensor:
            return add_and_norm(stream, delta, weight.tensor, self._epsilon, self._dtype)

        delta = None
        for index, layer in enumerate(self.weights.layers):
            qkv = layer.qkv.apply(adapted_linear, norm(delta, layer.attention_norm))
            qkv = qkv.unflatten(1, (-1, self._head_size))
            head_norms = layer.head_norms.tensor if layer.head_norms else None
            turn = rotation if layer.rotates else no_rotation
            rotate_and_cache(qkv, head_norms, turn, self._cache, slots, index, self._epsilon)
            attended = layer.output.apply(adapted_linear, attend(index, qkv))
            gate_up = layer.gate_up.apply(adapted_linear, norm(attended, layer.mlp_norm))
            delta = layer.down.apply(adapted_linear, silu_and_multiply(gate_up))
        return norm(delta, self.weights.final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """Compute the logits with the head's padding rows, since an odd number slows the matmul badly."""
        return matmul_fp32(hidden, self.weights.head.tensor.T)
