"""Process trees, in which each activity occurs in one leaf at most."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

Trace = Sequence[str]


class Operator(Enum):
    SEQUENCE = "->"
    CHOICE = "X"
    PARALLEL = "+"
    LOOP = "*"  # children (do, redo): do, then redo and do again any number of times


@dataclass(frozen=True, eq=False)
class Tree:
    """A process tree is an operator over children, or an activity, or else the silent step tau."""

    operator: Operator | None = None
    children: tuple["Tree", ...] = ()
    activity: str | None = None

    @cached_property
    def alphabet(self) -> frozenset[str]:
        own = frozenset(() if self.activity is None else (self.activity,))
        return own.union(*(child.alphabet for child in self.children))

    @cached_property
    def shortest_run(self) -> int:
        lengths = [child.shortest_run for child in self.children]
        if self.operator is None:
            return len(self.alphabet)
        if self.operator is Operator.CHOICE:
            return min(lengths)
        return lengths[0] if self.operator is Operator.LOOP else sum(lengths)

    def __str__(self) -> str:
        if self.operator is None:
            return "tau" if self.activity is None else self.activity
        return f"{self.operator.value}({', '.join(map(str, self.children))})"


TAU = Tree()


def combine(operator: Operator, *children: Tree) -> Tree:
    """Build a node. A child with the same operator is replaced by its children, which changes no run."""
    if operator is not Operator.LOOP:
        children = tuple(
            inner for c in children for inner in (c.children if c.operator is operator else (c,))
        )
    return children[0] if len(children) == 1 else Tree(operator, children)
