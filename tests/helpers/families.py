"""A tiny model of each supported family, saved in bf16 under the names that the real one's files have."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from support import BOS, EOS, SHAPE, build_model, randomise_vectors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 4}
_WINDOW = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
_QWEN3_5 = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {"rope_theta": 1e6, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_QWEN3_5_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
}

# The sizes of the text model and, where there is one, of the vision tower.
FAMILIES = {
    "llama": ({"tie_word_embeddings": True}, None),
    "qwen2": ({}, None),
    "qwen3": ({"head_dim": 16}, None),
    "smollm3": ({"no_rope_layers": [0, 1], "tie_word_embeddings": True}, None),
    "qwen3_moe": ({"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}, None),
    "qwen3_5": (_QWEN3_5, _QWEN3_5_TOWER | {"num_position_embeddings": 4, "patch_size": 2}),
    "gemma3": (_WINDOW, _TOWER),
    "gpt_oss": (_WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2}, None),
    "mistral3": ({"model_type": "ministral3", "head_dim": 8}, _TOWER | {"model_type": "pixtral"}),
}
SIDE_FILES = {"LICENSE": "The licence.\n", "preprocessor_config.json": '{ "size":   8 }'}
CARD = "---\nlicense: other\nlicense_name: tiny\ndatasets: [theirs]\n---\n# The original\n"


def brevity(completions, **_):
    return [-len(text) for text in completions]


ONE_STEP = {"recipe": "grpo", "steps": 1, "rewards": [brevity]}  # a random model may get no answer right


def build_family(folder, family, sizes=None):
    folder, (text, tower) = Path(folder), sizes or FAMILIES[family]
    rows = AutoConfig.from_pretrained(build_model(folder)).vocab_size
    text = SHAPE | {"vocab_size": rows, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None} | text
    if tower:
        config = AutoConfig.for_model(family, text_config=text, vision_config=tower, mm_tokens_per_image=4)
    else:
        config = AutoConfig.for_model(family, **text)
    model = (AutoModelForImageTextToText if tower else AutoModelForCausalLM).from_config(config)
    randomise_vectors(model).bfloat16().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 2], "top_k": 20}))
    if family == "qwen3_5":  # its layer for speculative decoding, which transformers does not load
        tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
        tensors["mtp.fc.weight"] = torch.ones(4, 4).bfloat16()
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in (SIDE_FILES | {"README.md": CARD}).items():
        (folder / name).write_text(content)
    return str(folder)


def load_plainly(folder, dtype=torch.float32):
    """Load a model as its user would, and insist that every weight was found."""
    mistral = AutoConfig.from_pretrained(folder).model_type == "mistral3"
    kind = AutoModelForImageTextToText if mistral else AutoModelForCausalLM
    model, found = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(found.values())
    return model
