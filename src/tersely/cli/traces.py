"""Showing a mined tree and an alignment."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Table
from rich.tree import Tree as Branches

from tersely import Conformance
from tersely.algorithms.process_mining.tree import Operator, Tree
from tersely.cli.output import console

_OPERATORS = {
    Operator.SEQUENCE: "in this order",
    Operator.CHOICE: "one of",
    Operator.PARALLEL: "all of, interleaved",
    Operator.LOOP: "loop: the first, with the second between rounds",
}
_NOTES = {
    "matched": "",
    "deleted": "no place for it",
    "inserted": "missing",
}


def as_row(result: Conformance) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name not in ("student", "teacher")} | {
        "tree": str(result.tree)
    }


def explain(results: Sequence[Conformance]) -> None:
    for number, result in enumerate(results, 1):
        console.print(
            f"Row {number}: score {result.score:.3f} (fitness {result.fitness:.3f}, precision "
            f"{result.precision:.3f}, overlap {result.overlap:.3f}; {result.deviations} deviations)",
            style="bold",
        )
        root = Branches(f"The student's process, from {len(result.student)} steps")
        _grow(root, result.tree)
        table = Table("Teacher", "Student's process", "Deviation", box=box.SIMPLE_HEAD, pad_edge=False)
        for move in result.alignment():
            sides = ("-" if move.kind == lacking else move.activity for lacking in ("inserted", "deleted"))
            table.add_row(*sides, _NOTES[move.kind], style="" if move.kind == "matched" else "yellow")
        console.print(root, table)


def _grow(parent: Branches, tree: Tree) -> None:
    branch = parent.add(_OPERATORS[tree.operator] if tree.operator else tree.activity or "(nothing)")
    for child in tree.children:
        _grow(branch, child)
