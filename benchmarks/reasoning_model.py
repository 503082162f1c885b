"""A real reasoning model on a CPU: its evaluation beside an earlier commit's, decoding, and a LoRA update.

It also holds the fast path's log-probs against those of plain transformers. Each part runs in a process of
its own, and the whole takes under an hour on two cores with a bf16 unit. Keep the machine otherwise idle.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from against_commit import ROOT, source_of
from common import in_own_process, peak_gb, read_rows

from tersely.algorithms.losses import Clipped
from tersely.config.resolve import resolve_train
from tersely.core.values import Example
from tersely.hardware.device import Hardware
from tersely.hardware.matmul import fastest_linear
from tersely.hardware.settings import HardwareSettings
from tersely.inference.build import build_sampler
from tersely.inference.builtin.block_manager import BlockManager
from tersely.inference.sampler import Completion, Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.learner.learner import Learner
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import load_model
from tersely.models.saved.original import load_frozen
from tersely.trainer.memory import check_memory, expected_device, workload

PARTS = ("evaluation", "decoding", "update", "log-probs")
PROBLEMS, TOKEN_LIMIT = 16, 1024
ROWS, CONTEXTS = (1, 4, 8, 16, 32, 64), (500, 2000)
GROUP_SIZE, SHORTEST, LONGEST = 8, 300, 900
SPEED_UP, PEAK_GB, DECODING_SHARE, UPDATE_SHARE, LOG_PROB_GAP = 2.5, 9.0, 0.75, 0.65, 1e-3

EVALUATE = """
import json, resource, sys, tempfile, time
start = time.perf_counter()
import tersely
with tempfile.TemporaryDirectory() as folder:
    result = tersely.evaluate(out=folder + "/out", **json.loads(sys.argv[1]))
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
print(json.dumps([result.mean_tokens * result.problems, time.perf_counter() - start, peak, result.pass_at_1]))
"""


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def matmuls_alone(model: torch.nn.Module, rows: int, hardware: Hardware) -> Callable[[], None]:
    """Make one forward pass of nothing but the matmuls, by the fastest means that there is."""
    weights = [w.detach() for name, w in model.named_parameters() if w.ndim == 2 and ".lora_" not in name]
    inputs = {depth: torch.randn(rows, depth).to(hardware.dtype) for depth in {w.shape[1] for w in weights}}

    def run() -> None:
        for weight in weights:
            fastest_linear(inputs[weight.shape[1]], weight)

    return run


def evaluation(arguments: argparse.Namespace, _: Hardware) -> bool:
    """Time the whole command, from its start, with this tree and with the commit."""
    options = {"model": arguments.model, "data": arguments.data, "limit": PROBLEMS, "samples": 1}
    options |= {"max_tokens": TOKEN_LIMIT, "settings": {"hardware.precision": arguments.precision}}
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for name, source in (
            ("now", ROOT / "src"),
            (arguments.commit, source_of(arguments.commit, Path(folder))),
        ):
            command = [sys.executable, "-c", EVALUATE, json.dumps(options)]
            output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(source)})
            tokens, seconds, peak, accuracy = json.loads(output)
            found.append((tokens / seconds, peak))
            figures = f"{tokens / seconds:.1f} tokens/s, peak {peak:.1f} GB, accuracy {accuracy:.0%}"
            print(f"Evaluation, {name}: {tokens:.0f} tokens in {seconds:.0f} s, {figures}", flush=True)
    (now, peak), (before, _) = found
    print(f"Evaluation: {now / before:.2f} times as fast.")
    return now >= SPEED_UP * before and peak <= PEAK_GB


@torch.inference_mode()
def decoding(arguments: argparse.Namespace, hardware: Hardware) -> bool:
    """Time single steps of responses that share nothing, in turn with their matmuls alone."""
    model, chat = load_frozen(arguments.model), ChatFormat.load(arguments.model)
    runner, shares = build_sampler(model, chat, SamplerSettings(), hardware).runner, {}
    runner.decode_steps = 1  # no drafts, whose worth depends on the text
    print("| Context | Rows | Tokens/s | Matmuls alone | Share |\n|---|---|---|---|---|")
    for context in CONTEXTS:
        for rows in ROWS:
            count = rows * (context // runner.block_size + 2)
            blocks, sequences = BlockManager(count, runner.block_size), []
            for row in range(rows):
                (completion,) = Completion.start(Request((row,), 1, 2 * context, row))
                completion.extend([row] * context, [], ())
                sequences.append(blocks.allocate(completion))
            with runner.kv_cache(count):
                runner._cache._memory.fill_(0.1)
                works = (
                    (lambda own=sequences: runner.decode(own, Sampling())),
                    matmuls_alone(model, rows, hardware),
                )
                step, limit = map(median, zip(*([*map(seconds_of, works)] for _ in range(7)), strict=True))
            shares[context, rows] = limit / step
            print(
                f"| {context} | {rows} | {rows / step:.1f} | {rows / limit:.1f} | {limit / step:.0%} |",
                flush=True,
            )
    return shares[CONTEXTS[0], 32] >= DECODING_SHARE


def update(arguments: argparse.Namespace, hardware: Hardware) -> bool:
    """Time an update on one group, under the run's own memory plan. Only the responses' tokens count."""
    chat, draw = ChatFormat.load(arguments.model), random.Random(0)
    prompt = chat.prompt(read_rows(arguments.data, 1)[0]["prompt"]).token_ids
    lengths = [draw.randint(SHORTEST, LONGEST) for _ in range(GROUP_SIZE)]
    examples = [Example(prompt, tuple(draw.choices(range(chat.vocab_size), k=length))) for length in lengths]
    flags = {"model": arguments.model, "data": "", "max_tokens": LONGEST, "learner.lora_rank": 16}
    config = resolve_train(
        "lead", flags | {"hardware.precision": arguments.precision}, detect_profile=lambda _: "cpu"
    )
    work = workload(config, len(prompt) + LONGEST)
    plan = check_memory(config, work, expected_device(config, work)).plan
    settings = config.learner.model_copy(update={"micro_batch_tokens": plan.micro_batch_tokens})
    learner = Learner(load_frozen(arguments.model), chat, settings, hardware)
    learner.update(examples[:4], Clipped(), 1e-9)
    matmuls = matmuls_alone(learner.model, 512, hardware)
    passes = [seconds_of(matmuls), seconds_of(matmuls)]
    rate = sum(lengths) / seconds_of(lambda: learner.update(examples, Clipped(), 1e-9))
    limit = 512 / median([*passes, seconds_of(matmuls)]) / 2  # frozen weights need one matmul each way
    print(
        f"LoRA update in micro-batches of {plan.micro_batch_tokens}: {rate:.1f} tokens/s, "
        f"{rate / limit:.0%} of the matmul limit of {limit:.1f}, peak {peak_gb():.1f} GB."
    )
    return rate >= UPDATE_SHARE * limit


@torch.no_grad()
def log_probs(arguments: argparse.Namespace, hardware: Hardware) -> bool:
    """Compare the sampler and the learner, at both precisions, with transformers in fp32."""
    chat, found = ChatFormat.load(arguments.model), []
    requests = [
        Request(chat.prompt(row["prompt"]).token_ids, 1, 48, 0) for row in read_rows(arguments.data, 2)
    ]
    for own in dict.fromkeys([Hardware(hardware.device, torch.float32), hardware]):
        settings = resolve_train(
            "lead", {"model": "", "data": "", "learner.lora_rank": 16}, detect_profile=lambda _: "cpu"
        )
        learner = Learner(load_frozen(arguments.model), chat, settings.learner, own)
        groups = build_sampler(learner.model, chat, SamplerSettings(), own).generate(requests, Sampling())
        examples = [Example(one.request.prompt_ids, tuple(one.token_ids)) for (one,) in groups]
        sampled = torch.tensor([value for (one,) in groups for value in one.log_probs])
        found.append((own, examples, {"sampler": sampled, "learner": torch.cat(learner.log_probs(examples))}))
    del learner
    plain, gaps = load_model(arguments.model, torch.float32), []
    for own, examples, parts in found:
        exact = []
        for example in examples:
            ids, count = torch.tensor([example.prompt_ids + example.token_ids]), len(example.token_ids)
            logits = plain(ids[:, :-1], use_cache=False).logits[0, -count:, : chat.vocab_size]
            exact.append(logits.log_softmax(-1)[range(count), ids[0, -count:]])
        for name, values in parts.items():
            gap = (values - torch.cat(exact)).abs()
            gaps += [float(gap.max())] * (own.dtype == torch.float32)
            print(f"Log-prob gap, {name} in {own.precision}: mean {gap.mean():.1e}, most {gap.max():.1e}")
    return max(gaps) <= LOG_PROB_GAP


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--data", default="gsm8k", help="GSM8K, as a hub name or a file")
    parser.add_argument("--commit", default="505e70d", help="the commit whose evaluation is timed too")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    hardware = Hardware.detect(HardwareSettings(device="cpu", precision=arguments.precision))
    print(f"{hardware}, {torch.get_num_threads()} threads", flush=True)
    parts = dict(zip(PARTS, (evaluation, decoding, update, log_probs), strict=True))
    missed = [name for name in arguments.parts if not in_own_process(parts[name], arguments, hardware)]
    sys.exit(f"Missed its target: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
