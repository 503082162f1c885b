"""The weights that the built-in sampler reads.

CUDA graphs hold the addresses of these tensors, so loading new weights refills them in place. Frozen weights
are not copied: the sampler reads the same tensors as the learner.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.hardware.matmul import LoraMatrices
from tersely.models.families import LayerKind, layer_kinds
from tersely.models.lora import PlainWeights
from tersely.models.rounding import round_matrix
from tersely.models.shape import ModelShape
from tersely.models.shards import whole

Linear = Callable[[Tensor, Tensor, Tensor | None, LoraMatrices | None], Tensor]


class Stacked:
    """Some of the model's tensors, stacked along their rows on the device.

    Frozen tensors are read once. If the learner holds them in the same form, the two share one copy.
    """

    def __init__(self, names: Sequence[str], weights: PlainWeights, device: torch.device, dtype: torch.dtype):
        self._names = names
        parts = [weights.stored(name) for name in names]
        self._frozen = not any(part.requires_grad for part in parts)
        self._sizes = [len(part) for part in parts]
        alike = all(not isinstance(p, DTensor) and (p.device, p.dtype) == (device, dtype) for p in parts)
        shares = self._frozen and alike and len(set(names)) == len(names)
        if shares and len(parts) == 1:
            self.tensor = parts[0].detach()
            return
        self.tensor = torch.empty((sum(self._sizes), *parts[0].shape[1:]), dtype=dtype, device=device)
        self._fill(weights)
        if shares:  # the model's tensors become views of the stack, which frees their own memory
            for part, own in zip(parts, self.tensor.split(self._sizes), strict=True):
                part.data = own

    def load(self, weights: PlainWeights) -> None:
        if not self._frozen:
            self._fill(weights)

    def _fill(self, weights: PlainWeights) -> None:
        for name, own in zip(self._names, self.tensor.split(self._sizes), strict=True):
            stored = whole(weights.stored(name).detach()).to(own.device)
            own.copy_(round_matrix(name, stored, own.dtype) if own.ndim == 2 else stored)


class _Matmul:
    """One or more linear layers that read the same input, stacked into one matmul.

    LoRA adapters are not merged in, so that the frozen weights can stay shared with the learner.
    """

    def __init__(self, layers: Sequence[str], weights: PlainWeights, hardware: Hardware) -> None:
        self._names, biases = ([f"{layer}.{key}" for layer in layers] for key in ("weight", "bias"))
        self._dtype, device = hardware.dtype, hardware.device
        self.weight = _matrix(self._names, weights, hardware)
        self.bias = Stacked(biases, weights, device, hardware.dtype) if biases[0] in weights else None
        self.adapter = self._fused_adapter(weights)

    def load(self, weights: PlainWeights) -> None:
        for stacked in filter(None, (self.weight, self.bias)):
            stacked.load(weights)
        for own, new in zip(self.adapter or (), self._fused_adapter(weights) or (), strict=True):
            own.copy_(new)

    def _fused_adapter(self, weights: PlainWeights) -> LoraMatrices | None:
        if not (adapters := list(filter(None, map(weights.adapter, self._names)))):
            return None
        down = torch.cat([adapter.down for adapter in adapters])
        up = torch.block_diag(*(adapter.up * adapter.scale for adapter in adapters))
        device = self.weight.tensor.device
        return down.to(device, self._dtype), up.to(device, self._dtype)


class JoinedLinear:
    """Linear layers that read the same input, such as q, k and v. With `fuse`, they run as one matmul."""

    def __init__(self, layers: Sequence[str], weights: PlainWeights, hardware: Hardware, fuse: bool) -> None:
        groups = [layers] if fuse else [[layer] for layer in layers]
        self.matmuls = [_Matmul(group, weights, hardware) for group in groups]

    def outputs(self, linear: Linear, inputs: Tensor) -> list[Tensor]:
        """Give each matmul's result."""
        return [
            linear(inputs, own.weight.tensor, own.bias.tensor if own.bias else None, own.adapter)
            for own in self.matmuls
        ]

    def apply(self, linear: Linear, inputs: Tensor) -> Tensor:
        """Return the outputs of all the layers side by side."""
        outputs = self.outputs(linear, inputs)
        return torch.cat(outputs, dim=1) if outputs[1:] else outputs[0]


class LayerWeights:
    """One layer's weights. `head_norms`, if the family has them, holds those of each query and key head."""

    def __init__(
        self,
        prefix: str,
        kind: LayerKind,
        shape: ModelShape,
        weights: PlainWeights,
        hardware: Hardware,
        fuse: bool,
    ) -> None:
        def linear(*names: str) -> JoinedLinear:
            return JoinedLinear([f"{prefix}.{name}_proj" for name in names], weights, hardware, fuse)

        def norm(*names: str) -> Stacked:
            keys = [f"{prefix}.{name}.weight" for name in names]
            return Stacked(keys, weights, hardware.device, torch.float32)

        self.rotates = kind.rotates
        self.attention_norm, self.mlp_norm = norm("input_layernorm"), norm("post_attention_layernorm")
        self.qkv, self.output = linear("self_attn.q", "self_attn.k", "self_attn.v"), linear("self_attn.o")
        self.gate_up, self.down = linear("mlp.gate", "mlp.up"), linear("mlp.down")
        by_head = ["self_attn.q_norm"] * shape.heads + ["self_attn.k_norm"] * shape.kv_heads
        self.head_norms = norm(*by_head) if kind.head_norms else None

    def load(self, weights: PlainWeights) -> None:
        for norm in filter(None, (self.attention_norm, self.mlp_norm, self.head_norms)):
            norm.load(weights)
        for linear in (self.qkv, self.output, self.gate_up, self.down):
            for matmul in linear.matmuls:
                matmul.load(weights)


class SamplerWeights:
    """All weights of a model on the fast path.

    Trainable layers that read the same input are always stacked into one matmul. Frozen ones are stacked only
    with `fuse_frozen`, since that moves them in memory.
    """

    @torch.no_grad()
    def __init__(
        self, model: PreTrainedModel, shape: ModelShape, hardware: Hardware, *, fuse_frozen: bool
    ) -> None:
        weights, embedding = PlainWeights(model), "model.embed_tokens.weight"
        fuse = fuse_frozen or weights.stored("model.layers.0.mlp.up_proj.weight").requires_grad
        self.layers = [
            LayerWeights(f"model.layers.{index}", kind, shape, weights, hardware, fuse)
            for index, kind in enumerate(layer_kinds(model.config))
        ]
        self.embedding = Stacked([embedding], weights, hardware.device, weights.stored(embedding).dtype)
        self.final_norm = Stacked(["model.norm.weight"], weights, hardware.device, torch.float32)
        self.head = _matrix(["lm_head.weight"], weights, hardware)

    @torch.no_grad()
    def load(self, weights: PlainWeights) -> None:
        for stacked in (self.embedding, self.final_norm, self.head):
            stacked.load(weights)
        for layer in self.layers:
            layer.load(weights)


def _matrix(names: Sequence[str], weights: PlainWeights, hardware: Hardware) -> Stacked:
    """Stack the weights of a matmul. On a CPU, bf16 weights stay bf16, and an fp32 matmul widens them."""
    parts = [weights.stored(name) for name in names]
    stays = hardware.device.type == "cpu" and all(p.dtype == torch.bfloat16 for p in parts)
    return Stacked(names, weights, hardware.device, torch.bfloat16 if stays else hardware.dtype)
