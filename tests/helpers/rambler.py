"""A tiny model that is accurate and rambles, so that a test can shorten it in seconds.

A question ends in one of four digits, which is its answer, so no constant reply can score. The model thinks
for up to 20 idle tokens first.
"""

import random

import torch
from support import build_model
from transformers import AutoModelForCausalLM, AutoTokenizer


def question(number):
    return f"{number // 4:08b}".replace("0", "u").replace("1", "a") + f"?{number % 4}"


def rambler_rows(count):
    return [{"question": question(number), "answer": number % 4} for number in range(count)]


def build_rambler(folder):
    build_model(folder, attention_dropout=0.0)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    optimiser, draw = torch.optim.AdamW(model.parameters(), 1e-2), random.Random(0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, total_iters=250)
    for _ in range(250):
        numbers = [draw.randrange(1024) for _ in range(16)]
        texts = [
            f"u:{question(n)}<end>a:<think>{'+' * draw.randrange(21)}</think>={n % 4}<end>" for n in numbers
        ]
        batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        labels[:, :16] = -100  # the prompt
        model(batch.input_ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimiser.step(), optimiser.zero_grad(), schedule.step()
    model.save_pretrained(folder)
    return str(folder)
