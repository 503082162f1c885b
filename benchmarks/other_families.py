"""Sampled tokens per second outside the fast path, for Tersely and for transformers' padded `generate`.

Small random models answer prompts of mixed lengths. Either no response ends early, or each
token ends it with a chance of about 1 in 32.
"""

import copy
import random
import sys
import time
from dataclasses import replace

import torch
from common import GROUP_SIZE, MODEL, PROMPTS
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.hardware.settings import HardwareSettings
from tersely.inference.build import build_sampler
from tersely.inference.sampler import Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat

MAX_TOKENS, SHORTEST_PROMPT, LONGEST_PROMPT = 64, 16, 160
SHAPE = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_hidden_layers": 8,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "tie_word_embeddings": False,
}
FAMILIES = {
    "gemma3_text": {"sliding_window": 128},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 192},
    "qwen3_5_text": {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


def time_tersely(
    model: PreTrainedModel, chat: ChatFormat, prompts: list[Tensor], hardware: Hardware
) -> float:
    sampler = build_sampler(model, chat, SamplerSettings(), hardware)
    requests = [
        Request(tuple(ids.tolist()), GROUP_SIZE, MAX_TOKENS, seed) for seed, ids in enumerate(prompts)
    ]
    start = time.perf_counter()
    tokens = sum(len(row.token_ids) for rows in sampler.generate(requests, Sampling()) for row in rows)
    return tokens / (time.perf_counter() - start)


def time_generate(
    model: PreTrainedModel, chat: ChatFormat, prompts: list[Tensor], hardware: Hardware
) -> float:
    padded = pad_sequence(prompts, batch_first=True, padding_side="left").to(hardware.device)
    start = time.perf_counter()
    with hardware.autocast():
        output = model.generate(
            padded,
            attention_mask=padded > 0,
            do_sample=True,
            top_k=0,
            num_return_sequences=GROUP_SIZE,
            max_new_tokens=MAX_TOKENS,
            eos_token_id=list(chat.stop_ids),
            pad_token_id=0,
        )
    return int((output[:, padded.shape[1] :] > 0).sum()) / (time.perf_counter() - start)


def main() -> None:
    hardware, chat = Hardware.detect(HardwareSettings()), ChatFormat.load(MODEL)
    torch.manual_seed(0)
    lengths = random.Random(0).sample(range(SHORTEST_PROMPT, LONGEST_PROMPT), PROMPTS)
    prompts = [torch.randint(1, chat.vocab_size, (length,)) for length in lengths]
    endings = {"At the limit": (1,), "At random": tuple(range(1, chat.vocab_size // 32))}
    print(f"{hardware}, {torch.get_num_threads()} threads")
    print(
        "| Family | Responses end | Tersely, tokens/s | `generate`, tokens/s | Ratio |\n|---|---|---|---|---|"
    )
    ratios = []
    for family, sizes in FAMILIES.items():
        config = AutoConfig.for_model(family, vocab_size=chat.vocab_size, **SHAPE | sizes)
        model = AutoModelForCausalLM.from_config(config).eval().to(hardware.device)
        time_generate(model, chat, prompts[:1], hardware)  # to warm up
        for ending, stop_ids in endings.items():
            asked = replace(chat, stop_ids=stop_ids), prompts, hardware
            theirs, ours = time_generate(model, *asked), time_tersely(copy.deepcopy(model), *asked)
            ratios.append(ours / theirs)
            print(f"| `{family}` | {ending} | {ours:.0f} | {theirs:.0f} | {ratios[-1]:.2f} |", flush=True)
    sys.exit(min(ratios) < 1)


if __name__ == "__main__":
    main()
