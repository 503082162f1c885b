"""Time and memory to read a million problems, beside 100,000."""

import json
import sys
import tempfile
import time
from pathlib import Path

from common import in_own_process, peak_gb

import tersely


def read(file: Path) -> tuple[float, float]:
    check = tersely.check  # loads its modules
    before, start = peak_gb(), time.perf_counter()
    check(file)
    return time.perf_counter() - start, peak_gb() - before


def measure(count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "problems.jsonl")
        with path.open("w") as file:
            for n in range(count):
                question = f"Ana has {n} apples and buys 7 more. How many apples does she have now?"
                file.write(json.dumps({"question": question, "answer": n + 7}) + "\n")
        return in_own_process(read, path)


def main() -> None:
    small, large = measure(100_000), measure(1_000_000)
    slower, larger = (after / before for before, after in zip(small, large, strict=True))
    print(
        f"A million problems: {large[0]:.0f} s and {large[1]:.2f} GB, {slower:.1f}x and {larger:.1f}x those "
        "of 100,000."
    )
    sys.exit(max(slower, larger) > 12)


if __name__ == "__main__":
    main()
