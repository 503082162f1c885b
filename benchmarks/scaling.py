"""How time and memory grow with the length of a response, and with the problems in a step."""

import argparse
import sys
import time
from types import SimpleNamespace

from common import MODEL, in_own_process, last_step, peak_gb, read_rows

LENGTH, VOCABULARY = 16_384, 151_936


def long_update() -> tuple[float, float]:
    """One update of a narrow random Qwen2, at the default settings. Dense logits alone would take 10 GB."""
    import torch
    from transformers import AutoModelForCausalLM, Qwen2Config

    from tersely.algorithms.losses import Clipped
    from tersely.core.values import Example
    from tersely.hardware.device import Hardware
    from tersely.hardware.settings import HardwareSettings
    from tersely.learner.learner import Learner
    from tersely.learner.settings import LearnerSettings

    shape = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = AutoModelForCausalLM.from_config(Qwen2Config(vocab_size=VOCABULARY, num_hidden_layers=2, **shape))
    hardware = Hardware.detect(HardwareSettings(device="cpu"))
    learner = Learner(model.eval(), SimpleNamespace(vocab_size=VOCABULARY), LearnerSettings(), hardware)
    token_ids = tuple(torch.randint(VOCABULARY, (100 + LENGTH,)).tolist())
    start = time.perf_counter()
    update = learner.update([Example(token_ids[:100], token_ids[100:], weight=1 / LENGTH)], Clipped(), 1e-6)
    assert update.applied
    return peak_gb(), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="gsm8k", help="GSM8K, as a hub name or a file")
    parser.add_argument("--problems", type=int, default=4, help="in the smaller step")
    parser.add_argument("--max-tokens", type=int, default=24)
    arguments = parser.parse_args()

    peak, seconds = in_own_process(long_update)
    print(f"One update on {LENGTH:,} tokens: {peak:.2f} GB at its peak, {seconds:.0f} s.", flush=True)
    small, large = (
        in_own_process(last_step, MODEL, read_rows(arguments.data, count), 1, arguments.max_tokens)
        for count in (arguments.problems, 10 * arguments.problems)
    )
    slower, larger = (large[figure] / small[figure] for figure in ("seconds", "peak_gb"))
    print(
        f"Ten times the problems: {slower:.1f}x the time, and {larger:.2f}x the memory "
        f"({large['peak_gb']:.1f} GB)."
    )
    sys.exit(peak > 3 or slower > 11 or larger > 1.3)


if __name__ == "__main__":
    main()
