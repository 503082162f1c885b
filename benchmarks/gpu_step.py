"""A whole step on GPUs, with a random model in the shape of Qwen2.5-1.5B. It needs no network.

Run it with python, or under torchrun for several GPUs. Without a GPU it says so and exits with 0.
"""

import argparse
import json
import os
import string
import tempfile
from pathlib import Path

import torch
from common import parity
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

import tersely
from tersely.engines.cluster.ranks import drive
from tersely.engines.settings import HardwareSettings

SHAPE = {"hidden_size": 1536, "intermediate_size": 8960, "num_attention_heads": 12, "num_key_value_heads": 2}
VOCABULARY = 151_936


def write_inputs(folder: Path, layers: int) -> Path:
    tokens = ["</s>", *string.printable]
    tokens += (f"t{index}" for index in range(len(tokens), VOCABULARY))
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder / "model")
    config = Qwen2Config(
        vocab_size=VOCABULARY, num_hidden_layers=layers, tie_word_embeddings=True, eos_token_id=0, **SHAPE
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")
    rows = ({"question": f"{number}+1?" * 25, "answer": number + 1} for number in range(100, 200))
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--device", default="cuda", help="cpu checks the script itself, at a small size")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return
    with tempfile.TemporaryDirectory() as own:
        folder = drive(
            lambda _: write_inputs(Path(own), arguments.layers), HardwareSettings(device=arguments.device)
        )
        run = tersely.train(
            folder / "model",
            folder / "data.jsonl",
            folder / "run",
            recipe="grpo",
            steps=2,
            prompts=arguments.prompts,
            max_tokens=arguments.max_tokens,
            rewards=[parity],
            settings={"loss.kl": 0, "rewards.correct": False, "hardware.device": arguments.device},
        )
    step = run.metrics[-1]
    if os.environ.get("RANK", "0") == "0":
        for phase in ("seconds_sampling", "seconds_learning", "seconds"):
            print(
                f"{phase.partition('_')[2] or 'whole step'}: {step['sampled_tokens'] / step[phase]:,.0f} "
                "tokens/s"
            )
        print(
            f"Sampler gap {step['sampler_gap']:.4f}; peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB "
            "of GPU."
        )


if __name__ == "__main__":
    main()
