"""The grader beside math-verify on numeric answers, and its slowest time on inputs made to stall it."""

import random
import sys
import time
from collections.abc import Callable

from math_verify import parse, verify

import tersely

NUMBERS = [str(number) for number in range(250)]
HOSTILE = [
    ("7", r"\boxed{9^{9^{9^9}}}"),
    ("7", r"\boxed{(10^{8})!}"),
    ("x", r"\boxed{(x+y+z+w+1)^{90}-(x+y+z+w+2)^{90}}"),
    ("x", r"\boxed{\int_0^1 e^{\sin(x^x)} \tan(x^7) dx}"),
    ("2", r"\boxed{\sqrt{2}^{\sqrt{99999}^{99}}}"),
    ("2", r"\boxed{\sum_{k=1}^{10^9} k^k}"),
    ("1", "\\boxed{" + "\\sqrt{1+" * 90 + "1" + "}" * 91),
    (",".join(NUMBERS), "\\boxed{" + ",".join(NUMBERS[::-1]) + "}"),
    (
        ",".join(f"x^{n}" for n in range(99)),
        "\\boxed{" + ",".join(f"x^{n}+0" for n in range(99, 0, -1)) + "}",
    ),
    *(
        ("1", piece * 500_000)
        for piece in ("\\boxed{", "\\boxed{1}", "<answer>", "The answer is ", "1", "1,", "$", " ")
    ),
    *(
        ("1", "\\boxed{" + piece * (990 // len(piece)) + "}")
        for piece in ("1 ", "(", "\\text{a}", "9!", "1\\pm")
    ),
]


def numeric_cases(count: int) -> list[tuple[str, str]]:
    draw = random.Random(0)
    forms = ("{}", "{}.5", "-{}", r"\frac{{{}}}{{7}}")
    golds = [(draw.choice(forms), draw.randint(1, 9999)) for _ in range(count)]
    return [
        (
            form.format(n),
            f"First we add, then we divide. So it is $\\boxed{{{form.format(n + draw.randint(0, 1))}}}$.",
        )
        for form, n in golds
    ]


def timed(work: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def main() -> None:
    def peer(response: str, gold: str) -> bool:
        return verify(parse(f"${gold}$"), parse(response))

    start_up = timed(tersely.grade, r"\boxed{x+x}", "2x")
    peer("1", r"\frac{1}{2}")
    cases = numeric_cases(1000)
    ours, theirs = (
        sum(timed(work, response, gold) for gold, response in cases) for work in (tersely.grade, peer)
    )
    slowest = max(
        timed(lambda r=response, g=gold, m=mode: tersely.grade(r, g, extract=m))
        for gold, response in HOSTILE
        for mode in ("committed", "last-number")
    )
    print(f"Numeric answers: {ours:.3f} ms each, against math-verify's {theirs:.3f}: {theirs / ours:.1f}x.")
    print(
        f"Slowest of {len(HOSTILE)} hostile inputs: {slowest:.2f} s. The worker's one start: {start_up:.1f} "
        "s."
    )
    sys.exit(theirs < 5 * ours or slowest > 1)


if __name__ == "__main__":
    main()
