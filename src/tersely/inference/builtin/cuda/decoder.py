"""Llama, Qwen2 and Qwen3 for inference on the CUDA path: fused matmuls, with Triton kernels between them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tersely.hardware.device import Hardware, matmul_fp32
from tersely.inference.builtin.cuda.kv_cache import KVCache
from tersely.inference.builtin.cuda.layer_kernels import add_and_norm, rotate_and_cache, silu_and_multiply
from tersely.inference.builtin.cuda.weights import FusedLinear, Stacked
from tersely.models.lora import PlainWeights
from tersely.models.shape import ModelShape

# (layer, the rotated queries, keys and values as [token, head, head size]) to [token, heads * head size].
Attend = Callable[[int, Tensor], Tensor]


class _Layer:
    def __init__(self, prefix: str, shape: ModelShape, weights: PlainWeights, hardware: Hardware) -> None:
        def linear(*names: str) -> FusedLinear:
            return FusedLinear([f"{prefix}.{name}_proj" for name in names], weights, hardware)

        def norm(*names: str) -> Stacked:
            return Stacked(
                [f"{prefix}.{name}.weight" for name in names], weights, hardware.device, torch.float32
            )

        self.attention_norm, self.mlp_norm = norm("input_layernorm"), norm("post_attention_layernorm")
        self.qkv, self.output = linear("self_attn.q", "self_attn.k", "self_attn.v"), linear("self_attn.o")
        self.gate_up, self.down = linear("mlp.gate", "mlp.up"), linear("mlp.down")
        self.head_norms = None
        if f"{prefix}.self_attn.q_norm.weight" in weights:
            self.head_norms = norm(
                *["self_attn.q_norm"] * shape.heads, *["self_attn.k_norm"] * shape.kv_heads
            )

    def load(self, weights: PlainWeights) -> None:
        for part in filter(None, vars(self).values()):
            part.load(weights)


class CudaDecoder:
    """Runs the model's layers. The residual stream and the logits are fp32, as they are in the learner."""

    @torch.no_grad()
    def __init__(self, model: PreTrainedModel, shape: ModelShape, cache: KVCache, hardware: Hardware) -> None:
        weights, device = PlainWeights(model), hardware.device
        rotary: Any = model.get_submodule("model.rotary_emb")
        self._frequencies, self._rotary_scale = rotary.inv_freq.to(device).float(), rotary.attention_scaling
        self._epsilon, self._head_size = model.config.rms_norm_eps, shape.head_size
        self._cache, self._dtype = cache, hardware.dtype
        self._layers = [_Layer(f"model.layers.{i}", shape, weights, hardware) for i in range(shape.layers)]
        embedding = "model.embed_tokens.weight"
        self._embedding = Stacked([embedding], weights, device, weights.stored(embedding).dtype)
        self._final_norm = Stacked(["model.norm.weight"], weights, device, torch.float32)
        # With its padding rows: an odd number of rows would slow the matmul badly.
        self._head = Stacked(["lm_head.weight"], weights, device, hardware.dtype)

    @torch.no_grad()
    def load(self, weights: PlainWeights) -> None:
        for stacked in (self._embedding, self._final_norm, self._head):
            stacked.load(weights)
        for layer in self._layers:
            layer.load(weights)

    def hidden(self, tokens: Tensor, positions: Tensor, slots: Tensor, attend: Attend) -> Tensor:
        """Run the layers and the final norm. Keys and values go to `slots` before `attend` is called."""
        stream = self._embedding.tensor.index_select(0, tokens).float()
        angles = positions[:, None] * self._frequencies
        rotation = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale

        def norm(delta: Tensor | None, weight: Stacked) -> Tensor:
            return add_and_norm(stream, delta, weight.tensor, self._epsilon, self._dtype)

        delta = None
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(norm(delta, layer.attention_norm)).unflatten(1, (-1, self._head_size))
            head_norms = layer.head_norms.tensor if layer.head_norms else None
            rotate_and_cache(qkv, head_norms, rotation, self._cache, slots, index, self._epsilon)
            gate_up = layer.gate_up(norm(layer.output(attend(index, qkv)), layer.mlp_norm))
            delta = layer.down(silu_and_multiply(gate_up))
        return norm(delta, self._final_norm)

    def logits(self, hidden: Tensor) -> Tensor:
        return matmul_fp32(hidden, self._head.tensor.T)
