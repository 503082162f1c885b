"""Llama, Qwen2 and Qwen3 for inference: fused projections, and attention left to the caller."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.inference.builtin.cpu.projection import Projection
from tersely.models.rounding import round_matrix

# (layer, queries, keys, values) to the mixed values, all [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Projection
    qk_norm: Tensor | None
    output: Projection
    mlp_norm: Tensor
    gate_up: Projection
    down: Projection


class Decoder:
    """Runs the layers on its own copy of the weights. The residual stream is fp32, as in the learner."""

    def __init__(self, model: PreTrainedModel, vocab_size: int, hardware: Hardware) -> None:
        config: Any = model.config
        self.layer_count: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self._epsilon: float = config.rms_norm_eps
        self._rotary = copy.deepcopy(model.get_submodule("model.rotary_emb")).to(hardware.device)
        self._vocab_size = vocab_size
        self._hardware = hardware
        self._layers: list[_Layer] = []

    @torch.no_grad()
    def load(self, weights: Mapping[str, Tensor]) -> None:
        self._layers.clear()  # so that two copies never coexist
        self._layers += (self._layer(weights, f"model.layers.{i}") for i in range(self.layer_count))
        self._embedding = self._copy(weights["model.embed_tokens.weight"])
        self._final_norm = self._copy(weights["model.norm.weight"])
        self._head = Projection(
            self._rounded(weights, "lm_head.weight")[: self._vocab_size], None, self._hardware
        )

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        stream = self._embedding[tokens]
        cos, sin = (part[0, :, None] for part in self._rotary(stream, positions[None]))
        half = self.head_size // 2
        signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        for index, layer in enumerate(self._layers):
            qkv = layer.qkv(self._norm(stream, layer.attention_norm)).float()
            qk, values = qkv.unflatten(1, (-1, self.head_size)).split(self.heads + self.kv_heads, dim=1)
            if layer.qk_norm is not None:
                qk = self._norm(qk, layer.qk_norm)
            qk = torch.addcmul(qk * cos, qk.roll(half, dims=-1), signed_sin)
            queries, keys = qk.split(self.heads, dim=1)
            stream += layer.output(attend(index, queries, keys, values).flatten(1))
            gate, up = layer.gate_up(self._norm(stream, layer.mlp_norm)).chunk(2, dim=1)
            stream += layer.down(F.silu(gate).mul_(up))
        return stream

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden, self._final_norm)).float()

    def _norm(self, inputs: Tensor, weight: Tensor) -> Tensor:
        scale = inputs.square().mean(-1, keepdim=True).add_(self._epsilon).rsqrt_()
        return (inputs * scale).mul_(weight)

    def _layer(self, weights: Mapping[str, Tensor], prefix: str) -> _Layer:
        def fuse(*names: str) -> Projection:
            weight = torch.cat([self._rounded(weights, f"{prefix}.{name}.weight") for name in names])
            biases = [weights[key] for name in names if (key := f"{prefix}.{name}.bias") in weights]
            return Projection(weight, torch.cat(biases) if biases else None, self._hardware)

        qk_norm = None
        if f"{prefix}.self_attn.q_norm.weight" in weights:
            q_norm, k_norm = (weights[f"{prefix}.self_attn.{x}_norm.weight"] for x in "qk")
            qk_norm = self._copy(torch.stack([q_norm] * self.heads + [k_norm] * self.kv_heads))
        return _Layer(
            attention_norm=self._copy(weights[f"{prefix}.input_layernorm.weight"]),
            qkv=fuse("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            qk_norm=qk_norm,
            output=fuse("self_attn.o_proj"),
            mlp_norm=self._copy(weights[f"{prefix}.post_attention_layernorm.weight"]),
            gate_up=fuse("mlp.gate_proj", "mlp.up_proj"),
            down=fuse("mlp.down_proj"),
        )

    def _rounded(self, weights: Mapping[str, Tensor], name: str) -> Tensor:
        return round_matrix(name, weights[name].to(self._hardware.device), self._hardware.dtype)

    def _copy(self, weight: Tensor) -> Tensor:
        return weight.to(self._hardware.device, torch.float32, copy=True)
