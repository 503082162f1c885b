"""A Llama, Qwen2 or Qwen3 layer as two pure functions around its attention, for torch.compile.

They take tensors and no modules. One compiled graph then serves every layer, and FSDP's hooks stay outside
it, as does attention, whose sizes change with each prefix tree.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tersely.models.lora import Adapter, adapter_of
from tersely.models.precision import dither_of
from tersely.models.prefix_tree import PrefixTree
from tersely.models.rounding import Dither, adapted_linear, round_trainable


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dither: Dither | None
    adapter: Adapter | None

    @classmethod
    def of(cls, module: Any) -> "Linear":
        base = getattr(module, "base_layer", module)
        return cls(base.weight, base.bias, dither_of(base), adapter_of(module))


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    @classmethod
    def of(cls, module: Any) -> "Norm":
        return cls(module.weight, module.variance_epsilon)


def run_layer(
    layer: Any, tree: PrefixTree, rotation: tuple[Tensor, Tensor], dtype: torch.dtype, stream: Tensor
) -> Tensor:
    """Take the fp32 residual stream, [nodes, width], through one of transformers' decoder layers."""
    attention, mlp = layer.self_attn, layer.mlp
    # The compiler would build a graph of its own for a single token.
    before, after = _halves(compiles(stream.device) and len(stream) > 1)
    qkv = [Linear.of(module) for module in (attention.q_proj, attention.k_proj, attention.v_proj)]
    head_norms = (
        [Norm.of(attention.q_norm), Norm.of(attention.k_norm)] if hasattr(attention, "q_norm") else []
    )
    mixed = tree.attend(
        *before(
            *map(_any_length, (stream, *rotation)), Norm.of(layer.input_layernorm), qkv, head_norms, dtype
        )
    )
    rest = [Linear.of(module) for module in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    out: Tensor = after(stream, _any_length(mixed), Norm.of(layer.post_attention_layernorm), *rest)
    return out


def compiles(device: torch.device) -> bool:
    """Tell whether to compile. Under Triton's interpreter, that would take longer than the whole run."""
    return device.type == "cuda"


@cache
def _halves(compiled: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    halves = _before_attention, _after_attention
    return (torch.compile(halves[0]), torch.compile(halves[1])) if compiled else halves


def _any_length(tensor: Tensor) -> Tensor:
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _before_attention(
    stream: Tensor,
    cos: Tensor,
    sin: Tensor,
    norm: Norm,
    qkv: list[Linear],
    head_norms: list[Norm],
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _normed(stream, norm).to(dtype)
    queries, keys, values = (_project(inputs, linear).unflatten(1, (-1, cos.shape[-1])) for linear in qkv)
    queries, keys = queries.float(), keys.float()
    if head_norms:
        queries, keys = _normed(queries, head_norms[0]), _normed(keys, head_norms[1])
    return _rotated(queries, cos, sin).to(dtype), _rotated(keys, cos, sin).to(dtype), values


def _after_attention(
    stream: Tensor, mixed: Tensor, norm: Norm, output: Linear, gate: Linear, up: Linear, down: Linear
) -> Tensor:
    stream = stream + _project(mixed.flatten(1), output)
    inputs = _normed(stream, norm).to(mixed.dtype)
    inner = F.silu(_project(inputs, gate).float()) * _project(inputs, up)
    return stream + _project(inner.to(mixed.dtype), down)


def _project(inputs: Tensor, linear: Linear) -> Tensor:
    weight = linear.weight if linear.dither is None else round_trainable(linear.weight, linear.dither)
    adapter = None if linear.adapter is None else linear.adapter.matrices(inputs.dtype)
    return adapted_linear(inputs, weight, linear.bias, adapter)


def _normed(inputs: Tensor, norm: Norm) -> Tensor:
    return inputs * torch.rsqrt(inputs.square().mean(-1, keepdim=True) + norm.epsilon) * norm.weight


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat([-high, low], -1) * sin
