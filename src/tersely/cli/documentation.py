"""Reading what docstrings say, so that `--help` and the manual's reference pages never repeat it."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import tersely


def section(docstring: str | None, title: str) -> dict[str, str]:
    """Parse a section such as `Args:` into each name's description."""
    found = re.search(rf"^{title}:\n((?: +.*\n?)+)", inspect.cleandoc(docstring or ""), re.MULTILINE)
    entries = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", found[1] if found else "", re.MULTILINE)
    return {name: " ".join(text.split()) for name, text in entries}


def argument_help(function: Callable[..., Any]) -> dict[str, str]:
    """Describe each argument, following a docstring's pointer to the function whose arguments it shares."""
    shared = re.search(r"are\s+those\s+of\s+`(\w+)`", function.__doc__ or "")
    return (argument_help(getattr(tersely, shared[1])) if shared else {}) | section(function.__doc__, "Args")
