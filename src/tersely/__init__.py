"""Train a reasoning model to be right more often in far fewer tokens."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from tersely.errors import InputError

if TYPE_CHECKING:
    from tersely.evaluation.statistics import Evaluation
    from tersely.grading.grader import grade
    from tersely.workflows.demo import Demo, demo
    from tersely.workflows.evaluate import evaluate
    from tersely.workflows.recipes import recipes
    from tersely.workflows.train import Run, train

__version__ = version("tersely")
__all__ = ["Demo", "Evaluation", "InputError", "Run", "demo", "evaluate", "grade", "recipes", "train"]

# Imported on first use, because torch takes seconds to load and not every command needs it.
_HOMES = {
    "Demo": "workflows.demo",
    "Evaluation": "evaluation.statistics",
    "Run": "workflows.train",
    "demo": "workflows.demo",
    "evaluate": "workflows.evaluate",
    "grade": "grading.grader",
    "recipes": "workflows.recipes",
    "train": "workflows.train",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tersely' has no attribute '{name}'")
        return getattr(import_module(f"tersely.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
