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

    `weights` counts a tied matrix once. `lora_sides` sums the inputs and outputs of the adapted layers.

    `fast` says that the architecture has the built-in sampler and prefix trees.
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
        """The weights of the output layer, and as many of the embedding."""
        return self.vocab_rows * self.width
