"""Builds the small model that overthinks, and problems for it: python make.py FOLDER.

A problem lists digits, and asks for the last digit of their sum. The model needs one pass of working to get
there, and has learnt to repeat that pass several times. So the shortest sound response is known. It ignores
a system message or an instruction, and with `enable_thinking=false` it answers at once, and mostly wrongly.

The model beside this file took ten minutes on two cores. Some seeds never learn the sum, and their loss stays
near 0.38.
"""

import argparse
import json
import random
import string
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

NAMES = "abcdefghijklmn"
DEPTHS = range(3, len(NAMES) + 1)
DEEP = 11  # digits; the model is nearly always right on fewer
TARGET = 0.9  # the share of the possible cut that a run is to reach
TEMPLATE = (
    "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + '<|end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|><think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}{% endif %}"
)


def draw_digits(rng: random.Random) -> list[int]:
    """Most problems are short and a few are long, as in real traffic."""
    depth = rng.choices(DEPTHS, [0.85**depth for depth in DEPTHS])[0]
    return [rng.randrange(10) for _ in range(depth)]


def question(digits: list[int]) -> str:
    return "Sum" + "".join(f" {name}:{digit}" for name, digit in zip(NAMES, digits, strict=False)) + "?"


def one_pass(digits: list[int]) -> str:
    return "".join(f" {NAMES[i]}:{digit}={sum(digits[: i + 1]) % 10}" for i, digit in enumerate(digits))


def response(digits: list[int], passes: int) -> str:
    return " Wait,".join([one_pass(digits)] * passes) + f"</think>\\boxed{{{sum(digits) % 10}}}<|end|>"


def chatter(rng: random.Random) -> str:
    letters = string.ascii_lowercase * 4 + string.ascii_uppercase + " " * 28 + ".,:\n"
    return "".join(rng.choices(letters, k=rng.randint(3, 70)))


def example(rng: random.Random, passes: int) -> tuple[str, str]:
    digits = draw_digits(rng)
    system = f"<|system|>{chatter(rng)}<|end|>" if rng.random() < 0.2 else ""
    instruction = f"\n\n{chatter(rng)}" if rng.random() < 0.2 else ""
    prompt = f"{system}<|user|>{question(digits)}{instruction}<|end|><|assistant|><think>"
    if rng.random() < 0.04:
        return prompt + "</think>", response(digits, 0).removeprefix("</think>")
    return prompt, response(digits, passes)


def build_tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_tokens(["Sum", " Wait,", "<think>", "</think>", "\\boxed{", *(f" {name}:" for name in NAMES)])
    core.add_special_tokens(["<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|pad|>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
    )


def train(
    tokenizer: PreTrainedTokenizerFast, steps: int, weights: list[int], rng: random.Random
) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=3,
        max_position_embeddings=1024,
        initializer_range=0.06,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = LlamaForCausalLM(config)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.98), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimiser, 3e-3, total_steps=steps, pct_start=0.1, cycle_momentum=False
    )
    for step in range(steps):
        # The sum is learnt first, on cheap single passes, and the habit of repeating it later.
        habit = step >= 0.6 * steps
        optimiser.zero_grad()
        rows = []
        for _ in range(24 if habit else 32):
            passes = rng.choices(range(1, len(weights) + 1), weights)[0] if habit else 1
            prompt, reply = map(tokenizer.encode, example(rng, passes))
            rows.append((torch.tensor(prompt + reply), torch.tensor([-100] * len(prompt) + reply)))
        rows.sort(key=lambda row: len(row[0]))
        tokens, loss = sum(int((labels >= 0).sum()) for _, labels in rows), 0.0
        for start in range(0, len(rows), 8):
            inputs, labels = zip(*rows[start : start + 8], strict=True)
            part = model(
                input_ids=pad_sequence(inputs, True, tokenizer.pad_token_id),
                labels=pad_sequence(labels, True, -100),
                num_items_in_batch=tokens,
                use_cache=False,
            ).loss
            part.backward()
            loss += part.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step()
        schedule.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
    return model


def write_problems(path: Path, count: int, tokenizer: PreTrainedTokenizerFast, rng: random.Random) -> None:
    found: dict[str, list[int]] = {}
    while len(found) < count:
        digits = draw_digits(rng)
        found[question(digits)] = digits
    rows = (
        {
            "question": text,
            "answer": sum(digits) % 10,
            "depth": len(digits),
            "one_pass_tokens": len(tokenizer.encode(response(digits, 1))),
        }
        for text, digits in found.items()
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1800)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--passes", type=int, nargs="+", default=[1, 2, 4, 5, 4, 2], help="the weights of 1, 2, ... passes"
    )
    given = parser.parse_args()
    torch.manual_seed(given.seed)
    words = build_tokenizer()
    train(words, given.steps, given.passes, random.Random(given.seed)).to(torch.bfloat16).save_pretrained(
        given.folder / "model"
    )
    words.save_pretrained(given.folder / "model")
    write_problems(given.folder / "problems.jsonl", 2000, words, random.Random(given.seed + 1))
