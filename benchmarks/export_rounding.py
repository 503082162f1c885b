"""How much of a run's training survives in its rounded model: the KL from the unrounded one, for each token.

The texts are the trained model's own responses, from an evaluation. Everything is computed in fp32.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from torch import Tensor

from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model
from tersely.storage.run_folder import RunFolder

TARGET = 0.01  # of the original's KL


@torch.no_grad()
def log_probs(name: str, texts: list[tuple[tuple[int, ...], ...]], cast: torch.dtype) -> Tensor:
    model = load_model(name, torch.float32)
    for weight in model.parameters():
        weight.copy_(weight.to(cast))
    logits = [model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 :] for prompt, reply in texts]
    return torch.cat(logits).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run of `shorten` or `demo`")
    parser.add_argument("--responses", type=int, default=100)
    arguments = parser.parse_args()
    run = RunFolder(arguments.run)
    original, chat = run.record().configs[0]["model"], ChatFormat.load(str(run.model))
    lines = (run.path / "test/after/samples.jsonl").read_text().splitlines()[: arguments.responses]
    rows = [json.loads(line) for line in lines]
    prompts = [chat.prompt([{"role": "user", "content": row["problem"]}]).token_ids for row in rows]
    texts = [(prompt, chat.encode(row["response"])) for prompt, row in zip(prompts, rows, strict=True)]

    trained = log_probs(str(run.master), texts, torch.float32)
    ways = {
        "The original": (original, torch.float32),
        "A cast to bf16": (str(run.master), torch.bfloat16),
        "The export": (str(run.model), torch.float32),
    }
    kl = {
        way: (trained.exp() * (trained - log_probs(name, texts, cast))).sum(-1).mean().item()
        for way, (name, cast) in ways.items()
    }
    print("| Weights | KL from the unrounded model | Share of the original's |\n|---|---|---|")
    for way, divergence in kl.items():
        print(f"| {way} | {divergence:.5f} | {divergence / kl['The original']:.3%} |")
    sys.exit(kl["The export"] >= TARGET * kl["The original"])


if __name__ == "__main__":
    main()
