"""Peak memory of `tersely merge` on two random models, the second ten times the size of the first.

The bound is 1 GB plus four times the largest tensor. Each merge runs in a process of its own.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WIDTH, VOCABULARY, LAYER_ROWS = 1024, 32_768, 16_384
LARGEST_GB = 2 * WIDTH * VOCABULARY / 1e9


def write_models(folder: Path, layers: int) -> None:
    import torch
    from safetensors.torch import save_file

    rows = {"model.embed_tokens.weight": VOCABULARY} | {
        f"model.layers.{i}.weight": LAYER_ROWS for i in range(layers)
    }
    tensors = {name: torch.randn(count, WIDTH).bfloat16() for name, count in rows.items()}
    for name in ("base", "trained"):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps({}))
        save_file(tensors, folder / name / "model.safetensors")
        for tensor in tensors.values():
            tensor += 0.01 * torch.randn(tensor.shape)


def measure(layers: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        # A child inherits its parent's peak, so this process never holds the models.
        subprocess.run([sys.executable, __file__, folder, str(layers)], check=True)
        flags = ["--base", "base", "--trained", "trained", "--out", "out"]
        start = time.perf_counter()
        merge = subprocess.Popen(
            [sys.executable, "-m", "tersely", "merge", *flags], cwd=folder, stdout=sys.stderr
        )
        _, status, usage = os.wait4(merge.pid, 0)
        if status:
            sys.exit("The merge failed.")
        return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9, time.perf_counter() - start


def main() -> None:
    bound = 1 + 4 * LARGEST_GB
    results = {layers: measure(layers) for layers in (3, 48)}
    print("| Weights | Peak GB | Share of the bound | Seconds |\n|---|---|---|---|")
    for layers, (peak, seconds) in results.items():
        weights = WIDTH * (VOCABULARY + layers * LAYER_ROWS)
        print(f"| {weights / 1e6:.0f}M | {peak:.2f} | {peak / bound:.2f} | {seconds:.0f} |")
    sys.exit(max(peak for peak, _ in results.values()) > bound)


if __name__ == "__main__":
    write_models(Path(sys.argv[1]), int(sys.argv[2])) if sys.argv[1:] else main()
