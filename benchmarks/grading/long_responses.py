"""The 500 long responses to MATH-500 that PM4GRPO's authors publish (Thrillcrazyer/THIP on GitHub)."""

import ast
import json
from pathlib import Path


def read_responses(file: Path) -> list[tuple[str, str]]:
    """Each response, and the problem's own solution."""
    rows = [json.loads(line) for line in file.read_bytes().splitlines()]
    responses = (
        ast.literal_eval(r["response"]) if isinstance(r["response"], str) else r["response"] for r in rows
    )
    return [(response[0], row["solution"]) for response, row in zip(responses, rows, strict=True)]
