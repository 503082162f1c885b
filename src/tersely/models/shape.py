"""The sizes of a model that decide its kernels' shapes and its memory."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import PreTrainedModel

from tersely.models.families import has_fast_path
from tersely.models.loading import load_config, outline_model, stored_in_bf16
from tersely.models.lora import adaptable_layers


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model.

    Attributes:
        weights: The number of parameters, in which a tied matrix counts once.
        layers: The number of decoder layers.
        width: The size of a hidden state.
        heads: The number of query heads.
        kv_heads: The number of key heads, which is also that of value heads.
        head_size: The size of one attention head.
        inner: The size of an MLP's inner layer.
        vocab_rows: The rows of the embedding, padding included.
        tied: Whether the output layer is the embedding.
        lora_sides: The inputs plus the outputs of all layers that LoRA adapts, which is its weights for each
            rank.
        fast: Whether the model is on the fast path.
        stored_in_bf16: Whether its files hold plain bf16 weights.
    """

    weights: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    inner: int
    vocab_rows: int
    tied: bool
    lora_sides: int
    fast: bool = True
    stored_in_bf16: bool = False

    @classmethod
    def of(cls, model: PreTrainedModel) -> "ModelShape":
        """Read the shape of a model or its outline. What an unusual config does not name is guessed."""
        config: Any = model.config.get_text_config()
        embedding: Any = model.get_input_embeddings().weight
        rows, width = embedding.shape
        heads = getattr(config, "num_attention_heads", 1)
        adapted = [layer.get_parameter("weight") for layer in adaptable_layers(model).values()]
        return cls(
            weights=model.num_parameters(),
            layers=getattr(config, "num_hidden_layers", 1),
            width=width,
            heads=heads,
            kv_heads=getattr(config, "num_key_value_heads", None) or heads,
            head_size=getattr(config, "head_dim", None) or width // heads,
            inner=size if isinstance(size := getattr(config, "intermediate_size", None), int) else 4 * width,
            vocab_rows=rows,
            tied=getattr(model.get_output_embeddings(), "weight", embedding) is embedding,
            lora_sides=sum(sum(weight.shape) for weight in adapted),
            fast=has_fast_path(model.config),
        )

    @classmethod
    def load(cls, name: str) -> "ModelShape":
        """Read the shape from a model's config, without its weights."""
        return replace(cls.of(outline_model(name)), stored_in_bf16=stored_in_bf16(load_config(name)))

    @property
    def head(self) -> int:
        """The number of weights in the output layer. The embedding has as many."""
        return self.vocab_rows * self.width
