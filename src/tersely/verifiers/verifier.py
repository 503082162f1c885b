"""The interface through which every response is graded."""

import json
from abc import abstractmethod
from datetime import datetime, time
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from tersely.chat.models import Question
from tersely.chat.thinking import OTHER_TAGS, ThinkingFormat, format_in
from tersely.core.rows import UnusableRowError, encodable
from tersely.core.values import Grade, Problem
from tersely.plugins.registry import Part, is_built_in
from tersely.plugins.user_code import short_name, source_digest
from tersely.storage.records import VerifierRecord

Isolation = Literal["process", "thread", "none"]

# These say how a verifier is run or reached, and not what it takes to be correct.
_OPERATIONAL = {
    "concurrency",
    "max_failures",
    "isolation",
    "sandbox",
    "url",
    "key_variable",
    "retries",
    "cache",
}


class Verifier(Part):
    """The base class of verifiers, which decide whether a reply is correct. Its fields are its options.

    A subclass may set `needs_gold = True` to have rows without a gold left out.

    Attributes:
        timeout: The seconds that one reply may take. After that its status is `timeout`.
        concurrency: The number of replies that are verified at once.
        max_failures: So many replies in a row with the status `timeout` or `error`, over at least three
            problems, stop the job. A run keeps its finished steps.
        isolation: Where the verifier runs. A `process` of its own is ended if it hangs, and may crash. A
            `thread` shares your program's memory, and is only abandoned if it hangs. The built-in
            verifiers other than `sql` keep to their time by themselves, and have `none`.
    """

    version: ClassVar[int] = 1  # of a built-in one; raise it when a grade can change
    needs_gold: ClassVar[bool] = False
    gold_columns: ClassVar[tuple[str, ...]] = ()  # names for the gold, before the usual ones
    asks_a_model: ClassVar[bool] = False  # through `questions`, so that many are asked at once
    own_columns: ClassVar[tuple[str, ...]] = ()  # which it reads itself, so that they get no other role
    # The words that begin a final answer within prose. There are none where the whole reply is the answer.
    lead_in: ClassVar[str | None] = None
    brief: ClassVar[str] = "Be brief: think little, and give only the answer, in the form that was asked for."

    timeout: PositiveFloat = 30.0
    concurrency: PositiveInt = 8
    max_failures: PositiveInt = 20
    isolation: Isolation = "process"

    @abstractmethod
    def verify(self, reply: str, problem: Problem) -> Grade | bool:
        """Judge a finished reply, which is what follows the thinking. A `Grade` can say why it fails."""

    def same_answer(self, first: str, second: str) -> bool:
        """Tell whether two answers count as one in a majority vote."""
        return first == second

    def prepare(self, problem: Problem, folder: Path) -> Problem:
        """Complete a problem from its row when the data is read. `folder` holds the data's file.

        If it raises, the row is left out.
        """
        return problem

    # What follows serves the built-in verifiers and the trainer. It is not public, and may change.

    def questions(self, reply: str, problem: Problem) -> list[Question]:
        """List what the verifier's chat model is asked about a reply. `verify` gets the answers after its own
        two arguments.
        """
        return []

    def reply_in(
        self, response: str, *, opens_thinking: bool, form: ThinkingFormat | None = None
    ) -> str | None:
        """Take the reply out of a response, or return None if its thinking never ends."""
        return (form or format_in(response, *OTHER_TAGS)).reply(response, opened=opens_thinking)

    def read_gold(self, value: Any) -> str:
        """Turn a cell into a gold, or raise `UnusableRowError`."""
        if isinstance(value, float) and value.is_integer():  # as a spreadsheet holds 3
            value = int(value)
        if isinstance(value, datetime) and value.time() == time():  # as it holds a day
            value = value.date()
        if isinstance(value, dict | list | bool):
            value = json.dumps(value, ensure_ascii=False, default=str)
        if value is None or value != value or not str(value).strip():
            raise UnusableRowError("its gold is missing")
        return encodable(str(value).strip())

    def read_logged_gold(self, reply: str) -> str:
        """Turn a logged reply into a gold, or raise `UnusableRowError` if it commits to no answer."""
        return self.read_gold(reply)

    def answer_in(self, reply: str, problem: Problem) -> str | None:
        """Find a reply's answer with no gold at hand, in a form that can serve as the gold."""
        return reply.strip()

    def reference_reply(self, problem: Problem) -> str | None:
        """Return a reply from the data that must be correct, or else the row is unusable."""
        return None

    def why_ungradable(self, problem: Problem) -> str | None:
        """Say why no grade on this problem would mean anything, if that is so."""
        return None

    def check_ready(self) -> None:
        """Raise `InputError` if this machine cannot run the verifier."""

    @property
    def requires_gold(self) -> bool:
        return self.needs_gold

    @property
    def one_right_answer(self) -> bool:
        """Whether all correct replies count as one answer in a majority vote."""
        return False

    @property
    def source(self) -> Any:
        """The user's function or class behind it, if there is one."""
        return None if is_built_in(type(self)) else type(self)

    @property
    def name(self) -> str:
        return short_name(self.source) if self.source else self.kind

    def record(self) -> VerifierRecord:
        """Return what a run or an evaluation stores, to tell whether two of them measure the same."""
        version = source_digest(self.source) if self.source else self.version
        options = self.model_dump(mode="json", exclude=_OPERATIONAL)
        return VerifierRecord(self.name, options, version)
