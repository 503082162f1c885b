"""Train a reasoning model to be right more often in far fewer tokens."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from tersely.errors import InputError, ServiceError

if TYPE_CHECKING:
    from tersely.evaluation.comparison import Comparison
    from tersely.evaluation.statistics import Evaluation
    from tersely.grading.grader import grade
    from tersely.models.memory_plan import Memory
    from tersely.workflows.check import Check, check
    from tersely.workflows.compare import compare
    from tersely.workflows.conformance import Conformance, conformance
    from tersely.workflows.demo import Demo, demo
    from tersely.workflows.estimate import estimate
    from tersely.workflows.evaluate import Suite, evaluate, evaluate_sets
    from tersely.workflows.job import Run
    from tersely.workflows.label import Labels, label
    from tersely.workflows.merge import Merge, merge
    from tersely.workflows.proof import Proof
    from tersely.workflows.recipes import recipes
    from tersely.workflows.report import report
    from tersely.workflows.rescue import Rescue, rescue
    from tersely.workflows.shorten import shorten
    from tersely.workflows.train import sft, train

__version__ = version("tersely")
__all__ = [
    "Check",
    "Comparison",
    "Conformance",
    "Demo",
    "Evaluation",
    "InputError",
    "Labels",
    "Memory",
    "Merge",
    "Proof",
    "Rescue",
    "Run",
    "ServiceError",
    "Suite",
    "check",
    "compare",
    "conformance",
    "demo",
    "estimate",
    "evaluate",
    "evaluate_sets",
    "grade",
    "label",
    "merge",
    "recipes",
    "report",
    "rescue",
    "sft",
    "shorten",
    "train",
]

# Imported on first use, because torch takes seconds to load and not every command needs it.
_MODULES = {
    "evaluation.statistics": ("Evaluation",),
    "grading.grader": ("grade",),
    "workflows.conformance": ("Conformance", "conformance"),
    "workflows.label": ("Labels", "label"),
    "models.memory_plan": ("Memory",),
    "workflows.estimate": ("estimate",),
    "workflows.check": ("Check", "check"),
    "workflows.demo": ("Demo", "demo"),
    "workflows.evaluate": ("Suite", "evaluate", "evaluate_sets"),
    "evaluation.comparison": ("Comparison",),
    "workflows.compare": ("compare",),
    "workflows.proof": ("Proof",),
    "workflows.report": ("report",),
    "workflows.shorten": ("shorten",),
    "workflows.job": ("Run",),
    "workflows.merge": ("Merge", "merge"),
    "workflows.recipes": ("recipes",),
    "workflows.rescue": ("Rescue", "rescue"),
    "workflows.train": ("sft", "train"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'tersely' has no attribute '{name}'")
        return getattr(import_module(f"tersely.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
