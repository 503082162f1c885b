"""The demo's task: one-step word problems with small numbers, each with a worked solution.

The training and validation splits share no wording with each other or with the test split.
"""

import random
import tomllib
from pathlib import Path
from typing import Any

from tersely.seeds import derive_seed

SIZES = {"train": 2000, "validation": 200, "test": 200}

_WORDINGS = Path(__file__).with_name("word_problems.toml")


def generate(split: str) -> list[dict[str, Any]]:
    """Generate the same distinct rows on every machine, with the operations taking turns."""
    book = tomllib.loads(_WORDINGS.read_text(encoding="utf-8"))
    operations = list(book["operations"])
    draw = random.Random(derive_seed("word problems", split))
    rows: dict[str, dict[str, Any]] = {}
    while len(rows) < SIZES[split]:
        operation = operations[len(rows) % len(operations)]
        wordings = book["operations"][operation]
        wording = draw.randrange(len(wordings[split]))
        a, b, answer = _numbers(operation, draw)
        name, friend = draw.sample(book["names"], 2)
        fields = {"a": a, "b": b, "c": answer, "name": name, "friend": friend}
        fields["things"] = draw.choice(book["things"])
        question = wordings[split][wording].format(**fields)
        rows[question] = {
            "question": question,
            "answer": answer,
            "solution": wordings["solution"].format(**fields),
            "operation": operation,
            "wording": f"{split}-{operation}-{wording}",
            "difficulty": 1 + operations.index(operation),
        }
    return list(rows.values())


def _numbers(operation: str, draw: random.Random) -> tuple[int, int, int]:
    """Draw the two operands and the result."""
    if operation in ("add", "subtract"):
        x, y = draw.randint(2, 12), draw.randint(2, 9)
        return (x, y, x + y) if operation == "add" else (x + y, y, x)
    x, y = draw.randint(2, 9), draw.randint(2, 6)
    return (x, y, x * y) if operation == "multiply" else (x * y, y, x)
