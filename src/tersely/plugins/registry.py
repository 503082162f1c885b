"""The base class of parts, and how a part is built from a config and written back to one."""

import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from tersely.chat.models import ChatModelSettings
from tersely.core.errors import suggest
from tersely.core.options import Options
from tersely.core.values import Plan
from tersely.plugins.user_code import load_object, reference_to


class Part(Options):
    """A part is a formula with its options.

    A config names a built-in part by its `kind`, and a user's own as FILE.py:CLASS.
    """

    kind: ClassVar[str]

    def check(self, plan: Plan) -> None:
        """Raise `InputError` if the part cannot work in this run."""

    def chat_models(self) -> list[ChatModelSettings]:
        """List the models that the part will ask, so that the run can try them before it starts."""
        return [value for _, value in self if isinstance(value, ChatModelSettings)]

    def describe(self) -> dict[str, Any]:
        """Return the config table that builds this part again."""
        name = self.kind if is_built_in(type(self)) else reference_to(type(self))
        return {"kind": name, **self.model_dump(mode="json")}


P = TypeVar("P", bound=Part)


def built_in(slot: type[P]) -> dict[str, type[P]]:
    """Return the built-in parts that can fill a slot, by their kinds."""
    found = {slot.kind: slot} if is_built_in(slot) else {}
    for subclass in slot.__subclasses__():
        found |= built_in(subclass)
    return found


def build_part(slot: type[P], spec: object, loaded: type | None = None) -> P:
    """Build a part for `slot`, from a kind, a table with a `kind` key, or the part itself.

    `loaded` is the kind's class, if the caller has it already. An unknown kind, a class that does not fit the
    slot and a bad option each raise `ValueError`.
    """
    if isinstance(spec, slot):
        return spec
    options = dict(spec) if isinstance(spec, Mapping) else {"kind": spec}
    kind = options.pop("kind", None)
    known = built_in(slot)
    if not isinstance(kind, str):
        raise ValueError(f"it needs a kind. {suggest('', known)}")
    if kind in known:
        return known[kind].model_validate(options)
    if not loaded and ":" not in kind:
        raise ValueError(f"unknown kind '{kind}'. {suggest(kind, known)} Name your own as FILE.py:CLASS.")
    part = loaded or load_object(kind)
    if not (isinstance(part, type) and issubclass(part, slot)):
        raise ValueError(
            f"'{kind}' does not fit this slot. Make it a subclass of tersely.parts.{slot.__name__}."
        )
    if inspect.isabstract(part):
        raise ValueError(f"'{kind}' is incomplete. Give it the method {min(part.__abstractmethods__)}().")
    return part.model_validate(options)


def is_built_in(part: type) -> bool:
    """Tell whether a class is one of Tersely's own parts, and neither a base class nor a user's."""
    return part.__module__.startswith("tersely.") and "kind" in vars(part)
