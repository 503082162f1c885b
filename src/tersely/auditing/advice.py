"""What to do about each task: switch an option on, train, or leave it alone."""

from tersely.auditing.result import Action, Option, TaskTraffic
from tersely.config.goal import Goal
from tersely.verdict.doubts import RIGHT_ENOUGH
from tersely.verdict.tasks import MOST_UNTESTED

GOAL = Goal(cut=20, max_loss=2)  # what an option must measure to be advised

_MUCH_THINKING = 1 / 3  # of a task's generated tokens
_LONG = 100  # tokens, of a reply whose answer is all that is graded
_NEGLIGIBLE = 0.01  # of all generated tokens
_SWITCHES = {
    "off": "Switch thinking off",
    "brief": "Switch on an instruction to be brief",
    "low": "Switch to reasoning_effort=low",
    "budget": "Switch on a thinking budget",
}


def advise(task: TaskTraffic, all_tokens: int, tried: tuple[float, float] | None) -> tuple[Action, str]:
    """Give the action for a task, and its reason.

    `tried` holds the model's mean tokens on the task's sample and the thinking among them, if it was tried.
    """
    if best := max(filter(_is_free, task.options), key=lambda option: option.token_cut, default=None):
        low, high = (100 * bound for bound in best.accuracy_change_ci)
        unsure = " So small a sample does not prove that, so first try it with a larger --limit."
        return "switch on", (
            f"{_SWITCHES[best.name]}. When it is {best.description}, the model takes {best.token_cut:.0%} "
            f"fewer tokens, and its accuracy changes by {low:+z.1f} to {high:+z.1f} "
            f"points.{unsure * (best.status != 'held')}"
        )
    logged = task.completion_tokens / task.requests, task.thinking_tokens / task.requests
    tokens, thinking = logged if logged[1] or not tried else tried
    needs_a_judge = task.gradable < (1 - MOST_UNTESTED) * task.requests
    if not tokens:
        return (
            "leave alone",
            "Leave it alone for now: the log has no responses. Give --model to measure them.",
        )
    if 0 < task.completion_tokens < _NEGLIGIBLE * all_tokens:
        return "leave alone", f"Leave it alone: it takes under {_NEGLIGIBLE:.0%} of the generated tokens."
    if thinking < _MUCH_THINKING * tokens and (needs_a_judge or tokens < _LONG):
        share = f"{thinking / tokens:.0%} of its {tokens:,.0f} tokens a request"
        return "leave alone", f"Leave it alone: thinking takes only {share}, and the rest is its reply."
    cause = f"thinking takes {thinking / tokens:.0%} of its" if thinking else "it generates"
    advice = [f"Train, with `tersely shorten`: {cause} {tokens:,.0f} tokens a request."]
    if needs_a_judge:
        advice.append("That needs a judge, since its replies are free text or code without tests.")
    elif task.options and task.options[0].accuracy_before <= RIGHT_ENOUGH:
        advice.append("First see why the model next to never gives the logged answer, with `tersely check`.")
    elif task.options:
        advice.append("No option that needs no training saved a fifth of them at the same accuracy.")
    elif not tried:
        advice.append("First give this audit --model or --url, since a setting may do as well.")
    return "train", " ".join(advice)


def _is_free(option: Option) -> bool:
    loss = round(100 * (option.accuracy_before - option.accuracy_after), 6)
    return (
        option.token_cut >= GOAL.cut / 100 and loss <= GOAL.max_loss and option.accuracy_after > RIGHT_ENOUGH
    )
