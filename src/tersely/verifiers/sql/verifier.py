"""Grading a query by the rows that it returns."""

import re
import sqlite3
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from pydantic import PositiveFloat, field_validator

from tersely.chat.messages import with_instruction
from tersely.core.rows import UnusableRowError, first_cell
from tersely.core.values import Grade, Problem
from tersely.storage.records import VerifierRecord
from tersely.verifiers.replies import code_blocks
from tersely.verifiers.sql.database import Result, read_schema, run_query
from tersely.verifiers.verifier import Verifier

_VERBS = "select|with|values|insert|update|delete|drop|create|alter|replace|attach|pragma|vacuum"
# "With" also begins sentences, so it counts only before `name AS (`.
_START = rf"(?!with\b(?!\s[^;.]{{1,200}}?\bas\s*(?:not\s+)?(?:materialized\s*)?\())(?:{_VERBS})\b"
_STATEMENT = re.compile(rf"\s*+(?:--[^\n]*+\s*+|/\*.*?\*/\s*+)*+{_START}", re.IGNORECASE)
_IN_PROSE = re.compile(
    rf"`((?i:{_START})[^`]++)`|(\b(?=[A-Z]{{4}})(?i:{_START}).*?|^(?i:select)\s.*?)(?=\n\s*\n|\Z)",
    re.DOTALL | re.MULTILINE,
)
_TOKEN = re.compile(
    r"""'[^']*+'|"[^"]*+"|`[^`]*+`|\[[^\]]*+\]|--[^\n]*+|/\*.*?(?:\*/|\Z)|\w++|\S""", re.DOTALL
)
_DATABASE_COLUMNS = ("db", "database", "db_path")
_EMPTY_GOLD_NOTE = "The gold query returns no row, so any query of its tables that finds nothing passes."
_OWN_SHARE_OF_THE_TIME = 0.9  # stopping by itself spares the worker process a restart


class SqlVerifier(Verifier):
    """The query runs read-only, and must return the gold query's rows.

    Their order counts only if the gold query has an ORDER BY.

    Attributes:
        db: The database of rows that name none: a SQLite file, or a script that builds one.
        hint: Add the database's schema to a prompt that lacks it, and ask for one query.
    """

    kind: ClassVar[str] = "sql"
    needs_gold: ClassVar[bool] = True
    gold_columns: ClassVar[tuple[str, ...]] = ("goldsql", "goldquery", "sqlquery", "sql", "gold", "query")
    own_columns: ClassVar[tuple[str, ...]] = _DATABASE_COLUMNS
    db: str | None = None
    hint: bool = True
    timeout: PositiveFloat = 10.0

    @field_validator("db")
    @classmethod
    def _locate(cls, db: str | None) -> str | None:
        if db and not _is_script(db) and (path := Path(db).expanduser()).exists():
            return str(path.resolve())
        return db

    def prepare(self, problem: Problem, folder: Path) -> Problem:
        named = first_cell(problem.columns, *_DATABASE_COLUMNS) or self.db
        if not named:
            raise UnusableRowError("it names no database; add a `db` column, or set verifier.db")
        database = named if _is_script(str(named)) else (folder / Path(str(named)).expanduser()).resolve()
        try:
            schema = read_schema(database)
        except (OSError, ValueError, sqlite3.Error) as error:
            cause = getattr(error, "strerror", error)
            raise UnusableRowError(f"its database {str(database)!r:.200} does not open ({cause})") from None
        said = " ".join(message["content"] for message in problem.messages).lower()
        if self.hint and "create table" not in said:
            tables = "\n".join(" ".join(_without_comments(table).split()) + ";" for table in schema.values())
            listing = f"A SQLite database has these tables:\n```sql\n{tables}\n```\n\n"
            request = "Reply with one SQL query, in a code block."
            problem = replace(problem, messages=with_instruction(problem.messages, request, before=listing))
        return replace(problem, spec={"db": database})

    def verify(self, reply: str, problem: Problem) -> Grade:
        if not (query := _query_in(reply)):
            return Grade("no_answer", reason="The reply holds no SQL query.")
        database, deadline = problem.spec["db"], time.monotonic() + _OWN_SHARE_OF_THE_TIME * self.timeout
        try:
            wanted = run_query(database, problem.gold, deadline)
        except TimeoutError:
            return Grade("timeout", query, f"The gold query ran for over {self.timeout:g} s.")
        except (sqlite3.Error, ValueError, MemoryError) as error:  # in a vote, any query is tried as the gold
            return Grade("wrong" if problem.self_gold else "error", query, f"The gold query fails: {error}.")
        try:
            found = run_query(database, query, deadline, most_rows=len(wanted.rows) + 1)
        except TimeoutError:
            return Grade("timeout", query, f"The query ran for over {self.timeout:g} s.")
        except (sqlite3.Error, ValueError, MemoryError) as error:
            return Grade("wrong", query, f"The query fails: {str(error).rstrip('.') or 'out of memory'}.")
        if fault := _difference(found, wanted, ordered=_orders_its_rows(problem.gold)):
            return Grade("wrong", query, fault)
        return Grade("correct", query, "" if wanted.rows else _EMPTY_GOLD_NOTE)

    def same_answer(self, first: str, second: str) -> bool:
        return _words(first) == _words(second)

    def answer_in(self, reply: str, problem: Problem) -> str | None:
        return _query_in(reply)

    def read_gold(self, value: Any) -> str:
        text = super().read_gold(value)
        if not (query := _query_in(text)):
            raise UnusableRowError(f"its gold {text!r:.40} is no SQL query")
        return query

    def reference_reply(self, problem: Problem) -> str:
        return problem.gold

    def record(self) -> VerifierRecord:
        record = super().record()
        if self.db and not _is_script(self.db):  # the same file lies elsewhere on another machine
            record.options["db"] = Path(self.db).name
        return record


def _is_script(named: str) -> bool:
    return bool(re.search(r"\bcreate\s+table\b", named, re.IGNORECASE))


def _query_in(reply: str) -> str | None:
    """Find the reply's last block of SQL, or else a statement that stands bare or in its prose."""
    if blocks := code_blocks(reply, ["sql", "sqlite"]):
        return next((block for block in reversed(blocks) if _STATEMENT.match(block)), blocks[-1]).strip()
    if not _STATEMENT.match(reply):
        if not (found := _IN_PROSE.search(reply)):
            return None
        reply = found[found.lastindex or 0]
    for token in _TOKEN.finditer(reply):
        if token[0] == ";" and not _STATEMENT.match(reply, token.end()):  # prose may follow, but no statement
            return reply[: token.end()].strip()
    return reply.strip()


def _without_comments(query: str) -> str:
    return _TOKEN.sub(lambda token: " " if token[0].startswith(("--", "/*")) else token[0], query)


def _words(query: str) -> list[str]:
    tokens = _TOKEN.findall(_without_comments(query))
    return [token if token[0] in "'\"" else token.lower() for token in tokens if token != ";"]


def _orders_its_rows(query: str) -> bool:
    """Tell whether the outermost query has an ORDER BY. One in a subquery or a window orders no result."""
    depth = 0
    for word in _words(query):
        depth += (word == "(") - (word == ")")
        if word == "order" and not depth:
            return True
    return False


def _difference(found: Result, wanted: Result, *, ordered: bool) -> str | None:
    """Say how a query's result differs from the gold query's, or return None if it does not."""
    if found.columns != wanted.columns:
        return f"The query returns {found.columns} columns, and should return {wanted.columns}."
    if len(found.rows) != len(wanted.rows):
        return f"The query returns too {'many' if len(found.rows) > len(wanted.rows) else 'few'} rows."
    # Without this check, `SELECT 1 WHERE 0` would match any gold that returns no row.
    if not wanted.rows and wanted.tables and not wanted.tables & found.tables:
        return "The query reads none of the tables that hold the answer."
    if surplus := Counter(found.rows) - Counter(wanted.rows):
        return f"The query returns the row {next(iter(surplus))!r:.200}, which does not belong."
    if ordered and found.rows != wanted.rows:
        return "The query returns the right rows in the wrong order."
    return None
