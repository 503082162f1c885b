"""A layer of the fast path as two pure functions around its attention, which the CUDA path compiles.

They take tensors and no modules. One compiled graph then serves every layer, and FSDP's hooks stay outside
it, as does attention, whose sizes change with each prefix tree.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from tersely.hardware.matmul import adapted_linear
from tersely.models.families import LayerKind
from tersely.models.lora import Adapter, adapter_of
from tersely.models.precision import weight_to_round
from tersely.models.rounding import Dither, round_trainable


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    dither: Dither | None
    adapter: Adapter | None

    @classmethod
    def of(cls, module: Any) -> "Linear":
        base = getattr(module, "base_layer", module)
        weight, dither = weight_to_round(base)
        return cls(weight, base.bias, dither, adapter_of(module))


class Norm(NamedTuple):
    weight: Tensor
    epsilon: float

    @classmethod
    def of(cls, module: Any) -> "Norm":
        return cls(module.weight, module.variance_epsilon)


def run_layer(
    layer: Any,
    kind: LayerKind,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    rotation: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    compiled: bool,
    stream: Tensor,
) -> Tensor:
    """Take the fp32 residual stream, [nodes, width], through one of transformers' decoder layers."""
    attention, mlp = layer.self_attn, layer.mlp
    # The compiler would build a graph of its own for a single token.
    compiled = compiled and compiles(stream.device) and len(stream) > 1
    before, after = _halves(compiled)
    mark = _any_length if compiled else lambda tensor: tensor
    qkv = [Linear.of(module) for module in (attention.q_proj, attention.k_proj, attention.v_proj)]
    head_norms = [Norm.of(attention.q_norm), Norm.of(attention.k_norm)] if kind.head_norms else []
    turn = [*map(mark, rotation)] if kind.rotates else []
    norm = Norm.of(layer.input_layernorm)
    mixed = attend(*before(mark(stream), turn, norm, qkv, head_norms, attention.head_dim, dtype))
    rest = [Linear.of(module) for module in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    out: Tensor = after(stream, mark(mixed), Norm.of(layer.post_attention_layernorm), *rest)
    return out


def compiles(device: torch.device) -> bool:
    """Tell whether to compile. Under Triton's interpreter, that would take longer than the whole run."""
    return device.type == "cuda"


@cache
def _halves(compiled: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the functions that run a layer before and after its attention."""
    if compiled:
        return torch.compile(_before_attention), torch.compile(_after_attention)
    return _before_attention, _after_attention


def _any_length(tensor: Tensor) -> Tensor:
    """Mark the number of rows as dynamic, so that another number does not compile the layer again."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _before_attention(
    stream: Tensor,
    rotation: list[Tensor],
    norm: Norm,
    qkv: list[Linear],
    head_norms: list[Norm],
    head_size: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = _normed(stream, norm, dtype)
    queries, keys, values = (_project(inputs, linear).unflatten(1, (-1, head_size)) for linear in qkv)
    if head_norms:
        queries = _normed(queries, head_norms[0], torch.float32)
        keys = _normed(keys, head_norms[1], torch.float32)
    if rotation:
        queries, keys = _rotated(queries, *rotation), _rotated(keys, *rotation)
    return queries.to(dtype), keys.to(dtype), values


def _after_attention(
    stream: Tensor, mixed: Tensor, norm: Norm, output: Linear, gate: Linear, up: Linear, down: Linear
) -> Tensor:
    stream = stream + _project(mixed.flatten(1), output)
    inputs = _normed(stream, norm, mixed.dtype)
    inner = _project(inputs, gate), _project(inputs, up), down
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return stream + _gated(*inner)
    # The activation and the product are a third of a layer's memory, and cheap to compute again. That stops
    # short of the matmul, whose result the backward pass does not need. The compiler does the same by itself.
    delta: Tensor = checkpoint(_gated, *inner, use_reentrant=False, preserve_rng_state=False)
    return stream + delta


def _gated(gate: Tensor, up: Tensor, down: Linear) -> Tensor:
    return _project(F.silu(gate) * up, down)


def _project(inputs: Tensor, linear: Linear) -> Tensor:
    weight = linear.weight if linear.dither is None else round_trainable(linear.weight, linear.dither)
    adapter = None if linear.adapter is None else linear.adapter.matrices(inputs.dtype)
    return adapted_linear(inputs, weight, linear.bias, adapter)


def _normed(inputs: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    inputs = inputs.float()
    if torch.compiler.is_compiling():  # the compiler fuses the gradient by itself
        scale = torch.rsqrt(inputs.square().mean(-1, keepdim=True) + norm.epsilon)
        return (inputs * scale * norm.weight).to(dtype)
    normed: Tensor = _RmsNorm.apply(inputs, *norm, dtype)  # type: ignore[no-untyped-call]
    return normed


class _RmsNorm(torch.autograd.Function):
    """RMS norm with its own backward pass. Autograd's would read the inputs three times as often."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, epsilon: float, dtype: torch.dtype) -> Tensor:
        lengths = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True)
        scale = torch.rsqrt(lengths.square() / inputs.shape[-1] + epsilon)
        ctx.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        inputs, weight, scale = ctx.saved_tensors
        gradient = gradient.float() * scale
        products = (gradient * inputs).flatten(0, -2)
        along = (products @ weight).view_as(scale) * scale.square() / -inputs.shape[-1]
        weight_grad = products.sum(0) if ctx.needs_input_grad[1] else None
        return gradient.mul_(weight).addcmul_(inputs, along), weight_grad, None, None


def _rotated(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    heads = heads.float()
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin)
