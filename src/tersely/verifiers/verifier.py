"""The interface through which every response is graded."""

from abc import ABC, abstractmethod

from tersely.types import Grade, Problem


class Verifier(ABC):
    """A verifier decides whether a response is correct. Several threads call it at once."""

    @abstractmethod
    def grade(self, response: str, problem: Problem, *, opens_thinking: bool = False) -> Grade:
        """Grade a finished response. `opens_thinking` says that its prompt ended inside a think tag."""

    def same_answer(self, first: str, second: str) -> bool:
        """Tell whether two extracted answers count as one in a majority vote."""
        return first == second
