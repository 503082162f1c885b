"""The verifier that calls a user's function."""

import math
import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any, ClassVar

from pydantic import Field

from tersely.core.values import Grade, Problem
from tersely.plugins.user_code import await_result, reference_to
from tersely.verifiers.verifier import Verifier


class FunctionVerifier(Verifier):
    """This verifier calls your `function(reply, row)`, which may be async.

    The function returns true or false, or a score, or a pair of one of those and a reason.

    Attributes:
        threshold: The least score that is correct.
    """

    kind: ClassVar[str] = "FILE.py:FUNCTION"
    function: Callable[..., Any] = Field(exclude=True)
    threshold: float = 1.0

    def verify(self, reply: str, problem: Problem) -> Grade:
        returned = await_result(self.function(reply.strip(), deepcopy(problem.row)))
        if isinstance(returned, Grade):
            return returned
        score, reason = returned if isinstance(returned, tuple) and len(returned) == 2 else (returned, "")
        correct = self._passes(score)
        return Grade("correct" if correct else "wrong", reply.strip(), "" if correct else str(reason or ""))

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"kind": reference_to(self.function)}

    @property
    def source(self) -> Any:
        return self.function

    def _passes(self, score: Any) -> bool:
        score = score.item() if hasattr(score, "item") else score  # a numpy or torch scalar
        if score is None or isinstance(score, bool | re.Match):
            return bool(score)
        # The text "False" is true in Python, so only numbers are read as scores.
        if not hasattr(score, "__float__") or math.isnan(score):
            raise TypeError(f"it returned {score!r:.60}, and not true, false or a number")
        return float(score) >= self.threshold
