"""A user's reward function, called the way TRL calls it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, PlainSerializer, PositiveFloat

from tersely.algorithms.rewards import Reward
from tersely.core.errors import InputError, first_line
from tersely.core.values import Group, Message
from tersely.plugins.user_code import Overdue, await_result, call_within, load_object, reference_to

Function = Annotated[
    Callable[..., Any],
    BeforeValidator(lambda value: load_object(value) if isinstance(value, str) else value),
    PlainSerializer(reference_to),
]


class FunctionReward(Reward):
    """This reward calls your `function(prompts, completions, completion_ids, gold, **columns)` once a group.

    Each argument is a list with an entry for each response. As in TRL, prompts and completions are lists of
    messages if the data holds messages, and strings otherwise.

    Attributes:
        function: The function, or its name as FILE.py:FUNCTION.
        timeout: The seconds that one call may take. After that the run saves its finished steps, and stops.
    """

    kind: ClassVar[str] = "function"
    function: Function
    timeout: PositiveFloat = 600.0

    def score(self, group: Group) -> Sequence[float | None]:
        offered = _arguments(group)
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {name: value for name, value in offered.items() if takes_all or name in parameters}
        try:
            values = call_within(self.timeout, lambda: await_result(self.function(**arguments)))
        except Overdue:
            raise InputError(
                f"The reward function {reference_to(self.function)} gave no result for problem "
                f"{group.problem.id} in {self.timeout:g} s. Fix it or raise its `timeout`, and add --resume "
                "to keep what was trained."
            ) from None
        except (Exception, SystemExit) as error:
            raise InputError(
                f"The reward function {reference_to(self.function)} failed on problem {group.problem.id} "
                f"({type(error).__name__}: {first_line(error)}). It is offered: {', '.join(offered)}. "
                "Fix it, and add --resume to keep what was trained."
            ) from error
        return values  # type: ignore[no-any-return]


def _arguments(group: Group) -> dict[str, list[Any]]:
    """Build every argument that a reward function may ask for, each with one entry for each response."""
    problem, size = group.problem, len(group.rollouts)
    prompt: object = problem.question
    completions: list[Any] = [rollout.text for rollout in group.rollouts]
    if problem.conversational:
        prompt = list(problem.messages)
        completions = [[Message(role="assistant", content=text)] for text in completions]
    return {
        "gold": [problem.gold] * size,
        **{name: [value] * size for name, value in problem.row.items()},
        "prompts": [prompt] * size,
        "completions": completions,
        "completion_ids": [list(rollout.token_ids) for rollout in group.rollouts],
    }
